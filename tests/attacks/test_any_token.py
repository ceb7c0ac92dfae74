"""Any-token substitution, which is the guided method under the paper's constraints, and its device steps."""

import numpy as np
import pytest
import tiny
import torch
from helpers import LABELS, TEXTS, compute_adversarial_logits, get_successes
from hypothesis import given, settings
from hypothesis import strategies as st

import bsa_jax as bsa
from bsa_jax.attacks.goals import Query, make_goal
from bsa_jax.attacks.gradients import compute_query_gradients, compute_soft_margin_loss
from bsa_jax.nn.prefixes import make_prefix_batches
from bsa_jax.nn.top_k import VocabularyTopK
from bsa_jax.runtime.device_policy import DevicePolicy
from bsa_jax.text.tokens import TextCodec, Tokens
from bsa_jax.victims.differentiable import DifferentiableVictim


@pytest.fixture(scope="module")
def any_token_options(paper_options):
    return paper_options | {"method": "guided", "max_steps": 8}


@pytest.mark.parametrize("kind", ["gpt2", "bert", "xlm-roberta"])
def test_pytorch_confirms_flips_with_every_kind_of_tokenizer(shallow_factory, any_token_options, kind):
    directory = shallow_factory(kind, initializer_range=0.5)
    pairs = [(text, f"  {text.upper()}") for text in TEXTS]
    successes = get_successes(
        bsa.attack(directory, pairs, **any_token_options, min_similarity=-1, precision="bfloat16"), 8
    )
    assert compute_adversarial_logits(directory, successes).argmax(-1).tolist() == [
        result.adversarial_prediction for result in successes
    ]
    assert {edit.field for result in successes for edit in result.edits} == {"text_pair"}


def test_no_edit_of_a_success_can_be_undone(shallow_factory, any_token_options):
    directory = shallow_factory("gpt2", initializer_range=0.1)
    texts = [" ".join(TEXTS[index : index + 4]) for index in range(8)]
    target = int(tiny.compute_torch_logits(directory, [[text] for text in texts]).mean(0).argmin())
    results = bsa.attack(directory, texts, **any_token_options, target=target, min_similarity=-1, precision="float32")
    assert set(compute_adversarial_logits(directory, get_successes(results)).argmax(-1)) == {target}
    fewer = [
        [bsa.apply_edits(result.original, [other for other in result.edits if other != edit])["text"]]
        for result in get_successes(results)
        for edit in result.edits
    ]
    assert target not in tiny.compute_torch_logits(directory, fewer).argmax(-1)


def test_users_constraints_hold(model, any_token_options):
    options = {"protect_words": tiny.NOUNS, "protect_ranges": "0:3", "ban_words": ["bad", "good"], "max_words": 1}
    for result in get_successes(
        bsa.attack(model, TEXTS, LABELS, **any_token_options | {"max_steps": 32}, **options), 8
    ):
        [edit] = result.edits
        assert edit.start >= 3
        assert edit.old not in tiny.NOUNS
        assert edit.new.strip() not in ("bad", "good")


def test_a_row_is_bounded_and_scores_no_sentence_twice(model, any_token_options, monkeypatch):
    scored, estimate_logits = [], DifferentiableVictim.estimate_logits
    monkeypatch.setattr(
        DifferentiableVictim,
        "estimate_logits",
        lambda self, inputs: scored.extend(inputs) or estimate_logits(self, inputs),
    )
    [result] = bsa.attack(model, TEXTS[1], **any_token_options | {"max_steps": 3}, min_similarity=0.99999)
    assert (result.status, result.reason, result.steps) == ("failed", "low_similarity", 3)
    assert result.passes == len(scored) + 2 * result.steps  # A gradient counts as two queries.
    assert len({tokens.key for tokens in scored}) == len(scored)


def test_the_summary_separates_robust_rows_from_rejected_flips(model, any_token_options):
    rows = [*TEXTS[:3], "good"]
    options = any_token_options | {"min_similarity": 0.99999, "protect_patterns": "^good$"}
    outcomes = bsa.attack(model, rows, **options).summary["outcomes"]
    assert {name: outcome["share"] for name, outcome in outcomes.items()} == {
        "nothing_editable": 0.25,
        "low_similarity": 0.75,
    }
    assert outcomes["low_similarity"]["interval"] == pytest.approx([0.3006, 0.9544], abs=1e-4)


def test_a_second_classifier_must_keep_the_label(model, trained, any_token_options, shallow_factory):
    with pytest.raises(bsa.InputError, match="it is the attacked model"):
        bsa.attack(model, TEXTS, **any_token_options, second_opinion=str(trained))
    other = shallow_factory("gpt2", num_labels=2, id2label={0: "Positive", 1: "Negative"})
    successes = get_successes(bsa.attack(model, TEXTS, **any_token_options, second_opinion=str(other)), 1)
    assert (1 - compute_adversarial_logits(other, successes).argmax(-1)).tolist() == [
        result.label for result in successes
    ]
    with pytest.raises(bsa.InputError, match=r"second_opinion.*its classes are"):
        bsa.attack(model, TEXTS, **any_token_options, second_opinion=str(shallow_factory("gpt2")))


def test_a_plain_function_is_attacked_too(model, any_token_options):
    custom = bsa.FunctionClassifier(
        model.tokenizer, model.class_names, model.params, model.embedding_table, model.logits
    )
    get_successes(bsa.attack(custom, TEXTS, LABELS, **any_token_options), 10)
    with pytest.raises(bsa.InputError, match="no optimizer"):
        bsa.attack(custom, TEXTS, **any_token_options, optimizer=print)


def test_gradients_are_pytorchs(checkpoint_factory):
    directory = checkpoint_factory("gpt2")
    victim, reference = DifferentiableVictim(bsa.load_classifier(directory)), tiny.load_torch_model(directory)[0]
    goals = [
        Query(tokens, make_goal(1, target))
        for tokens in victim.codec.encode([[t] for t in TEXTS[:3]])
        for target in (None, 2)
    ]
    for goal, actual in zip(goals, compute_query_gradients(victim, compute_soft_margin_loss, goals), strict=True):
        point = reference.get_input_embeddings()(torch.tensor(goal.tokens.ids).long()).detach().requires_grad_()
        logits = reference(inputs_embeds=point[None]).logits[0]
        gain = (
            logits[[0, 2, 3]].logsumexp(0) - logits[1]
            if goal.goal.target < 0
            else logits[2] - logits[[0, 1, 3]].logsumexp(0)
        )
        assert np.allclose(actual, torch.autograd.grad(gain, point)[0], atol=1e-4, rtol=1e-3)


def make_tokens(ids):
    return Tokens(np.array(ids, np.int32), np.zeros(len(ids), np.int32))


@pytest.mark.parametrize("kind", ["gpt2", "qwen2"])
def test_shared_prefixes_change_no_logit(shallow_factory, kind):
    victim = DifferentiableVictim(bsa.load_classifier(shallow_factory(kind)))

    @settings(max_examples=15)
    @given(st.lists(st.lists(st.integers(5, 7), min_size=1, max_size=40), min_size=1, max_size=70))
    def check_logits(rows):
        sentences = [make_tokens(ids) for ids in rows]
        assert np.allclose(victim.estimate_logits(sentences), victim.compute_logits(sentences), atol=2e-4)

    check_logits()


def test_a_shared_prefix_is_computed_once(model):
    start = list(range(5, 105))
    [batch] = make_prefix_batches(
        DifferentiableVictim(model).packer, [make_tokens([*start, last, 9]) for last in range(20)], "estimates"
    )
    assert int((batch.layout.segments >= 0).sum()) == 100 + 20 * 2


@pytest.mark.parametrize("size", [3, 300, 20_000])
def test_ranking_is_numpys_sort(size):
    random = np.random.default_rng(size)
    table, vectors = random.normal(size=(2 * size, 8)), random.normal(size=(70, 8))
    ids = np.arange(1, 2 * size, 2)
    top_ids = VocabularyTopK(table, ids, 5, DevicePolicy.create())(vectors.astype(np.float32))
    expected = np.sort(vectors @ table[ids].T)[:, ::-1][:, :5]
    assert np.allclose(np.einsum("vd,vkd->vk", vectors, table[top_ids]), expected, atol=1e-4)


def test_any_text_gets_a_status_and_edits_that_rebuild_it(model, any_token_options):
    texts = []
    settings(max_examples=60)(given(st.text(max_size=30))(lambda text: texts.append(text)))()
    results = bsa.attack(
        model, [f"{text} good" for text in texts], **any_token_options | {"max_steps": 2}, min_similarity=-1
    )
    assert len(results) == len(texts)
    assert all(np.isfinite(result.similarity) for result in get_successes(results, 20))


def test_the_unread_tail_of_a_long_row_is_kept_but_not_searched(trained, model, any_token_options, monkeypatch):
    texts, lengths, encode = [f"{text} {'and the plot ' * 200}END" for text in TEXTS[:4]], [], TextCodec.encode
    monkeypatch.setattr(
        TextCodec, "encode", lambda self, rows: lengths.extend(len(r[0]) for r in rows) or encode(self, rows)
    )
    successes = get_successes(bsa.attack(model, texts, **any_token_options, max_length=14), 2)
    assert all(result.adversarial["text"].endswith(result.original["text"][100:]) for result in successes)
    assert np.median(lengths) < 300
    predictions = compute_adversarial_logits(trained, successes, truncation=True, max_length=14).argmax(-1)
    assert predictions.tolist() == [result.adversarial_prediction for result in successes]
