"""`run_block_sparse`: its agreement with the host loop, its options, and JAX's transformations around it."""

import dataclasses
import functools
import itertools
import runpy
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tiny
import torch
from fakes import LetterCounts
from flax import nnx
from forking import run_script
from helpers import LABELS, ROOT, TEXTS
from paper_search import make_stage, pad_rows, trace_stages

import bsa_jax as bsa
from bsa_jax.victims.differentiable import DifferentiableVictim

EXAMPLE = runpy.run_path(str(ROOT / "examples/custom_model.py"))
BAG_OF_WORDS = EXAMPLE["build_function_classifier"]()
IDS, MASK = pad_rows([encoding.ids for encoding in BAG_OF_WORDS.tokenizer.encode_batch(EXAMPLE["TEXTS"])])
SCHEDULE = {"learning_rates": (0.3,), "alphas": (10.0, 0.1), "stage_steps": 12}


def predict(model, ids, params=None):
    params = model.params if params is None else params
    return np.asarray(model.logits(params, model.embedding_table(params)[ids], MASK, 0 * ids)).argmax(-1)


PREDICTIONS = predict(BAG_OF_WORDS, IDS)


def attack_bag_of_words(params=BAG_OF_WORDS.params, labels=PREDICTIONS, model=BAG_OF_WORDS, **options):
    return bsa.run_block_sparse(model, params, IDS, MASK, labels, **SCHEDULE | options)


def assert_trees_match(actual, expected):
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5), actual, expected)


def test_every_step_matches_the_host_loop(model, monkeypatch):
    victim, learning_rates, alphas, stage_steps = DifferentiableVictim(model), (0.02, 0.3), (10.0, 1.0), 6
    sentences = victim.encode([[text] for text in TEXTS])
    ids, mask = pad_rows([tokens.ids for tokens in sentences])
    result = jax.device_get(
        bsa.run_block_sparse(model, model.params, ids, mask, LABELS, learning_rates, alphas, stage_steps, True)
    )
    torch_model = tiny.load_torch_model(model.checkpoint.directory)[0]
    schedule = list(itertools.product(learning_rates, alphas))
    rows = list(zip(sentences, LABELS, strict=True))
    stages = [make_stage(*row, stage_steps, *values) for row in rows for values in schedule]
    traces = iter(trace_stages(victim, stages, monkeypatch))
    for row, label in enumerate(LABELS):
        losses, projections = zip(*itertools.chain(*itertools.islice(traces, len(schedule))), strict=True)
        step_count, history = result.steps[row], jax.tree.map(lambda values, row=row: values[row], result.history)
        assert np.array_equal(history.ids[:step_count, mask[row]], projections[:step_count])
        total_losses = history.adversarial_loss + history.sparsity_loss
        np.testing.assert_allclose(total_losses[:step_count], losses[:step_count], rtol=1e-2, atol=1e-4)
        assert np.isnan(history.margin[step_count:]).all()
        assert (history.ids[step_count:] == result.ids[row]).all()

        # The row ends at the first projection that PyTorch misclassifies.
        is_flip = torch_model(torch.tensor(np.array(projections))).logits.argmax(-1).numpy() != label
        is_flip &= (np.array(projections) != 0).all(-1)  # Token 0 is special.
        assert result.success[row] == is_flip.any()
        assert step_count == (is_flip.argmax() + 1 if is_flip.any() else len(projections))
    assert result.success.sum() >= 3
    assert result.steps.max() > 2 * stage_steps


def test_successes_flip_and_misclassified_rows_are_skipped():
    labels = PREDICTIONS ^ [1, 0, 0, 0]
    result = attack_bag_of_words(labels=labels)
    assert result.skipped.tolist() == [True, False, False, False]
    assert result.success.tolist() == [False, True, True, True]
    assert (result.steps[0], result.ids[0].tolist(), result.history) == (0, IDS[0].tolist(), None)
    assert (predict(BAG_OF_WORDS, result.ids) != labels).all()
    assert np.array_equal(result.mask, MASK)
    assert np.array_equal(result.ids[~MASK], IDS[~MASK])


def test_verify_flips_turns_the_successes_into_texts_that_flip():
    labels = PREDICTIONS ^ [1, 0, 0, 0]
    result = attack_bag_of_words(labels=labels)
    texts = bsa.verify_flips(
        BAG_OF_WORDS, BAG_OF_WORDS.params, EXAMPLE["TEXTS"], labels, result, encoder=LetterCounts()
    )
    assert texts[0] is None
    for row in (1, 2, 3):
        assert BAG_OF_WORDS.tokenizer.encode(texts[row]).ids == result.ids[row][MASK[row]].tolist()


def test_only_editable_tokens_change():
    editable = np.zeros_like(MASK)
    editable[1:, 1:3] = True
    result = attack_bag_of_words(editable=editable, return_history=True)
    is_changed = np.asarray(result.history.ids != IDS[:, None]).any(1)
    assert is_changed.any()
    assert not is_changed[~editable].any()
    assert (result.steps[0], result.success[0], result.skipped[0]) == (0, False, False)


def test_a_targeted_attack_reaches_only_its_target():
    params = BAG_OF_WORDS.params | {"out": jax.random.normal(jax.random.key(1), (8, 4))}
    labels = predict(BAG_OF_WORDS, IDS, params)
    targets = (labels + np.array([0, 1, 2, 3])) % 4
    result = attack_bag_of_words(params, labels, targets=targets)
    assert result.skipped.tolist() == [True, False, False, False]
    assert result.success.sum() >= 2
    assert np.array_equal((predict(BAG_OF_WORDS, result.ids, params) == targets)[1:], result.success[1:])


def test_the_callers_loss_and_optimizer_are_used():
    def compute_constant_loss(logits, label, target):
        return 0 * logits[label] + 7

    result = attack_bag_of_words(loss=compute_constant_loss, return_history=True)
    assert (result.success.any(), result.steps.tolist()) == (False, [24] * 4)
    assert (result.history.adversarial_loss == 7).all()
    assert not attack_bag_of_words(optimizer=lambda _: optax.set_to_zero()).success.any()


def test_a_flip_that_adds_a_special_token_is_no_success():
    tokenizer = type(BAG_OF_WORDS.tokenizer).from_str(BAG_OF_WORDS.tokenizer.to_str())
    flipped_ids = np.asarray(attack_bag_of_words().ids)
    new_ids = set(flipped_ids[flipped_ids != IDS].tolist())
    tokenizer.add_special_tokens([tokenizer.id_to_token(token) for token in new_ids])
    result = attack_bag_of_words(model=dataclasses.replace(BAG_OF_WORDS, tokenizer=tokenizer), editable=MASK)
    assert new_ids
    assert not new_ids & set(result.ids[result.ids != IDS].tolist())


def test_bfloat16_casts_the_weights_and_keeps_the_losses_in_float32():
    dtypes = set()

    def compute_logits(params, embeddings, mask, token_types):
        dtypes.add(params["out"].dtype.name)
        return BAG_OF_WORDS.logits(params, embeddings, mask, token_types).astype(params["out"].dtype)

    def cast_params(params, precision):
        return jax.tree.map(lambda weight: weight.astype(precision), params)

    model = dataclasses.replace(BAG_OF_WORDS, logits=compute_logits, cast_params=cast_params)
    result = attack_bag_of_words(model=model, precision="bfloat16", return_history=True)
    assert (dtypes, result.history.adversarial_loss.dtype) == ({"bfloat16"}, np.float32)
    assert (predict(BAG_OF_WORDS, result.ids) != PREDICTIONS).all()


def test_new_rows_and_params_neither_compile_nor_transfer(caplog):
    def attack(*arguments):
        return bsa.run_block_sparse(BAG_OF_WORDS, *arguments, stage_steps=12)

    arguments = jax.device_put((BAG_OF_WORDS.params, IDS, MASK, PREDICTIONS, np.float32([0.3]), np.float32([10, 0.1])))
    params = BAG_OF_WORDS.params | {"out": -BAG_OF_WORDS.params["out"]}
    new_rows = IDS[::-1], MASK[::-1], 1 - PREDICTIONS[::-1]
    new_arguments = jax.device_put((params, *new_rows, np.float32([0.4]), np.float32([5, 0])))
    for function in (attack, jax.jit(attack)):
        function(*arguments)
        with jax.log_compiles():
            assert function(*new_arguments).success.tolist() == [True] * 4
    with jax.transfer_guard("disallow"):
        jax.block_until_ready(function(*new_arguments))
    assert not caplog.records
    assert "callback" not in str(jax.make_jaxpr(attack)(*arguments))


def test_vmap_and_scan_over_alpha_match_separate_calls():
    def attack(alpha):
        return attack_bag_of_words(alphas=alpha, return_history=True)

    alphas = jnp.array([0.1, 3, 30])
    expected = jax.tree.map(lambda *arrays: np.stack(arrays), *map(attack, alphas))
    assert len({tuple(steps) for steps in expected.steps}) > 1
    assert_trees_match(jax.vmap(attack)(alphas), expected)
    assert_trees_match(jax.lax.scan(lambda _, alpha: (None, attack(alpha)), None, alphas)[1], expected)


@pytest.mark.parametrize(("builder", "jit"), [("build_nnx_classifier", nnx.jit), ("build_linen_classifier", jax.jit)])
def test_it_runs_inside_the_gradient_of_a_flax_model(builder, jit):
    model = EXAMPLE[builder]()
    labels = predict(model, IDS)

    def compute_loss(params):
        result = attack_bag_of_words(params, labels, model)
        logits = model.logits(params, model.embedding_table(params)[result.ids], result.mask, None)
        return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.asarray(labels)).mean(), result

    gradients, result = jit(lambda params: jax.grad(compute_loss, has_aux=True)(params))(model.params)
    assert result.success.any()
    assert np.array_equal(predict(model, result.ids) != labels, result.success)
    assert np.abs(model.embedding_table(gradients)).max() > 0


def test_the_alpha_sweep_example_draws_figure_2(trained, paper_options, tmp_path):
    draw_figure = runpy.run_path(str(ROOT / "examples/alpha_sweep.py"))["main"]
    metrics = draw_figure(trained, TEXTS, LABELS, tmp_path / "figure.svg", (0.1, 20), 25, paper_options["encoder"])
    (low_alpha_accuracy, similarity, error_rate), (high_alpha_accuracy, *_) = metrics.values()
    assert low_alpha_accuracy < high_alpha_accuracy
    assert 0 < similarity < 1
    assert 0 < error_rate <= 1
    assert len(ElementTree.parse(tmp_path / "figure.svg").findall(".//{*}polyline")) == 3


FOUR_DEVICE_SCRIPT = f"""
    import functools, runpy
    import jax, numpy as np
    from jax.sharding import AxisType, NamedSharding, PartitionSpec
    import bsa_jax as bsa

    model = runpy.run_path({str(ROOT / "examples/custom_model.py")!r})["build_function_classifier"]()
    ids = np.random.default_rng(0).integers(1, 12, (8, 5))
    rows = ids, np.arange(5)[None] < np.arange(8)[:, None] % 3 + 3, np.arange(8) % 2
    attack = jax.jit(functools.partial(bsa.run_block_sparse, model, alphas=(9, 1), stage_steps=9, return_history=True))
    expected = attack(model.params, *rows)
    assert expected.success.any()
    for shape, axis_type in [((4, 1), AxisType.Auto), ((2, 2), AxisType.Explicit)]:
        mesh = jax.make_mesh(shape, ("data", "model"), (axis_type,) * 2)
        params = jax.device_put(model.params, NamedSharding(mesh, PartitionSpec(None, "model")))
        result = attack(params, *jax.device_put(rows, NamedSharding(mesh, PartitionSpec("data"))))
        assert result.ids.sharding.shard_shape((8, 5)) == (8 // shape[0], 5), result.ids.sharding
        jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-4), result, expected)
"""


def test_four_devices_give_the_result_of_one():
    run_script(FOUR_DEVICE_SCRIPT, device_count=4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": PREDICTIONS[:3]}, r"expected shape \(4,\) for labels, got \(3,\)"),
        ({"editable": MASK[0]}, r"expected shape \(4, 5\) for editable, got \(5,\)"),
        ({"targets": [0, 1]}, r"expected shape \(4,\) or \(\) for targets"),
        ({"alphas": ()}, r"non-empty vector for alphas"),
        ({"stage_steps": 0}, r"stage_steps"),
        ({"precision": "float16"}, r"precision.*float16"),
        ({"model": dataclasses.replace(BAG_OF_WORDS, head="multi-label")}, r"expected a label for flip"),
    ],
)
def test_errors_name_the_invalid_argument(options, message):
    with pytest.raises(bsa.InputError, match=message):
        attack_bag_of_words(**options)
