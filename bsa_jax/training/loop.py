"""The training loop: updates, evaluation, checkpoints and the selection of the best epoch."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import jax
import numpy as np

from bsa_jax.errors import InputError, format_option
from bsa_jax.intervals import compute_wilson_interval
from bsa_jax.nn.network import intern_network
from bsa_jax.runtime.device_policy import DevicePolicy
from bsa_jax.runtime.storage import Store
from bsa_jax.settings.training import TrainSettings
from bsa_jax.training import step
from bsa_jax.training.batches import Batcher, MicroBatch, prefetch
from bsa_jax.training.checkpointing import Checkpointer, TrainProgress, save_model
from bsa_jax.training.dataset import TokenizedDataset
from bsa_jax.training.evaluation import CollapseDetector, evaluate
from bsa_jax.training.variants import VariantMaker
from bsa_jax.victims.pretrained import PretrainedClassifier

MIN_SELECTION_ROWS = 100  # With fewer evaluation rows, noise would select the epoch, so the last one is saved.
_PREFETCHED_UPDATES = 2
_COLLAPSE_CHECK_COUNT = 10  # in a job with variants
_CHECKPOINT_POLL_UPDATES = 16  # Multiple hosts agree on whether a checkpoint is due once in this many updates.


@dataclass(frozen=True)
class Epoch:
    """The metrics of one epoch. The field names are keys of training.json."""

    number: int  # from 1
    loss: float  # the mean training loss
    accuracy: float | None  # on the evaluation rows, if there are any
    tokens_per_second: float  # without padding tokens; the time includes compilation, but not evaluation
    best: bool  # whether it was the best epoch so far, and so its model was saved
    evaluation_rows: int = 0
    evaluation_loss: float | None = None

    @property
    def interval(self) -> list[float] | None:
        """The 95% confidence interval of `accuracy`."""
        return compute_wilson_interval((self.accuracy or 0) * self.evaluation_rows, self.evaluation_rows)


class Trainer:
    """Trains `model` on the batches that `batcher` makes of `training`. It donates the buffers of `model.params`."""

    def __init__(
        self,
        model: PretrainedClassifier,
        training: TokenizedDataset,
        evaluation: TokenizedDataset,
        batcher: Batcher,
        variants: VariantMaker | None,
        settings: TrainSettings,
        policy: DevicePolicy,
    ):
        self._model, self._training, self._evaluation, self._batcher = model, training, evaluation, batcher
        self._variants, self._settings, self._policy = variants, settings, policy
        self._updates_per_epoch = math.ceil(len(batcher) / settings.accumulate)
        self._update_count = settings.epochs * self._updates_per_epoch
        self._state = step.TrainState(model.params, step.init_optimizer(policy.mesh, model.params))
        search_width = settings.adversarial_candidates or 1
        search_tokens = policy.fit_widths(policy.batch.scoring_widths)[-1]
        network = intern_network(model.network)
        self._config = step.StepConfig(network, policy.precision, policy.mesh, search_width, search_tokens)
        self._collapse_detector = CollapseDetector(training, policy) if variants else None

    def fit(
        self,
        model_store: Store | None,
        checkpointer: Checkpointer,
        on_update: Callable[[int, int], None],
        on_epoch: Callable[[Epoch], None],
    ) -> list[Epoch]:
        """Train from the latest checkpoint to the last epoch, and return the metrics of all epochs.

        Args:
            model_store: gets the best epoch's model. It is None on all hosts but the first.
            checkpointer: saves and restores the training state.
            on_update, on_epoch: as for `train`.
        """
        epoch_count, update_count = self._settings.epochs, self._update_count
        progress, arrays = checkpointer.restore(tuple(self._state))
        self._state = step.TrainState(*arrays)
        self._check_for_collapse(progress)
        if progress.updates:
            logging.getLogger("bsa_jax").warning(f"resuming: {progress.updates} of {update_count} updates are done")
            if progress.updates % self._updates_per_epoch == 0:  # The process may have died before saving the model.
                self._save_if_best(progress, model_store)
        for number in range(len(progress.epochs) + 1, epoch_count + 1):
            pending_loss: tuple[jax.Array | float, int] = 0.0, 0  # the mean loss of an update, and its rows
            start_time = time.perf_counter()  # of the time that `progress.seconds` does not include yet
            updates = self._iter_updates(number, progress.updates % self._updates_per_epoch)
            for micro_batches, row_count in prefetch(updates, _PREFETCHED_UPDATES):
                loss = self._run_update(micro_batches, progress.updates), row_count
                # Reading the loss one update late keeps the device busy, and limits its queue to one update.
                progress.loss, pending_loss = progress.loss + _read_loss(*pending_loss), loss
                progress.updates += 1
                self._check_for_collapse(progress)
                if self._is_checkpoint_due(progress.updates, time.perf_counter() - start_time):
                    progress.loss, pending_loss = progress.loss + _read_loss(*pending_loss), (0.0, 0)
                    progress.seconds += time.perf_counter() - start_time
                    checkpointer.save(progress, tuple(self._state))
                    start_time = time.perf_counter()
                on_update(progress.updates, update_count)
            progress.loss += _read_loss(*pending_loss)
            epoch = self._evaluate_epoch(number, progress, progress.seconds + time.perf_counter() - start_time)
            progress = dataclasses.replace(
                progress, loss=0.0, seconds=0.0, epochs=[*progress.epochs, dataclasses.asdict(epoch)]
            )
            if number < epoch_count:
                checkpointer.save(progress, tuple(self._state))
            self._save_if_best(progress, model_store)
            on_epoch(epoch)
        return [Epoch(**epoch) for epoch in progress.epochs]

    def _iter_updates(self, epoch: int, first_update: int) -> Iterator[tuple[list[MicroBatch], int]]:
        """Yield the micro-batches, on the devices, and the row count of each update of `epoch` from `first_update`."""
        batches, size = self._batcher.shuffle_batches(self._settings.seed, epoch), self._settings.accumulate
        updates = [batches[start : start + size] for start in range(first_update * size, len(batches), size)]
        if self._variants:
            packed = self._variants.iter_updates(self._batcher, updates, epoch)
        else:
            packed = (
                [part for rows in update for _, part in self._batcher.iter_micro_batches(rows)] for update in updates
            )
        mesh = self._policy.mesh
        for update, micro_batches in zip(updates, packed, strict=True):
            row_count = sum(map(len, update))
            micro_batches = [batch._replace(weights=batch.weights / row_count) for batch in micro_batches]
            yield mesh.shard_batch(micro_batches) if mesh.mesh.size > 1 else jax.device_put(micro_batches), row_count

    def _run_update(self, micro_batches: list[MicroBatch], update_index: int) -> jax.Array:
        """Apply the summed gradient of `micro_batches`, and return the mean loss of their rows."""
        values, total = step.get_hyperparameters(self._settings, update_index, self._update_count), None
        for index, batch in enumerate(micro_batches):
            arguments = total, batch, values, np.array([self._settings.seed, update_index, index], np.uint32)
            if index < len(micro_batches) - 1:
                total = step.accumulate_gradient(self._config, self._state.params, *arguments)
            else:
                loss, self._state = step.train_step(self._config, self._state, *arguments)
        return loss

    def _check_for_collapse(self, progress: TrainProgress) -> None:
        """At regular updates, raise `InputError` if training on variants has made the model constant."""
        is_due = (self._update_count - progress.updates) % math.ceil(self._update_count / _COLLAPSE_CHECK_COUNT) == 0
        if self._collapse_detector and (is_due or not progress.updates):
            self._collapse_detector.check(self._get_local_model(), progress)

    def _is_checkpoint_due(self, update_count: int, elapsed_seconds: float) -> bool:
        """Return whether to save a mid-epoch checkpoint after `update_count` updates. All hosts get the same answer."""
        mesh, is_epoch_end = self._policy.mesh, update_count % self._updates_per_epoch == 0
        if is_epoch_end or (mesh.mesh.is_multi_process and update_count % _CHECKPOINT_POLL_UPDATES):
            return False
        return mesh.sum_over_hosts(elapsed_seconds >= self._settings.checkpoint_seconds) > 0

    def _get_local_model(self) -> PretrainedClassifier:
        """Return the model with its current weights, as arrays of this host."""
        return dataclasses.replace(self._model, params=self._policy.mesh.to_local_arrays(self._state.params))

    def _evaluate_epoch(self, number: int, progress: TrainProgress, seconds: float) -> Epoch:
        """Return the metrics of the epoch `number`, whose updates took `seconds`."""
        loss, tokens_per_second = progress.loss / len(self._training), float(self._batcher.token_counts.sum() / seconds)
        if not (row_count := len(self._evaluation)):
            return Epoch(number, loss, None, tokens_per_second, best=True)
        metrics = evaluate(self._get_local_model(), self._evaluation, self._policy)
        # Clean accuracy would select an epoch that has trained little on variants, so hardening saves the last one.
        is_best = row_count < MIN_SELECTION_ROWS or bool(self._variants)
        is_best = is_best or all(
            metrics.is_better_than(previous["accuracy"], previous.get("evaluation_loss"))
            for previous in progress.epochs
        )
        return Epoch(number, loss, metrics.accuracy, tokens_per_second, is_best, row_count, metrics.loss)

    def _save_if_best(self, progress: TrainProgress, model_store: Store | None) -> None:
        if model_store and progress.epochs[-1]["best"]:
            save_model(self._get_local_model(), model_store)


def _read_loss(loss: jax.Array | float, row_count: int) -> float:
    """Return the sum over `row_count` rows of the mean `loss`. Raise `InputError` if training has diverged."""
    if not np.isfinite(value := float(loss)):
        raise InputError(f"the training loss is {value}; lower {format_option('learning_rate')}")
    return value * row_count
