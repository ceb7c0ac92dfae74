"""Step and query limits of the paper's method and GBDA, and what they record about a row."""

import math

import pytest
import tiny
from helpers import LABELS, TEXTS

import bsa_jax as bsa
from bsa_jax.attacks.block_sparse import batched_optimizer
from bsa_jax.attacks.block_sparse.method import select_stages
from bsa_jax.attacks.config import resolve_settings
from bsa_jax.attacks.gbda import relaxation
from bsa_jax.victims.differentiable import DifferentiableVictim


@pytest.fixture
def query_counts(monkeypatch):
    """Records the queries of each call that reaches the model, in a job of one row."""
    counts = []

    def spy_on(owner, name, count_queries):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *inputs: counts.append(count_queries(inputs)) or function(*inputs))

    spy_on(batched_optimizer, "step_lanes", lambda _: 2)
    spy_on(relaxation, "step", lambda _: 2 * 10)
    spy_on(DifferentiableVictim, "compute_logits", lambda inputs: len(inputs[1]))
    return counts


@pytest.fixture(params=["paper", "gbda"])
def options(request, paper_options, shallow_factory):
    causal_model = str(shallow_factory("gpt2", causal=True))
    return paper_options | {"method": request.param, "causal_model": causal_model, "precision": "float32"}


@pytest.mark.parametrize("max_queries", [3, 30, 700])
def test_max_queries_bounds_the_model_calls(model, options, query_counts, max_queries):
    # No flip passes this similarity, so that failed verifications use queries too.
    options |= {"max_queries": max_queries, "min_similarity": 0.99999, "stage_steps": 501}
    [result] = bsa.attack(model, TEXTS[1], **options)
    assert (result.status, result.doubt) == ("failed", "out_of_queries")
    assert max_queries * 0.9 - 20 < sum(query_counts) <= max_queries


def test_queries_to_success_counts_steps_and_verifications(model, paper_options, query_counts):
    [result] = bsa.attack(model, TEXTS[1], **paper_options | {"precision": "float32", "min_similarity": -1})
    # The clean prediction is left out, and so is the step whose forward pass classified the flip.
    assert result.passes < result.attempts["any"].queries_to_success == sum(query_counts) - 1 - 2


def test_best_margin_is_that_of_the_closest_text(trained, model, paper_options):
    results = bsa.attack(model, TEXTS, LABELS, **paper_options, min_similarity=0.99999, max_steps=20)
    attempts = [result.attempts["any"] for result in results]
    assert sum(bool(attempt.closest_edits) for attempt in attempts) >= 3
    texts = [
        [bsa.apply_edits({"text": text}, a.closest_edits)["text"]] for text, a in zip(TEXTS, attempts, strict=True)
    ]
    logits = tiny.compute_torch_logits(trained, texts)
    expected = [row[1 - label] - row[label] for row, label in zip(logits, LABELS, strict=True)]
    assert [attempt.best_margin for attempt in attempts] == pytest.approx(expected, abs=1e-3)
    assert max(expected) <= 0


@pytest.mark.parametrize(
    ("step_limit", "expected"),
    [
        (10, [(0.15, 10), (0.3, 2)]),
        (128, [(0.15, 10), (0.15, 5), (0.3, 8), (0.3, 2)]),
        (math.inf, [(rate, alpha) for rate in (0.15, 0.3) for alpha in (10, 8, 5, 2)]),
    ],
)
def test_a_small_step_limit_keeps_evenly_spaced_stages(step_limit, expected):
    assert select_stages(resolve_settings(bsa.AttackSettings(method="paper")).method, step_limit) == expected


def test_max_steps_is_shared_among_the_stages(model, paper_options, monkeypatch):
    stages, advance = {}, batched_optimizer.BatchedOptimizer.advance
    monkeypatch.setattr(
        batched_optimizer.BatchedOptimizer,
        "advance",
        lambda self, stage: advance(self, stages.setdefault(stage, stage)),
    )
    options = paper_options | {"learning_rates": [0], "alphas": [10, 5, 2], "stage_steps": 501}
    [result] = bsa.attack(model, TEXTS[0], **options, max_steps=100)
    assert [(stage.alpha, stage.steps) for stage in stages] == [(10, 34), (5, 33), (2, 33)]
    assert (result.steps, result.doubt) == (100, "out_of_steps")
