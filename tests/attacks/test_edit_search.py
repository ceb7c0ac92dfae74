"""`build_edit_table`, `run_edit_search` and `verify_flips`, compared with the tokenizer and with exhaustive search."""

import runpy
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from forking import run_script
from helpers import ROOT

import bsa_jax as bsa
from bsa_jax.attacks.edit_search import table as table_module
from bsa_jax.attacks.edit_search.builder import hash_group
from bsa_jax.edits.candidates import build_candidates
from bsa_jax.edits.lexicon import load_lexicon
from bsa_jax.edits.registry import load_kinds
from bsa_jax.edits.typo import Typo
from bsa_jax.text.edits import apply_replacements
from bsa_jax.text.words import SpanSet
from bsa_jax.victims.differentiable import DifferentiableVictim

REVIEWS = tiny.make_reviews(8, seed=4)
TEXTS, LABELS = [row["text"] for row in REVIEWS], np.array([row["label"] for row in REVIEWS])
EDITS = ["filler", "typo", "obfuscation"]
SHAPE = {"length": 64, "max_options": 256}


class AdditiveModel(nn.Module):
    """Its logits are a sum over tokens, so the best edit of each word does not depend on the others."""

    @nn.compact
    def __call__(self, embeddings, mask):
        return nn.Dense(2)((embeddings * mask[..., None]).sum(1))


def make_additive_classifier(family="wordpiece", max_length=512):
    tokenizer, rng = tiny.build_tokenizer(family), np.random.default_rng(0)
    table = rng.normal(size=(tokenizer.get_vocab_size(), 4)).astype(np.float32)
    dense = {"kernel": rng.normal(size=(4, 2)).astype(np.float32), "bias": np.zeros(2, np.float32)}

    def compute_logits(params, embeddings, mask, _):
        return AdditiveModel().apply({"params": {"Dense_0": params["dense"]}}, embeddings, mask)

    params = {"table": table, "dense": dense}
    return bsa.FunctionClassifier(
        tokenizer, ["a", "b"], params, lambda tree: tree["table"], compute_logits, max_length=max_length
    )


def compute_additive_margin(classifier, text, label):
    logits = (
        classifier.params["table"][classifier.tokenizer.encode(text).ids].sum(0) @ classifier.params["dense"]["kernel"]
    )
    return logits[1 - label] - logits[label]


def rebuild_text(text, keys):
    """Apply the edits with the non-zero `keys` to `text`."""
    kinds = load_kinds(bsa.AttackSettings(edits=EDITS), None, None)
    groups = [group for kind in kinds for group in build_candidates(text, kind, SpanSet([])).groups]
    options = {hash_group(group) + index: (group, index) for group in groups for index in range(len(group.options))}
    chosen = [options[key] for key in np.asarray(keys).tolist() if key]
    return apply_replacements(text, [group.get_candidate(index).replacements[0] for group, index in chosen])


@pytest.fixture(scope="module")
def additive():
    return make_additive_classifier()


@pytest.fixture(scope="module")
def predictions(additive):
    return np.array([compute_additive_margin(additive, text, 0) > 0 for text in TEXTS], np.int32)


@jax.jit
def choose_and_splice(row, priorities):
    """Add up to four options to `row` in the order of `priorities`, and return them with the spliced tokens."""

    def add_option(_, is_chosen):
        is_addable = table_module.find_addable_options(row.options, is_chosen)
        return is_chosen | (is_addable & (priorities == jnp.where(is_addable, priorities, -1).max()))

    is_chosen = jax.lax.fori_loop(0, 4, add_option, jnp.zeros(len(priorities), bool))
    return jnp.where(is_chosen, row.options.keys, 0), table_module.splice_options(row, is_chosen)


@pytest.mark.parametrize(
    ("family", "field"),
    [("bpe", None), ("sentencepiece", None), ("trimmed-bpe", 1), ("wordpiece", 0), ("wordpiece", 1)],
)
def test_spliced_edits_equal_the_tokenized_text(family, field):
    classifier, rng, checked_count = make_additive_classifier(family), np.random.default_rng(0), 0
    rows = [[text] if field is None else [text, TEXTS[index - 1]] for index, text in enumerate(TEXTS)]
    table = bsa.build_edit_table(classifier, rows, EDITS, field=field or 0, length=128, max_options=256)
    for index in [*range(len(rows))] * 3:
        keys, tokens = choose_and_splice(jax.tree.map(lambda array, i=index: array[i], table), rng.permutation(256))
        texts = list(rows[index])
        texts[field or 0] = rebuild_text(texts[field or 0], keys)
        expected = classifier.tokenizer.encode(*texts)
        if len(expected.ids) <= 128:
            assert np.asarray(tokens.ids)[: tokens.sizes].tolist() == expected.ids
            assert np.asarray(tokens.types)[: tokens.sizes].tolist() == expected.type_ids
            checked_count += np.count_nonzero(keys) > 1
    assert checked_count > 20


def test_a_long_candidate_is_truncated_at_the_models_limit_and_otherwise_dropped():
    text, priorities = "The lovely music and the great acting.", np.arange(256)
    sizes = []
    for max_length in (12, 512):
        classifier = make_additive_classifier(max_length=max_length)
        row = jax.tree.map(
            lambda array: array[0], bsa.build_edit_table(classifier, [text], "typo", length=12, max_options=256)
        )
        keys, tokens = choose_and_splice(row, priorities)
        sizes.append(int(tokens.sizes))
        full_ids = classifier.tokenizer.encode(rebuild_text(text, keys)).ids
        assert tokens.ids.tolist() == ([*full_ids[:11], full_ids[-1]] if max_length == 12 else [0] * 12)
    assert sizes == [12, 0]


def test_a_wide_search_finds_the_optimum_of_an_additive_model(additive, predictions):
    table = bsa.build_edit_table(additive, TEXTS, "typo", **SHAPE)
    result = bsa.run_edit_search(additive, additive.params, table, predictions, 256, 2, stop_margin=np.inf)
    typo, expected = Typo(load_lexicon("en")), []
    for text, label in zip(TEXTS, predictions, strict=True):
        original = compute_additive_margin(additive, text, label)
        gains = [
            max(compute_additive_margin(additive, text[:start] + new + text[end:], label) for new in options) - original
            for start, end, options in typo.candidates(text)
        ]
        expected.append(original + sum(sorted([0, 0, *gains])[-2:]))
    assert result.margin == pytest.approx(np.array(expected), abs=1e-4)
    assert result.success.tolist() == [margin > 0 for margin in expected]


def test_the_gradient_ranks_better_than_chance(additive, predictions):
    table = bsa.build_edit_table(additive, TEXTS, "typo", **SHAPE)
    best, narrow, unedited = (
        bsa.run_edit_search(additive, additive.params, table, predictions, width, cap, stop_margin=np.inf).margin
        for width, cap in [(256, 1), (4, 1), (4, 0)]
    )
    assert (narrow - unedited).sum() > 0.9 * (best - unedited).sum() > 0


def test_search_of_a_packed_causal_model_agrees_with_its_strings(model, caplog):
    labels, table = LABELS ^ (np.arange(8) == 0), bsa.build_edit_table(model, TEXTS, EDITS, **SHAPE)
    result = bsa.run_edit_search(model, model.params, table, labels, 4, 3, steps=2, stop_margin=np.inf)
    texts = list(map(rebuild_text, TEXTS, result.edit_keys))
    logits = np.array(DifferentiableVictim(model).classify({"text": text} for text in texts))
    assert result.margin == pytest.approx(logits[range(8), 1 - labels] - logits[range(8), labels], abs=1e-3)
    assert (result.correct[0], result.success[0], texts[0]) == (False, False, TEXTS[0])  # It was already wrong.
    assert (result.edit_count.max(), result.success.sum() >= 4) == (3, True)
    expected = [text if success else None for text, success in zip(texts, result.success, strict=True)]
    assert bsa.verify_flips(model, model.params, TEXTS, labels, result, edits=EDITS) == expected
    # The verifier trusts neither the search's claims nor its constraints.
    claims = result._replace(success=np.ones(8, bool))
    assert bsa.verify_flips(model, model.params, TEXTS, labels, claims, edits=EDITS) == expected
    assert not any(bsa.verify_flips(model, model.params, TEXTS, labels, result, edits=EDITS, max_word_share=0))
    assert "too_many_words" in caplog.records[-1].getMessage()
    with pytest.raises(bsa.InputError, match="unknown edit"):
        bsa.verify_flips(model, model.params, TEXTS, labels, result, edits="style")


def test_token_substitutions_are_verified_under_the_papers_constraints(model, paper_options):
    texts = ["The film was good."] * 3
    ids = [model.tokenizer.encode(f"The film was {word}.").ids for word in ("bad", "great", "good")]
    ids[2][0] = 0  # the special token
    result = types.SimpleNamespace(ids=np.array(ids), mask=np.ones(np.shape(ids), bool), success=np.ones(3, bool))
    flips = bsa.verify_flips(model, model.params, texts, [1] * 3, result, encoder=paper_options["encoder"])
    assert flips == ["The film was bad.", None, None]


def test_scan_over_batches_and_vmap_over_caps_compile_once_and_transfer_nothing(additive, predictions):
    trace_counts, caps = [], jnp.arange(3)

    @jax.jit
    def sweep(params, tables, labels):
        trace_counts.append(1)

        def search_batch(_, batch):
            return None, jax.vmap(
                lambda cap: bsa.run_edit_search(additive, params, *batch, 4, cap, stop_margin=np.inf)
            )(caps)

        return jax.lax.scan(search_batch, None, (tables, labels))[1]

    table = bsa.build_edit_table(additive, TEXTS, "typo", **SHAPE)
    for scale, order in [(1, np.arange(8)), (2, np.arange(8)[::-1])]:
        halves = [
            bsa.build_edit_table(additive, [TEXTS[i] for i in part], "typo", **SHAPE) for part in np.split(order, 2)
        ]
        params = additive.params | {"table": scale * additive.params["table"]}
        inputs = jax.device_put(
            (params, jax.tree.map(lambda *parts: np.stack(parts), *halves), predictions[order].reshape(2, 4))
        )
        with jax.transfer_guard("disallow" if scale == 2 else "allow"):
            results = sweep(*inputs)
        for cap in range(3):
            expected = bsa.run_edit_search(additive, params, table, predictions, 4, cap, stop_margin=np.inf)
            assert np.array_equal(np.asarray(results.ids)[:, cap].reshape(8, -1), np.asarray(expected.ids)[order])
            assert expected.edit_count.max() == cap
    assert len(trace_counts) == 1


def test_four_devices_give_the_one_device_result():
    script = f"""
        import jax, numpy as np, runpy, bsa_jax as bsa

        example = runpy.run_path({str(ROOT / "examples/adversarial_training.py")!r})
        model, (texts, _) = example["classifier"], example["make_reviews"](8, 0)
        table = bsa.build_edit_table(model, texts, "typo", length=48, max_options=64)
        labels = np.asarray(model.params(model.params.embed(table.ids), table.mask).argmax(-1))
        search = jax.jit(lambda params, *batch: bsa.run_edit_search(model, params, *batch, 4, stop_margin=np.inf))
        expected = search(model.params, table, labels)
        assert expected.edit_count.min() > 1
        automatic_mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model"))
        for mesh in (jax.make_mesh((4,), ("data",)), automatic_mesh):
            result = search(model.params, *jax.device_put((table, labels), jax.NamedSharding(mesh, jax.P("data"))))
            assert np.array_equal(result.ids, expected.ids) and np.allclose(result.margin, expected.margin, atol=1e-5)
            assert len(result.ids.sharding.device_set) == 4
    """
    run_script(script, device_count=4)


def test_options_that_violate_a_rule_or_a_protected_word_are_left_out(additive):
    class Plural:
        name = "plural"

        def __init__(self):
            self.rules = [self]

        def candidates(self, text):
            return [
                bsa.Replacement(text.index(word), text.index(word) + 4, word + "s") for word in ("film", "plot", "good")
            ]

        def violation(self, original, edits):
            return "adjective" if any(edit.new == "goods" for edit in edits) else None

    table = bsa.build_edit_table(
        additive, ["a film and a plot so good", "good film plot"], [Plural()], protect_words="plot"
    )
    assert table.options.is_edit.sum(1).tolist() == [1, 1]
    assert table.options.starts[table.options.is_edit].tolist() == [2, 2]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"texts": "A film."}, "non-empty list"),
        ({"texts": [None]}, r"texts\[0\]"),
        ({"length": 4}, r"at least \d+, the token count of texts\[0\], for length, got 4"),
        ({"length": 513}, "1 to 512"),
        ({"edits": "style"}, "got 'style'"),
        ({"field": 1}, "for field, got 1"),
        ({"max_word": 1}, "the nearest is 'max_words'"),
    ],
)
def test_invalid_table_arguments_are_rejected(additive, arguments, expected_message):
    with pytest.raises(bsa.InputError, match=expected_message):
        bsa.build_edit_table(additive, **{"texts": TEXTS, "edits": "typo"} | arguments)


def test_the_adversarial_training_example_doubles_the_accuracy_under_attack(defaults):
    summaries = runpy.run_path(str(ROOT / "examples/adversarial_training.py"))["main"](encoder=defaults["encoder"])
    assert [summary["clean_accuracy"] for summary in summaries.values()] == [1, 1]
    assert summaries["adversarial"]["accuracy_under_attack"] >= max(
        0.7, 2 * summaries["plain"]["accuracy_under_attack"]
    )
