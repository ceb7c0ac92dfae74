"""Fine-tuning, compared with PyTorch where it has a counterpart."""

import json
import re

import jax
import numpy as np
import pytest
import tiny
import torch
from helpers import load_weights
from hypothesis import given
from hypothesis import strategies as st

import bsa_jax as bsa
from bsa_jax.nn.packing import Packer
from bsa_jax.runtime.device_policy import DevicePolicy
from bsa_jax.text.tokens import Tokens
from bsa_jax.training import dataset, evaluation, loop, step
from bsa_jax.training.batches import Batcher, prefetch
from bsa_jax.victims.differentiable import DifferentiableVictim

NO_DROPOUT = {
    "resid_pdrop": 0,
    "embd_pdrop": 0,
    "attn_pdrop": 0,
    "num_labels": 2,
    "pad_token_id": 0,
    "initializer_range": 0.1,
}
PACKER = Packer(DevicePolicy.create(), causal=True)
TEST_ROWS = tiny.make_reviews(40, seed=5)


def make_dataset(texts, labels):
    """Return a dataset whose `sentences` are the integers `texts`."""
    return dataset.TokenizedDataset([*texts], np.array(labels), [], [bytes([text]) for text in texts])


def compute_jax_logits(checkpoint, rows):
    victim = DifferentiableVictim(bsa.load_classifier(checkpoint))
    return np.stack(victim.compute_raw_outputs(victim.codec.encode(rows)))


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_every_architecture_learns_and_loads_in_pytorch(checkpoint_factory, tmp_path, kind):
    base = checkpoint_factory(kind, base=True, initializer_range=0.1)
    bsa.train(base, tiny.make_reviews(320), tmp_path, epochs=6, learning_rate=3e-3, holdout=0, precision="bfloat16")
    rows = [[row["text"]] for row in TEST_ROWS]
    logits = tiny.compute_torch_logits(tmp_path, rows)
    assert np.allclose(compute_jax_logits(tmp_path, rows), logits, atol=1e-4)
    assert np.mean(logits.argmax(-1) == [row["label"] for row in TEST_ROWS]) >= 0.9


@pytest.mark.parametrize(("batch_size", "accumulate"), [(10, 1), (4, 3)])
def test_updates_match_pytorch_adamw(checkpoint_factory, tmp_path, batch_size, accumulate):
    checkpoint, rows = checkpoint_factory("gpt2", **NO_DROPOUT), tiny.make_reviews(10)
    options = {"learning_rate": 1e-2, "weight_decay": 0.5, "holdout": 0, "precision": "float32"}
    epochs = bsa.train(
        checkpoint, rows, tmp_path, epochs=3, batch_size=batch_size, accumulate=accumulate, **options
    ).epochs

    model, tokenizer = tiny.load_torch_model(checkpoint)
    tokenizer.pad_token = tokenizer.eos_token
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decays], "weight_decay": 0.5 * decays}
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, 1e-2)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda update: 1 - update / 3)
    inputs = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
    for epoch in epochs:
        loss = model(**inputs, labels=torch.tensor([row["label"] for row in rows])).loss
        assert epoch.loss == pytest.approx(loss.item(), rel=1e-3)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    assert np.allclose(
        compute_jax_logits(tmp_path, [[row["text"]] for row in rows]), model(**inputs).logits.detach(), atol=2e-3
    )


def test_tokens_per_batch_splits_batches_without_changing_the_update(shallow_factory, tmp_path, micro_batches):
    checkpoint, rows = shallow_factory("gpt2", **NO_DROPOUT), tiny.make_reviews(10)
    options = {"epochs": 1, "batch_size": 10, "learning_rate": 1e-2, "holdout": 0, "precision": "float32"}
    [expected] = bsa.train(checkpoint, rows, tmp_path / "whole", **options).epochs
    [actual] = bsa.train(checkpoint, rows, tmp_path / "split", **options, tokens_per_batch=64).epochs
    assert [batch.ids.shape for batch in micro_batches] == [(2, 64), (1, 64), (1, 64)]
    assert actual.loss == pytest.approx(expected.loss, rel=1e-5)
    assert np.mean(np.abs(load_weights(tmp_path / "split") - load_weights(tmp_path / "whole")) < 1e-5) > 0.99


def test_a_row_longer_than_tokens_per_batch_gets_its_own_micro_batch():
    batcher = Batcher([Tokens(np.ones(96, np.int32), np.zeros(96, np.int32))] * 3, np.arange(3), 3, PACKER, 64)
    assert [batch.targets.tolist() for _, batch in batcher.iter_micro_batches(np.arange(3))] == [[0], [1], [2]]


def test_prefetch_evaluates_items_ahead_and_keeps_their_order():
    evaluated = []
    items = prefetch((evaluated.append(index) or index for index in range(4)), 2)
    assert [(index, len(evaluated)) for index in items] == [(0, 2), (1, 3), (2, 4), (3, 4)]


def test_the_step_donates_the_weights_and_the_optimizer_state(shallow_factory, tmp_path, monkeypatch):
    states, train_step = [], step.train_step
    monkeypatch.setattr(step, "train_step", lambda *inputs: states.append(inputs[1]) or train_step(*inputs))
    options = {"epochs": 2, "batch_size": 10, "holdout": 0, "precision": "float32"}
    bsa.train(shallow_factory("gpt2", **NO_DROPOUT), tiny.make_reviews(10), tmp_path, **options)
    assert {leaf.is_deleted() for leaf in jax.tree.leaves(states)} == {True}


def test_dropout_depends_on_the_key(model):
    sentences = DifferentiableVictim(model).codec.encode([[row["text"]] for row in TEST_ROWS[:4]])
    [(_, batch)] = Batcher(sentences, np.zeros(4, np.int32), 4, PACKER).iter_micro_batches(np.arange(4))
    config = step.StepConfig(model.network, "float32", PACKER.policy.mesh)
    losses = [
        float(step.accumulate_gradient(config, model.params, None, batch, None, np.uint32([0, seed]))[0])
        for seed in (0, 0, 1)
    ]
    assert losses[0] == losses[1] != losses[2]


def test_batches_contain_every_row_once_with_little_padding():
    sizes = np.random.default_rng(0).lognormal(3.9, 0.3, 3001).astype(int)
    batcher = Batcher([Tokens(np.ones(n, np.int32), np.zeros(n, np.int32)) for n in sizes], np.arange(3001), 16, PACKER)
    batches = [batch for rows in batcher.shuffle_batches(0, 1) for _, batch in batcher.iter_micro_batches(rows)]
    assert sorted(np.concatenate([batch.targets[batch.weights > 0] for batch in batches])) == list(range(3001))
    assert len({batch.ids.shape for batch in batches}) <= 4
    assert sum(batch.ids.size for batch in batches) < 1.25 * sizes.sum()


def make_distinct_rows(count):
    return [row | {"text": f"{index} {row['text']}"} for index, row in enumerate(tiny.make_reviews(count))]


@pytest.mark.parametrize(
    ("evaluation_count", "scores", "best_index"),
    [
        (100, [(0.5, 1), (0.9, 1), (0.7, 0)], 1),
        (100, [(0.9, 0.5), (0.9, 0.3), (0.9, 0.4)], 1),  # The loss breaks a tie.
        (10, [(1, 0), (0.9, 1), (0.7, 1)], 2),  # With too few rows, the last epoch is saved.
    ],
)
def test_the_best_epoch_is_saved(shallow_factory, tmp_path, monkeypatch, evaluation_count, scores, best_index):
    scores, epoch_weights = iter(scores), []

    def evaluate(model, *_):
        epoch_weights.append(np.array(model.params["score.weight"]))
        return evaluation.EvaluationMetrics(*next(scores))

    monkeypatch.setattr(loop, "evaluate", evaluate)
    bsa.train(
        shallow_factory("gpt2", **NO_DROPOUT),
        make_distinct_rows(2 * evaluation_count),
        tmp_path,
        epochs=3,
        learning_rate=1e-2,
        holdout=0.5,
    )
    saved = bsa.load_classifier(tmp_path).params["score.weight"]
    assert [np.array_equal(saved, weights) for weights in epoch_weights] == [index == best_index for index in range(3)]
    record = json.loads((tmp_path / "training.json").read_text())
    assert (record["training_rows"], record["evaluation_rows"]) == (evaluation_count, evaluation_count)


def test_one_held_out_row_selects_no_epoch_and_is_reported_with_an_interval(command, shallow_factory, shared, tmp_path):
    base = shallow_factory("gpt2", base=True, initializer_range=0.1)
    options = ["--epochs", 20, "--learning-rate", 3e-3, "--out", tmp_path]
    completed = command("train", "--model", base, "--data", shared / "cases/few_rows.csv", *options)
    assert re.search(r"Saved epoch 20 .* on 1 held-out rows \(95% interval", completed.stdout)


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 2)), min_size=1), st.floats(0, 0.5), st.integers(0, 9))
def test_no_text_is_on_both_sides_of_the_holdout(pairs, fraction, seed):
    texts, labels = zip(*pairs, strict=True)
    training, evaluation = dataset.split_holdout(make_dataset(texts, labels), fraction, seed)
    assert len(set(evaluation.sentences)) == len(evaluation)
    assert sorted(training.sentences) == sorted(text for text in texts if text not in evaluation.sentences)
    assert all(sum(evaluation.targets == label) <= fraction * labels.count(label) + 1 for label in labels)
    # Each of the 3 classes keeps at least one text for training.
    assert int(fraction * len(set(texts))) - 3 <= len(evaluation) <= fraction * len(set(texts))


@pytest.mark.parametrize(("fraction", "expected_counts"), [(0, [0, 0, 0]), (0.25, [15, 7, 3]), (0.5, [30, 14, 6])])
def test_holdout_takes_the_fraction_of_each_classes_distinct_texts(fraction, expected_counts):
    texts, labels = [*range(100)] * 2, ([0] * 60 + [1] * 28 + [2] * 12) * 2
    training, evaluation = dataset.split_holdout(make_dataset(texts, labels), fraction, seed=0)
    assert np.bincount(evaluation.targets, minlength=3).tolist() == expected_counts
    assert len(training) == 200 - 2 * sum(expected_counts)


def test_duplicate_texts_with_random_labels_do_not_inflate_held_out_accuracy(shallow_factory, shared, tmp_path):
    base, data = shallow_factory("gpt2", base=True, initializer_range=0.1), shared / "cases/repeated_texts.csv"
    last_epoch = bsa.train(base, data, tmp_path, epochs=12, learning_rate=3e-3, holdout=0.4).epochs[-1]
    assert last_epoch.loss < 0.2
    assert last_epoch.interval[0] < 0.5


@pytest.mark.parametrize(
    ("name", "options", "expected_message"),
    [
        ("positive_first.csv", ["--limit", 100], "every training row has the class 1; give --sample"),
        ("label_not_available.csv", [], "--label-map N/A=none"),
    ],
)
def test_single_class_data_and_placeholder_labels_are_rejected(
    command, shallow_factory, shared, tmp_path, name, options, expected_message
):
    base = shallow_factory("gpt2", base=True)
    completed = command("train", "--model", base, "--data", shared / "cases" / name, "--out", tmp_path / "m", *options)
    assert (completed.returncode, expected_message in completed.stderr, (tmp_path / "m").exists()) == (2, True, False)


def test_truncation_and_majority_class_accuracy_log_warnings(shallow_factory, tmp_path, caplog):
    rows = [{"text": f"the the the the the film {index}", "label": index % 2} for index in range(40)]
    bsa.train(shallow_factory("gpt2", base=True), rows, tmp_path, epochs=1, max_length=4, holdout=0.25)
    assert caplog.text.count("40 rows are over 4 tokens") == caplog.text.count("no better than always") == 1


def test_pairs_and_class_names_are_saved_with_the_model(shallow_factory, paper_options, tmp_path):
    rows = [
        {"premise": "The film.", "hypothesis": row["text"], "label": ["No", "yes"][row["label"]]} for row in TEST_ROWS
    ]
    bsa.train(shallow_factory("gpt2", base=True), rows, tmp_path, epochs=1, precision="bfloat16")
    model, pairs = bsa.load_classifier(tmp_path), [[row["premise"], row["hypothesis"]] for row in rows]
    assert (model.class_names, model.text_fields) == (["No", "yes"], ("premise", "hypothesis"))
    assert np.allclose(compute_jax_logits(tmp_path, pairs), tiny.compute_torch_logits(tmp_path, pairs), atol=1e-4)
    with pytest.raises(bsa.InputError, match="trained on the columns premise, hypothesis"):
        bsa.attack(model, ["one text"], **paper_options)


def test_multi_label_training(shallow_factory, tmp_path):
    def get_labels(row):
        return [row["label"], int("saw" in row["text"])]

    rows = [row | {"label": get_labels(row)} for row in tiny.make_reviews(320)]
    base = shallow_factory("gpt2", base=True, initializer_range=0.1)
    bsa.train(base, rows, tmp_path, class_names=["good", "long"], epochs=6, learning_rate=3e-3)
    assert bsa.load_classifier(tmp_path).head == "multi-label"
    assert (
        np.mean(
            (tiny.compute_torch_logits(tmp_path, [[row["text"]] for row in TEST_ROWS]) > 0)
            == [*map(get_labels, TEST_ROWS)]
        )
        >= 0.9
    )
