"""End-to-end attacks through the library: statuses, goals, heads and constraints."""

import logging
import re
import runpy
import shutil

import jax
import numpy as np
import optax
import pytest
import tiny
from helpers import LABELS, REVIEWS, ROOT, TEXTS, compute_adversarial_logits, get_successes

import bsa_jax as bsa
from bsa_jax.attacks.scheduler import run_tasks
from bsa_jax.attacks.verifier import Claim
from bsa_jax.victims.differentiable import DifferentiableVictim


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_pytorch_confirms_successes_on_every_architecture(checkpoint_factory, paper_options, kind):
    checkpoint = checkpoint_factory(kind, initializer_range=0.5)
    options = paper_options | {"alphas": [2, 0.1], "stage_steps": 60}  # Some architectures need many steps.
    options |= {"min_similarity": -1, "precision": "bfloat16"}
    successes = get_successes(bsa.attack(checkpoint, TEXTS, **options))
    predictions = compute_adversarial_logits(checkpoint, successes).argmax(-1).tolist()
    assert predictions == [result.adversarial_prediction for result in successes]
    assert all(result.adversarial_prediction != result.label for result in successes)


@pytest.fixture(scope="module")
def barely_trained(shallow_factory, tmp_path_factory):
    """The first epoch with 100% held-out accuracy. Later ones saturate the cross-entropy, whose gradient vanishes."""
    out, snapshot = tmp_path_factory.mktemp("training"), tmp_path_factory.mktemp("kept")

    order = np.random.default_rng(0).permutation(300)
    reviews = tiny.make_reviews(300)
    evaluation_rows, rows = ([reviews[index] for index in indexes] for indexes in (order[:15], order[15:]))

    def save_first_accurate_epoch(epoch):
        predictions = tiny.compute_torch_logits(out, [[row["text"]] for row in evaluation_rows]).argmax(-1)
        if predictions.tolist() == [row["label"] for row in evaluation_rows] and not any(snapshot.iterdir()):
            ignored = shutil.ignore_patterns("training.json", "checkpoints")
            shutil.copytree(out, snapshot, dirs_exist_ok=True, ignore=ignored)

    options = {
        "epochs": 6,
        "learning_rate": 3e-3,
        "precision": "float32",
        "holdout": 0,
        "on_epoch": save_first_accurate_epoch,
    }
    bsa.train(shallow_factory("gpt2", base=True, initializer_range=0.1), rows, out, **options)
    return snapshot


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_trained_model_is_flipped(barely_trained, paper_options, precision):
    results = bsa.attack(barely_trained, TEXTS, LABELS, **paper_options | {"stage_steps": 100}, precision=precision)
    assert [result.row for result in results] == list(range(12))
    assert results.summary["clean_accuracy"] == 1
    successes = get_successes(results, 8)
    logits = compute_adversarial_logits(barely_trained, successes)
    assert logits.argmax(-1).tolist() == [1 - result.label for result in successes]
    assert np.allclose(jax.nn.softmax(logits), [result.adversarial_probabilities for result in successes], atol=1e-4)


def test_step_count_ends_at_the_step_that_found_the_saved_text(model, paper_options):
    options = paper_options | {"precision": "float32", "learning_rates": [0.15], "alphas": [2]}
    slowest_success = max(
        get_successes(bsa.attack(model, TEXTS, **options)), key=lambda result: result.steps * (result.steps < 12)
    )
    assert slowest_success.steps > 1
    [at_limit] = bsa.attack(model, slowest_success.original["text"], **options, max_steps=slowest_success.steps)
    [below_limit] = bsa.attack(model, slowest_success.original["text"], **options, max_steps=slowest_success.steps - 1)
    assert (at_limit.adversarial, at_limit.steps) == (slowest_success.adversarial, slowest_success.steps)
    assert (below_limit.status, below_limit.steps, below_limit.adversarial) == (
        "failed",
        slowest_success.steps - 1,
        None,
    )


def test_low_similarity_is_no_success_and_the_whole_schedule_runs(model, paper_options):
    results = bsa.attack(model, TEXTS[:4], **paper_options, min_similarity=0.99999, learning_rates=[0.3], alphas=[5, 2])
    assert {(result.status, result.steps) for result in results} == {("failed", 50)}
    assert any(result.rejected.get("low_similarity", 0) > 1 for result in results)


@pytest.mark.parametrize(("kind", "padding"), [("gpt2", "<|endoftext|>"), ("bert", "[PAD]")])
def test_unusual_rows_get_a_status(shallow_factory, paper_options, kind, padding):
    unusual_texts = [
        "",
        "  ",
        None,
        ">>>>",
        "<br />",
        "a [SEP] film",
        "the <|endoftext|> plot",
        "Ça coûte très cher",
        "中文 🙂 GOOD Film",
    ]
    results = bsa.attack(
        shallow_factory(kind, pad_token_id=int(kind == "bert"), initializer_range=0.5),
        [*unusual_texts, "half \ud83d", ["a", "b", "c"], f"a {padding} b"],
        **paper_options | {"stage_steps": 100},
        min_similarity=-1,
        alphas=[2, 0.1],
    )
    assert [result.reason for result in results[:3]] == ["empty_text"] * 3
    assert [result.reason for result in results[-2:]] == ["not_text", "padding_token_in_text"]
    assert (results[9].status, results[9].reason) == ("invalid", "broken_unicode")
    for result in get_successes(results):
        assert not re.search(
            r"\ufffd|\[(SEP|CLS|PAD|UNK|MASK)\]|<\|endoftext\|>", "".join(edit.new for edit in result.edits)
        )


def test_long_rows_log_one_warning_and_keep_their_truncated_text(trained, model, paper_options, caplog):
    texts = [f"{text} {' '.join(['and the plot'] * 700)} THE  END" for text in TEXTS[:6]]
    with caplog.at_level(logging.WARNING, "bsa_jax"):
        results = bsa.attack(model, texts, **paper_options, max_length=14)
    assert len([record for record in caplog.records if record.name == "bsa_jax"]) == 1
    successes = get_successes(results, 1)
    for result in successes:
        assert result.truncated
        assert result.adversarial["text"].endswith(result.original["text"][100:])
        assert result.words_changed <= 14
    predictions = compute_adversarial_logits(trained, successes, truncation=True, max_length=14).argmax(-1)
    assert predictions.tolist() == [result.adversarial_prediction for result in successes]


def test_only_the_target_is_a_success(shallow_factory, paper_options):
    checkpoint = shallow_factory("gpt2", initializer_range=0.5)
    clean_predictions = tiny.compute_torch_logits(checkpoint, [[text] for text in TEXTS]).argmax(-1)
    target = int(min(clean_predictions, key=clean_predictions.tolist().count))
    results = bsa.attack(
        checkpoint,
        TEXTS,
        clean_predictions,
        **paper_options | {"stage_steps": 60, "alphas": [2, 0.1]},
        target=f"label_{target}",
        min_similarity=-1,
    )
    assert set(compute_adversarial_logits(checkpoint, get_successes(results)).argmax(-1)) == {target}
    already_target_count = int((clean_predictions == target).sum())
    assert results.summary["reasons"]["skipped"] == {"already_target": already_target_count}
    assert results.summary["clean_accuracy"] == 1
    assert results.summary["success_rate"] == results.summary["success"] / (12 - already_target_count)


@pytest.mark.parametrize(
    ("overrides", "options", "output"),
    [({"num_labels": 1}, {}, 0), ({"problem_type": "multi_label_classification"}, {"flip_label": "LABEL_2"}, 2)],
)
def test_sigmoid_heads_flip_at_zero(shallow_factory, paper_options, overrides, options, output):
    checkpoint = shallow_factory("gpt2", **overrides)
    successes = get_successes(bsa.attack(checkpoint, TEXTS, **paper_options, **options, min_similarity=-1))
    clean_predictions = (
        tiny.compute_torch_logits(checkpoint, [[result.original["text"]] for result in successes])[:, output] > 0
    )
    assert clean_predictions.tolist() == [result.label for result in successes]
    assert (compute_adversarial_logits(checkpoint, successes)[:, output] > 0).tolist() == (~clean_predictions).tolist()


def test_multi_label_head_needs_a_label_to_flip(shallow_factory, paper_options):
    with pytest.raises(bsa.InputError, match=r"LABEL_0, LABEL_1.*flip_label"):
        bsa.attack(shallow_factory("gpt2", problem_type="multi_label_classification"), TEXTS, **paper_options)


def test_toxic_bert_on_its_own_data(shared, downloads):
    data = bsa.Data(shared / "data/jigsaw_toxic/test.jsonl", limit=4)
    results = bsa.attack(
        "unitary/toxic-bert", data, flip_label="toxic", method="paper", constraints="paper", max_steps=12, max_length=32
    )
    assert results.summary["clean_accuracy"] >= 0.75
    successes = get_successes(results, 1)
    toxic = compute_adversarial_logits("unitary/toxic-bert", successes, truncation=True, max_length=32)[:, 0] > 0
    assert toxic.tolist() == [not result.label for result in successes]


@pytest.mark.parametrize(
    ("options", "edited_field"),
    [({}, "hypothesis"), ({"field": "Premise"}, "premise"), ({"protect_columns": "hypothesis"}, "premise")],
)
@pytest.mark.parametrize("kind", ["gpt2", "bert"])
def test_one_field_of_a_pair_changes(shallow_factory, paper_options, kind, options, edited_field):
    checkpoint = shallow_factory(kind, initializer_range=0.5)
    pairs = [{"premise": text, "hypothesis": text} for text in TEXTS]
    successes = get_successes(bsa.attack(checkpoint, pairs, **paper_options, **options, min_similarity=-1))
    assert {edit.field for result in successes for edit in result.edits} == {edited_field}
    assert compute_adversarial_logits(checkpoint, successes).argmax(-1).tolist() == [
        result.adversarial_prediction for result in successes
    ]


def test_saved_text_respects_max_word_share(model, paper_options):
    texts = [
        f"I saw it in Paris and the {noun} of the film is {word} today."
        for noun in tiny.NOUNS
        for word in ("good", "bad")
    ]
    for result in get_successes(bsa.attack(model, texts, **paper_options | {"stage_steps": 60}, max_word_share=0.2), 1):
        old, new = result.original["text"].split(), result.adversarial["text"].split()
        assert len(old) == 14
        assert result.words_changed <= 2
        assert len([word for word in new if word not in old]) <= 2


def test_protected_text_is_unchanged(model, paper_options):
    texts = [f"I saw it in New York and the {noun} is good today." for noun in tiny.NOUNS]
    options = {
        "protect_words": ["new york"],
        "protect_ranges": ["0:5"],
        "protect_patterns": [r"to\w+"],
        "ban_words": ["BAD"],
    }
    for result in get_successes(bsa.attack(model, texts, **paper_options, **options)):
        text = result.adversarial["text"]
        assert re.match(r"I saw.*\bNew York\b.*today", text, re.DOTALL)
        assert not re.search(r"\bbad\b", text)
    [result] = bsa.attack(model, texts[0], **paper_options, protect_patterns=".+")
    assert (result.status, result.reason, result.steps) == ("failed", "nothing_editable", 0)


def verify_edits(model, paper_options, text, edits, **options):
    """Verify the (old, new) substitutions `edits` in `text`. Return the success, if any, and the rejection reasons."""
    engine = bsa.iter_attack(model, [text], **paper_options | options)._engine
    [tokens] = engine.victim.encode([[text]])
    state = engine._make_state(next(iter(engine.examples)), tokens, 1, None, None)
    edits = [bsa.Edit("text", text.index(old), text.index(old) + len(old), old, new) for old, new in edits]
    [verification] = run_tasks(
        [engine.verifier.verify(Claim(state, [edit.replacement for edit in edits]))], engine.victim.policy
    )
    return verification.success, set(state.rejected)


@pytest.mark.parametrize(
    ("edits", "options", "reason"),
    [
        ([("good", "bad<|endoftext|>")], {}, "special_token"),
        ([("good.", "bad.<|endoftext|>")], {}, "special_token"),
        ([("good", "bad \ufffd")], {}, "broken_text"),
        ([("good", "bad \x1b")], {}, "broken_text"),
        ([("good", "Bad")], {"ban_words": ["bad"]}, "banned_word"),
        ([(" was", "s"), ("good", "bad")], {"protect_words": ["film"]}, "protected"),
        ([("good", "bad")], {"protect_ranges": ["15:16"]}, "protected"),
        ([("film", "plot"), ("good", "bad")], {"max_words": 1}, "too_many_words"),
    ],
)
def test_verifier_names_the_violated_constraint(model, paper_options, edits, options, reason, monkeypatch):
    monkeypatch.setattr(
        DifferentiableVictim, "compute_logits", lambda self, sentences: [np.array([1.0, 0.0])] * len(sentences)
    )  # Every text flips.
    assert verify_edits(model, paper_options, "The film was good.", edits, **options) == (None, {reason})


def test_verifier_retokenizes_the_saved_string(model, paper_options):
    # " b" + "ad" are two tokens in the search, but the saved string is tokenized as the one token " bad".
    success, _ = verify_edits(model, paper_options, "The film was good.", [("go", "b"), ("od", "ad")])
    assert success.tokens.ids.tolist() == model.tokenizer.encode("The film was bad.").ids


def test_a_text_that_does_not_flip_is_not_counted_as_rejected(model, paper_options):
    assert verify_edits(model, paper_options, "The film was good.", [("good", "great")], ban_words="great") == (
        None,
        set(),
    )


def test_swapped_numeric_labels_stop_the_run(model, paper_options):
    swapped = [1 - label for label in LABELS]
    with pytest.raises(bsa.InputError, match=r"label_map=\['0=positive', '1=negative'\]"):
        bsa.attack(model, TEXTS, swapped, **paper_options)
    names = [["NEGATIVE", "Positive"][label] for label in LABELS]
    assert [result.label for result in bsa.attack(model, TEXTS, names, **paper_options, max_steps=1)] == LABELS


def test_misclassified_rows_are_skipped(model, paper_options):
    results = bsa.attack(model, TEXTS, [1 - LABELS[0], *LABELS[1:]], **paper_options, max_steps=1)
    assert (results[0].status, results[0].reason, results[0].steps) == ("skipped", "misclassified", 0)


def test_loss_and_optimizer_can_be_replaced(model, paper_options):
    def compute_margin_loss(logits, label, target):
        return logits[label] - logits[1 - label]

    get_successes(bsa.attack(model, TEXTS, **paper_options, loss=compute_margin_loss, optimizer=optax.lion))
    assert bsa.attack(model, TEXTS, **paper_options, optimizer=lambda rate: optax.sgd(0.0)).summary["success"] == 0
    zero_gradient_summary = bsa.attack(model, TEXTS, **paper_options, loss=lambda logits, *_: 0 * logits[0]).summary
    assert (zero_gradient_summary["success"], zero_gradient_summary["undecided"]) == (0, {"no_gradient": len(TEXTS)})


def test_function_classifier_matches_the_built_in_model(barely_trained, paper_options):
    model = bsa.load_classifier(barely_trained)
    wrapped = bsa.FunctionClassifier(
        model.tokenizer, model.class_names, model.params, model.embedding_table, model.logits
    )
    expected, actual = (
        bsa.attack(classifier, TEXTS, **paper_options, max_steps=5, precision="float32")
        for classifier in (model, wrapped)
    )
    assert [result.adversarial for result in expected] == [result.adversarial for result in actual]
    get_successes(actual, 1)
    mismatched = bsa.FunctionClassifier(
        model.tokenizer, ["a", "b", "c"], model.params, model.embedding_table, model.logits
    )
    with pytest.raises(bsa.InputError, match="3 class names"):
        bsa.attack(mismatched, TEXTS, **paper_options)


def test_inputs_never_exceed_the_models_max_length(model, paper_options):
    def compute_logits(params, embeddings, mask, token_types):
        return model.logits(params, embeddings + np.zeros((1, 10, 1))[:, : embeddings.shape[1]], mask, token_types)

    parts = model.tokenizer, model.class_names, model.params, model.embedding_table, compute_logits
    get_successes(bsa.attack(bsa.FunctionClassifier(*parts, max_length=10), TEXTS, **paper_options), 1)


def test_examples_run(paper_options):
    examples = ROOT / "examples"
    for summary in runpy.run_path(examples / "custom_model.py")["main"](**paper_options).values():
        assert summary["success"] > 0


def test_results_convert_to_a_data_frame_and_a_dataset(model, paper_options):
    records = [row | {"id": index if index else "first"} for index, row in enumerate(REVIEWS)] + [
        {"text": "", "label": 0}
    ]
    results = bsa.attack(model, records, **paper_options)
    frame, dataset = results.to_pandas(), results.to_dataset()
    assert frame["original.text"].tolist() == list(dataset["original.text"]) == [*TEXTS, ""]
    assert frame["extra.id"].tolist()[:3] == ["first", 1, 2]
    assert list(dataset["adversarial.text"]) == [
        result.adversarial and result.adversarial["text"] for result in results
    ]
    second_results = bsa.attack(
        model, frame[["original.text", "label"]].rename(columns={"original.text": "Text"}), **paper_options
    )
    assert [result.status for result in second_results] == [result.status for result in results]
