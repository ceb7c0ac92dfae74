"""`Attacker`: reuse between jobs, isolation between attackers, and model capabilities."""

import dataclasses

import jax
import numpy as np
import pytest
import tiny
from forking import run_script
from helpers import LABELS, TEXTS

import bsa_jax as bsa
from bsa_jax.nn.checkpoint import Checkpoint
from bsa_jax.victims import differentiable


@pytest.fixture
def compilations():
    """The names of the programs that JAX lowers while the test runs."""
    names = []

    def record(event, _duration, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(record)
    jax.jit(lambda value: value + 1)(0)
    assert names  # The listener works.
    yield names
    jax.monitoring.unregister_event_duration_listener(record)


@pytest.fixture
def call_widths(monkeypatch):
    """The token count of each call of the classifier."""
    widths, classify = [], differentiable.classify
    monkeypatch.setattr(differentiable, "classify", lambda *inputs: widths.append(inputs[2].size) or classify(*inputs))
    return widths


def get_outcomes(results):
    return [(result.status, result.adversarial) for result in results]


@pytest.mark.parametrize("options", [{}, {"constraints": "paper"}, {"method": "paper", "stage_steps": 3}])
def test_a_second_job_loads_and_compiles_nothing(model, defaults, options, compilations, monkeypatch):
    options = defaults | options | {"tokens_per_batch": 256}
    noise = np.random.default_rng(0)
    params = {name: value + 0.05 * noise.standard_normal(value.shape, "f") for name, value in model.params.items()}
    attacker = bsa.Attacker(model, **options)
    first = attacker.attack(TEXTS[:2], LABELS[:2])
    compilations.clear()
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "__init__", lambda *_: pytest.fail("a checkpoint was loaded"))
        second = attacker.attack(TEXTS, LABELS, params=params)
        assert get_outcomes(attacker.attack(TEXTS[:2], LABELS[:2])) == get_outcomes(first)
    assert compilations == []
    assert second[0].original_probabilities != first[0].original_probabilities
    assert get_outcomes(second) == get_outcomes(
        bsa.attack(dataclasses.replace(model, params=params), TEXTS, LABELS, **options)
    )


def test_params_of_another_shape_are_rejected(model, defaults):
    with pytest.raises(bsa.InputError, match="same pytree structure and shapes"):
        bsa.Attacker(model, edits="typo", precompile=False, **defaults).attack(TEXTS, params={"weights": np.zeros(3)})


def test_each_attacker_keeps_its_own_batch_size(model, defaults, call_widths):
    narrow, wide = (
        bsa.Attacker(model, edits="typo", tokens_per_batch=size, precompile=False, **defaults) for size in (256, 512)
    )
    outcomes = []
    for attacker, size in [(narrow, 256), (wide, 512), (narrow, 256)]:
        call_widths.clear()
        outcomes.append(get_outcomes(attacker.attack(tiny.make_reviews(30))))
        assert max(call_widths) == size
    assert outcomes[0] == outcomes[1] == outcomes[2]


def test_running_out_of_memory_only_shrinks_the_batches_of_that_job(model, defaults, call_widths, monkeypatch):
    attacker = bsa.Attacker(model, edits="typo", tokens_per_batch=512, precompile=False, **defaults)
    rows, classify = tiny.make_reviews(30), differentiable.classify

    def classify_in_limited_memory(*inputs):
        if inputs[2].size > 256:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes.")
        return classify(*inputs)

    with monkeypatch.context() as patch:
        patch.setattr(differentiable, "classify", classify_in_limited_memory)
        limited = attacker.attack(rows)
    assert max(call_widths) == 256
    assert get_outcomes(attacker.attack(rows)) == get_outcomes(limited)
    assert max(call_widths) == 512


def test_a_custom_model_with_packed_logits_gets_several_texts_per_lane(model, defaults):
    slot_counts = []

    def compute_packed_logits(params, embeddings, layout):
        slot_counts.append(layout.pooled.shape[1])
        return model.packed_logits(params, embeddings, layout)

    parts = model.tokenizer, model.class_names, model.params, model.embedding_table
    custom = bsa.FunctionClassifier(*parts, logits=None, packed_logits=compute_packed_logits, is_causal=True)
    results, expected = (bsa.attack(victim, TEXTS, LABELS, edits="typo", **defaults) for victim in (custom, model))
    assert get_outcomes(results) == get_outcomes(expected)
    assert min(slot_counts) > 1


def test_the_callers_mesh_and_shardings_are_kept(trained, defaults, model):
    script = f"""
        import dataclasses, jax, bsa_jax as bsa
        from jax.sharding import NamedSharding, PartitionSpec
        from bsa_jax.victims import differentiable

        mesh, name = jax.make_mesh((2, 2), ("batch", "tensor")), "transformer.h.0.mlp.c_fc.weight"
        model = bsa.load_classifier({str(trained)!r})
        sharded = jax.device_put(model.params[name], NamedSharding(mesh, PartitionSpec("tensor")))
        classify, specs = differentiable.classify, set()

        def record_shardings(program, params, ids, layout):
            if not isinstance(ids, jax.core.Tracer):
                specs.add((params[name].sharding.spec, ids.sharding.spec))
            return classify(program, params, ids, layout)

        differentiable.classify = record_shardings
        model = dataclasses.replace(model, params=model.params | {{name: sharded}})
        for options in ({{}}, {{"mesh": mesh}}):
            results = bsa.attack(model, {TEXTS[:3]!r}, edits="typo", **{defaults!r}, **options)
            print([result.adversarial for result in results])
        assert specs == {{(PartitionSpec("tensor"), PartitionSpec("batch"))}}, specs
    """
    output = run_script(script, device_count=4)
    expected = [result.adversarial for result in bsa.attack(model, TEXTS[:3], edits="typo", **defaults)]
    assert output.splitlines() == [str(expected)] * 2
