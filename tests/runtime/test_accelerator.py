"""The code paths that only a GPU or TPU selects, exercised on any device."""

import itertools
import re
import sys

import jax
import numpy as np
import pytest
import tiny
from helpers import compute_adversarial_logits, get_successes

import bsa_jax as bsa
from bsa_jax.attacks import scheduler
from bsa_jax.attacks.block_sparse import batched_optimizer
from bsa_jax.runtime import device_policy
from bsa_jax.runtime.batch_config import ACCELERATOR_BATCH_CONFIG, CPU_BATCH_CONFIG
from bsa_jax.text_metrics import fluency
from bsa_jax.victims import differentiable

PLATFORMS = ("cuda", "tpu")
# A matmul with a lane axis and a head axis as batch dimensions. On a CPU, its operands are float32.
BFLOAT16_ATTENTION = re.compile(r"dot_general .*batching_dims = \[\d, \d.*: \(tensor<[\dx]+bf16>, tensor<[\dx]+bf16>\)")


def set_batch_config(monkeypatch, batch_config):
    """Make every new `DevicePolicy` use `batch_config`, whatever the backend."""
    for name in ("CPU_BATCH_CONFIG", "ACCELERATOR_BATCH_CONFIG"):
        monkeypatch.setattr(device_policy, name, batch_config)


@pytest.mark.parametrize(
    ("options", "module", "name", "get_ids"),
    [
        ({}, differentiable, "classify", lambda inputs: inputs[2]),
        (
            {"method": "paper", "stage_steps": 20, "alphas": [2], "min_similarity": -1},
            batched_optimizer,
            "step_lanes",
            lambda inputs: inputs[7].ids,
        ),
    ],
    ids=["default", "paper"],
)
def test_accelerator_batch_config_gives_the_cpu_results(model, defaults, monkeypatch, options, module, name, get_ids):
    widths, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *inputs: widths.append(get_ids(inputs).size) or function(*inputs))

    def run_attack(batch_config):
        set_batch_config(monkeypatch, batch_config)
        widths.clear()
        return bsa.attack(model, tiny.make_reviews(6), **defaults, **options, precision="float32"), max(widths)

    (expected, cpu_width), (actual, accelerator_width) = map(run_attack, (CPU_BATCH_CONFIG, ACCELERATOR_BATCH_CONFIG))
    assert cpu_width <= 512 < 1024 <= accelerator_width
    assert expected.summary["success"] >= 3
    for result, reference in zip(actual, expected, strict=True):
        assert (result.status, result.adversarial, result.steps, result.passes) == (
            reference.status,
            reference.adversarial,
            reference.steps,
            reference.passes,
        )
        assert result.adversarial_probabilities == pytest.approx(reference.adversarial_probabilities, abs=1e-4)


@pytest.fixture
def exported_modules(monkeypatch):
    """By function name, the StableHLO for `PLATFORMS` of every program that the package runs during the test.

    The test gets the accelerator's batch configuration, so these are the programs that a GPU or TPU would compile.
    """
    set_batch_config(monkeypatch, ACCELERATOR_BATCH_CONFIG)
    modules, signatures, jitted_type = {}, set(), type(jax.jit(abs))

    def export_before_call(name, function):
        def call(*arguments, **options):
            leaves = jax.tree.leaves((arguments, options))
            signature = name, *((leaf.shape, leaf.dtype) for leaf in leaves if hasattr(leaf, "shape"))
            if signature not in signatures and not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
                signatures.add(signature)
                exported = jax.export.export(function, platforms=PLATFORMS)(*arguments, **options)
                modules[name] = modules.get(name, "") + exported.mlir_module()
            return function(*arguments, **options)

        return call

    for module in [module for name, module in sys.modules.items() if name.startswith("bsa_jax.")]:
        for name, value in list(vars(module).items()):
            if isinstance(value, jitted_type):
                monkeypatch.setattr(module, name, export_before_call(name, value))
    return modules


@pytest.fixture
def served_groups(monkeypatch):
    """The scheduler's group index at each batch that it serves."""
    indexes, serve = [], scheduler._Group._serve_next_queue
    monkeypatch.setattr(
        scheduler._Group, "_serve_next_queue", lambda group: indexes.append(group._index) or serve(group)
    )
    return indexes


@pytest.mark.parametrize(
    ("options", "transformer_functions"),
    [
        ({}, ["classify", "compute_embedding_gradients"]),
        ({"constraints": "paper", "max_steps": 2}, ["classify", "compute_embedding_gradients"]),
        ({"method": "paper", "stage_steps": 20, "alphas": [2], "min_similarity": -1}, ["step_lanes"]),
        ({"method": "gbda", "max_steps": 30, "bertscore_weight": 0, "min_similarity": -1}, ["step"]),
    ],
    ids=["default", "any-token", "paper", "gbda"],
)
def test_attack_runs_and_lowers_as_on_an_accelerator(
    trained, model, defaults, shallow_factory, exported_modules, served_groups, options, transformer_functions
):
    if options.get("method") == "gbda":
        options = options | {"causal_model": str(shallow_factory("gpt2", causal=True))}
    results = bsa.attack(model, tiny.make_reviews(6), **defaults, **options, precision="bfloat16")
    successes = get_successes(results, min_count=2)
    predictions = compute_adversarial_logits(trained, successes).argmax(-1)
    assert predictions.tolist() == [1 - result.label for result in successes]
    assert sum(first != second for first, second in itertools.pairwise(served_groups)) >= 4  # The groups alternate.
    for name in transformer_functions:
        assert BFLOAT16_ATTENTION.search(exported_modules[name]), name
    if "constraints" in options:
        assert f"tensor<{ACCELERATOR_BATCH_CONFIG.top_k_sizes[0]}x" in exported_modules["_find_top_k"]


def test_masked_language_model_runs_and_lowers_as_on_an_accelerator(defaults, exported_modules):
    policy = device_policy.DevicePolicy.create(precision="bfloat16")
    words = [fluency.MaskedWord("the", "film", "good", "bad"), fluency.MaskedWord("the", "film", "bad", "good")]
    ratio, inverse_ratio = fluency.MaskedLanguageModel(defaults["language_model"], policy).compute_log_ratios(words)
    assert ratio == pytest.approx(-inverse_ratio, abs=0.05) and ratio != 0
    assert BFLOAT16_ATTENTION.search(exported_modules["_compute_mask_states"])


def test_training_runs_and_lowers_as_on_an_accelerator(checkpoint_factory, tmp_path, request):
    dropout_rates = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    base, rows = checkpoint_factory("gpt2", base=True, initializer_range=0.1, **dropout_rates), tiny.make_reviews(40)
    options = {"epochs": 3, "learning_rate": 3e-3, "batch_size": 4, "accumulate": 2, "holdout": 0.2}
    expected = bsa.train(base, rows, tmp_path / "float32", precision="float32", **options)
    modules = request.getfixturevalue("exported_modules")
    actual = bsa.train(base, rows, tmp_path / "bfloat16", precision="bfloat16", **options)
    actual_losses, expected_losses = ([epoch.loss for epoch in result.epochs] for result in (actual, expected))
    assert actual_losses != expected_losses
    np.testing.assert_allclose(actual_losses, expected_losses, rtol=0.03)
    assert expected_losses[-1] < 0.9 * expected_losses[0]
    for name in ("accumulate_gradient", "train_step"):
        assert BFLOAT16_ATTENTION.search(modules[name]), name
