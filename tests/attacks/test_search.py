"""The default attack and the exhaustive one, as whole runs."""

import dataclasses
import json
import random
import re

import fakes
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from built_in_kinds import list_edited_texts
from fakes import FAST_OPTIONS, Parity, WordWeights, make_numbered_row
from helpers import LABELS, TEXTS, get_successes

import bsa_jax as bsa
from bsa_jax.edits import registry
from bsa_jax.nn.packing import TokenSequences
from bsa_jax.victims.differentiable import DifferentiableVictim

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def confirm_kinds(directory, results, **options):
    """Assert that PyTorch gives each saved string its saved class, and return the kinds that succeeded."""
    successes = [(result, kind, attempt) for result in results for kind, attempt in result.successes.items()]
    texts = [list(bsa.apply_edits(result.original, attempt.edits).values()) for result, _, attempt in successes]
    assert tiny.compute_torch_logits(directory, texts, **options).argmax(-1).tolist() == [
        attempt.prediction for *_, attempt in successes
    ]
    assert all(attempt.prediction != result.label and attempt.words_changed <= 4 for result, _, attempt in successes)
    return {kind for _, kind, _ in successes}


@pytest.mark.parametrize("kind", ["gpt2", "bert", "xlm-roberta"])
def test_pytorch_confirms_every_kind_with_every_tokenizer(shallow_factory, defaults, kind):
    directory = shallow_factory(kind, initializer_range=0.5)
    results = bsa.attack(directory, [(text, text) for text in TEXTS], **defaults, precision="bfloat16")
    assert confirm_kinds(directory, results) >= {"filler", "typo", "obfuscation"}
    for result in get_successes(results):
        assert result.kind == next(iter(result.successes))
        assert (result.edits, {edit.field for edit in result.edits}) == (
            result.attempts[result.kind].edits,
            {"text_pair"},
        )
        assert result.passes == sum(attempt.passes for attempt in result.attempts.values())


def test_a_letter_that_the_tokenizer_does_not_know_can_be_a_success(shallow_factory, defaults):
    class Cyrillic:
        name, rules = "cyrillic", ()

        def candidates(self, text):
            return [bsa.Replacement(*match.span(), "ж") for match in re.finditer(r"\w+", text)]

    directory = shallow_factory("bert", initializer_range=0.5)
    assert confirm_kinds(directory, bsa.attack(directory, TEXTS, **defaults, edits=[Cyrillic()])) == {"cyrillic"}


def test_no_two_candidates_that_tokenize_alike_are_scored(shallow_factory, defaults, monkeypatch):
    scored, estimate = [], DifferentiableVictim.estimate_logits
    monkeypatch.setattr(
        DifferentiableVictim, "estimate_logits", lambda self, inputs: scored.extend(inputs) or estimate(self, inputs)
    )
    options = {"edits": ["style", "obfuscation"], "method": "exhaustive", "min_similarity": 0.9999999}
    [result] = bsa.attack(shallow_factory("bert"), TEXTS[1], **defaults, **options)
    assert result.passes == len(scored) == len({tokens.ids.tobytes() for tokens in scored})
    assert 0 < len(scored) < len(list_edited_texts("obfuscation", TEXTS[1]))


def test_exhaustive_finds_just_the_rows_that_one_edit_flips():
    model, texts = WordWeights(), sorted({row["text"] for row in tiny.make_reviews(40)} | {"A good, great story."})
    options = FAST_OPTIONS | {"edits": "typo"}
    proved, guided = (
        bsa.attack(model, texts, **options, **more) for more in ({"method": "exhaustive"}, {"max_words": 1})
    )
    can_flip = [
        bool((np.array(model.scores(list_edited_texts("typo", text)))[:, 1] * (1 - 2 * result.label) >= 1e-3).any())
        for text, result in zip(texts, proved, strict=True)
    ]
    assert [result.status == "success" for result in proved] == can_flip
    assert 0.9 * sum(can_flip) <= guided.summary["success"] <= sum(can_flip) < len(texts)
    assert guided.summary["passes"] < proved.summary["passes"]


def test_a_hard_row_gets_more_queries_than_an_easy_one():
    def score_texts(texts):
        return [[0.0, 4 * text.count("wonderful") - 2.0] for text in texts]

    easy, hard = bsa.attack(
        score_texts, ["A wonderful day.", "A wonderful day. " * 6], **FAST_OPTIONS | {"edits": "typo"}
    )
    assert (easy.status, hard.status) == ("success", "failed")
    assert 3 * easy.passes < hard.passes


def test_mixed_flips_what_no_kind_flips_alone():
    def score_texts(texts):
        return [[0.0, 1.5 - text.isupper() - ("wonderful" not in text.lower())] for text in texts]

    [result] = bsa.attack(score_texts, "A wonderful day for @Anna", **FAST_OPTIONS | {"edits": ["style", "typo"]})
    assert (result.status, result.reason) == ("failed", "held")  # the mention keeps its lower-case letters
    [result] = bsa.attack(score_texts, "A wonderful day, 2024", **FAST_OPTIONS | {"edits": ["style", "typo"]})
    assert [attempt.status for attempt in result.attempts.values()] == ["failed", "failed", "success"]
    assert (result.kind, result.words_changed) == ("mixed", 2)
    assert re.fullmatch(r"A W[A-Z]{6,8}L DAY, 2024", result.adversarial["text"])


def test_a_long_text_gets_a_tenth_of_its_words_and_keeps_no_unneeded_edit():
    def score_texts(texts):
        return [[0.0, text.count("wonderful") - 92.5] for text in texts]

    [result] = bsa.attack(score_texts, " ".join(["wonderful"] * 100), **FAST_OPTIONS | {"edits": "typo"})
    assert (result.status, len(result.edits)) == ("success", 8)


def get_attempts(result):
    """Return the attempts of `result` without their margins, which may differ by rounding."""
    return {kind: dataclasses.replace(attempt, best_margin=None) for kind, attempt in result.attempts.items()}


def test_a_row_does_not_depend_on_order_or_shard(model, defaults):
    options, order = defaults | {"precision": "float32"}, random.Random(0).sample(range(12), 12)
    whole = bsa.attack(model, TEXTS, **options)
    shuffled = bsa.attack(model, [TEXTS[row] for row in order], **options)
    assert list(map(get_attempts, shuffled)) == [get_attempts(whole[row]) for row in order]
    shard = bsa.attack(model, TEXTS, shard="1/3", **options)
    assert list(map(get_attempts, shard)) == list(map(get_attempts, whole[1::3]))


def test_the_users_constraints_hold_for_every_kind(model, defaults):
    options = {"protect_words": tiny.NOUNS, "protect_ranges": "0:3", "ban_words": ["to", "that"], "max_words": 1}
    for result in get_successes(bsa.attack(model, TEXTS, LABELS, **defaults, **options)):
        for attempt in result.successes.values():
            old, new = result.original["text"], bsa.apply_edits(result.original, attempt.edits)["text"]
            assert (attempt.words_changed, old[:3] in new) == (1, True)
            assert all(noun in new for noun in tiny.NOUNS if noun in old)
            assert not re.search(r"\b(to|that)\b", new, re.IGNORECASE)


def test_the_unread_tail_stays(trained, model, defaults):
    texts = [f"{text} {'and the plot ' * 2000}END" for text in TEXTS[:3]]
    results = bsa.attack(model, texts, **defaults, max_length=14, max_words=4, edits=["typo", "obfuscation", "filler"])
    assert confirm_kinds(trained, results, truncation=True, max_length=14)
    assert all(
        result.adversarial["text"].endswith(result.original["text"][100:]) for result in get_successes(results, 1)
    )


@pytest.mark.parametrize("steps", [1, 3, 7])
def test_max_steps_bounds_a_row_and_makes_it_inconclusive(steps):
    [result] = bsa.attack(Parity(), [make_numbered_row(100, 0)], **FAST_OPTIONS, max_steps=steps)
    assert (result.steps, result.reason, result.doubt) == (steps, "out_of_steps", "out_of_steps")


def test_a_cap_that_is_never_reached_leaves_the_row_conclusive():
    free, capped = (
        bsa.attack(Parity(), [make_numbered_row(100, 0)], **FAST_OPTIONS, max_steps=steps) for steps in (None, 400)
    )
    assert (free, free[0].doubt) == (capped, None)


def test_a_kind_without_resources_leaves_the_row_to_the_others(defaults):
    options = {"encoder": fakes.LetterCounts(), "language_model": defaults["language_model"]}
    [russian] = bsa.attack(WordWeights(), "Это совершенно замечательный фильм", scores="logits", **options)
    assert russian.attempts["filler"].status == russian.attempts["typo"].status == "not_applicable"
    assert russian.attempts["obfuscation"].passes
    [russian] = bsa.attack(
        WordWeights(), "Это совершенно замечательный фильм", scores="logits", **options, language="ru"
    )
    assert (russian.attempts["filler"].reason, russian.attempts["typo"].passes > 0) == ("no_word_list", True)
    [chinese] = bsa.attack(fakes.CONSTANT, "这部电影很好看", **options)
    assert (chinese.attempts["typo"].status, chinese.attempts["obfuscation"].status) == ("not_applicable", "failed")


def test_english_with_links_names_or_capitals_is_attacked(shared):
    texts = [
        result.original["text"] for result in bsa.attack(WordWeights(), shared / "cases/tweets.csv", **FAST_OPTIONS)
    ]
    for result in bsa.attack(
        WordWeights(), [*texts, "YOU ARE A STUPID IDIOT", "From Los Angeles to El Paso."], **FAST_OPTIONS
    ):
        assert result.attempts["typo"].passes
        assert result.attempts["filler"].status != "not_applicable"


def test_a_kind_that_is_not_chosen_loads_nothing(model, paper_options, monkeypatch):
    monkeypatch.setattr(registry, "load_english_phrases", lambda: 1 / 0)
    results = bsa.attack(model, TEXTS[:2], edits="style", encoder=paper_options["encoder"], language_model="/no/such")
    assert list(results.summary["kinds"]) == ["style"]


def test_a_zero_gradient_is_reported_and_the_search_continues_without_it(model, defaults, caplog):
    def compute_logits(params, embeddings, mask, token_types):
        return model.logits(params, embeddings.round(6), mask, token_types)  # rounding has no gradient

    blind = bsa.FunctionClassifier(
        model.tokenizer, model.class_names, model.params, model.embedding_table, compute_logits
    )
    results = bsa.attack(blind, TEXTS, **defaults, edits="obfuscation")
    assert results.summary["lacks_gradient"] == len(TEXTS)
    assert caplog.text.count("gradient of some rows is zero") == 1
    get_successes(results, 6)


@pytest.mark.parametrize("constraints", ["natural", "paper"])
def test_the_search_continues_from_a_flip_that_is_only_rounding(model, defaults, monkeypatch, constraints):
    """The estimates say that one edit flips the row, and the exact logits that it takes two."""
    text = "The wonderful music was lovely today."

    def compute_exact_logits(self, inputs):
        sequences = TokenSequences.from_tokens(inputs)
        texts = map(model.tokenizer.decode, map(list, np.split(sequences.ids, sequences.sizes.cumsum())[:-1]))
        return np.array([[len(set(text.split()) - set(edited.split())) - 1.0001, 0.0] for edited in texts])

    monkeypatch.setattr(DifferentiableVictim, "compute_logits", compute_exact_logits)
    monkeypatch.setattr(
        DifferentiableVictim, "estimate_logits", lambda *inputs: compute_exact_logits(*inputs) + np.array([2e-4, 0])
    )
    options = {"edits": "typo"} if constraints == "natural" else {"min_similarity": -1}
    [result] = bsa.attack(model, text, **defaults, constraints=constraints, **options)
    assert (result.status, len(result.edits)) == ("success", 2)


def test_a_flip_inside_the_rounding_margin_is_no_evidence_of_robustness(model, defaults):
    def compute_logits(params, embeddings, mask, token_types):
        return jnp.stack([5e-4 * (mask.sum(axis=1) > 5), jnp.full(len(mask), 1e-4)], axis=1)

    narrow = bsa.FunctionClassifier(
        model.tokenizer, model.class_names, model.params, model.embedding_table, compute_logits
    )
    [result] = bsa.attack(narrow, "The film was good.", **defaults, edits="typo")
    assert (result.status, result.doubt) == ("failed", "narrow_flip")


def test_the_defaults_on_real_rows_work_offline_after_a_download(downloads, shared, command, process, tmp_path):
    assert len(re.findall(r" at [0-9a-f]{40}\n", command("download", "--model", SENTIMENT).stdout)) == 3
    data = ["--data", shared / "data/sst2/validation.jsonl", "--sample", 4, "--out", tmp_path]
    offline = process("attack", "--model", SENTIMENT, *data, HF_HUB_OFFLINE="1")
    assert ("error" in offline.communicate()[1], offline.returncode) == (False, 0)
    assert confirm_kinds(SENTIMENT, bsa.load_run(tmp_path)) >= {"filler", "typo", "obfuscation"}
    assert json.loads((tmp_path / "summary.json").read_text())["success"] >= 2
