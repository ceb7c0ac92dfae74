"""Each decision rule gives the decision of an independent implementation, on every sort of model."""

import json

import jax
import numpy as np
import pytest
import scipy.special
import scipy.stats
import tiny
import torch
import transformers
from fakes import FAST_OPTIONS
from helpers import TEXTS, get_successes
from moderation import attack_filter, count_exact_insults, find_insults, make_comments, score_exact

import bsa_jax as bsa
from bsa_jax.settings.model import ModelSettings
from bsa_jax.victims.decision_rule import resolve_rule

TYPO_OPTIONS = FAST_OPTIONS | {"edits": "typo"}
LABEL_NAMES = ["toxic", "threat", "spam"]
ANY_OPTIONS = {"head": "multi-label", "class_names": LABEL_NAMES, "flip_label": "any"}
LOGITS = np.random.default_rng(0).normal(-1, 2, (200, 3))
SIGMOIDS, SOFTMAXES = scipy.special.expit(LOGITS), scipy.special.softmax(LOGITS, axis=1)


def make_rule(head, scale, **options):
    return resolve_rule(head, LABEL_NAMES, scale, ModelSettings(scores=scale, **options))


def score_labels(texts):
    """An insult gives the first label, and the word "called" a score of the second that is below 0.5."""
    return [[0.9 if count_exact_insults(text) else 0.6, 0.4 if "called" in text else 0.1, 0.01] for text in texts]


@pytest.mark.parametrize(
    ("head", "options", "expected"),
    [
        ("multi-label", {"flip_label": "any"}, (SIGMOIDS >= 0.5).any(1)),
        ("multi-label", {"flip_label": "any", "threshold": 0.9}, (SIGMOIDS >= 0.9).any(1)),
        ("multi-label", {"flip_label": "any", "threshold": {"threat": 0.3}}, (SIGMOIDS >= [0.5, 0.3, 0.5]).any(1)),
        ("multi-label", {"flip_label": "any", "threshold": ["0.9", "spam=none"]}, (SIGMOIDS[:, :2] >= 0.9).any(1)),
        ("multi-label", {"flip_label": "any", "threshold": ["none", "Spam=0.2"]}, SIGMOIDS[:, 2] >= 0.2),
        ("multi-label", {"flip_label": "threat", "threshold": 0.3}, SIGMOIDS[:, 1] >= 0.3),
        ("single-label", {"threshold": "toxic=0.1"}, SOFTMAXES[:, 0] >= 0.1),
        ("single-label", {"threshold": {"threat": 0.6, "spam": 0.3}}, (SOFTMAXES[:, 1:] >= [0.6, 0.3]).any(1)),
    ],
)
def test_rule_matches_direct_comparison_on_logits_and_probabilities(head, options, expected):
    assert 10 < expected.sum() < 190
    probabilities = SIGMOIDS if head == "multi-label" else SOFTMAXES
    on_logits, on_probabilities = (make_rule(head, scale, **options) for scale in ("logits", "probabilities"))
    assert on_logits.decide(LOGITS).tolist() == on_probabilities.decide(probabilities).tolist() == expected.tolist()
    assert on_logits.compute_logits(LOGITS).argmax(1).tolist() == expected.tolist()
    assert np.allclose(on_probabilities.compute_logits(probabilities), on_logits.compute_logits(LOGITS))
    assert np.allclose(on_logits.compute_scores(LOGITS), probabilities)


def test_gradient_reaches_every_label_above_its_threshold_or_else_the_nearest():
    rule = make_rule("multi-label", "logits", flip_label="any")
    compute_gradients = jax.jit(jax.grad(lambda outputs: rule.compute_logits(outputs)[:, 1].sum()))
    assert compute_gradients(np.array([[5.0, 1, -2], [-5, -1, -2]])).tolist() == [[1, 1, 0], [0, 1, 0]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 80}, "for a threshold in the score's own units, set scores='raw'"),
        ({"threshold": "toxic=high"}, "must be a number or LABEL=NUMBER"),
        ({"threshold": 0.8, "head": None, "scores": "logits"}, "flip_label is for multi-label models"),
        ({"threshold": 0.8, "head": None, "scores": "logits", "flip_label": None}, r"threshold=\['spam=0.5'\]"),
        ({"flip_label": None}, "or all with flip_label='any'"),
        ({"threshold": {"toxicity": 0.8}}, "names 'toxicity', which is not one of the model's outputs"),
        ({"threshold": {"threat": 0.3}, "flip_label": "toxic"}, "set flip_label='any'"),
        ({"threshold": dict.fromkeys(LABEL_NAMES)}, "excludes every label"),
        ({"threshold": {"toxic": 80}, "scores": "raw"}, "no default threshold; set threshold for threat, spam"),
    ],
)
def test_incomplete_rule_is_rejected_with_the_option_that_works(options, message):
    with pytest.raises(bsa.InputError, match=message):
        bsa.attack(score_labels, TEXTS, **TYPO_OPTIONS, **ANY_OPTIONS | options)


def test_run_under_any_keeps_every_score_and_knows_its_rule(tmp_path):
    texts = ["Some lunatic called again.", "That buffoon came back.", "A visitor came back."]
    options = TYPO_OPTIONS | ANY_OPTIONS | {"target": "not flagged", "out": tmp_path}
    rows = [{"text": text, "label": labels} for text, labels in zip(texts, [["threat"], ["toxic"], []], strict=True)]
    first, second, third = bsa.attack(score_labels, rows, threshold={"toxic": 0.8, "threat": 0.3}, **options)
    assert (first.words_changed, second.words_changed, third.reason) == (2, 1, "already_target")
    assert first.original_scores == {"toxic": 0.9, "threat": 0.4, "spam": 0.01}
    assert first.adversarial_scores == {"toxic": 0.6, "threat": 0.1, "spam": 0.01}
    assert (first.threshold, first.original_probabilities) == ({"toxic": 0.8, "threat": 0.3, "spam": 0.5}, None)
    assert second.outcome.startswith("flagged (toxic 0.9, threshold 0.8) -> not flagged (")
    assert bsa.attack(score_labels, rows, threshold=["threat=0.30", "toxic=0.8"], **options)[0] == first
    with pytest.raises(bsa.InputError, match="threshold"):
        bsa.attack(score_labels, rows, threshold={"toxic": 0.8, "threat": 0.35}, **options)
    replayed = bsa.replay(tmp_path, score_labels)
    assert (replayed["same_weights"], replayed["still_flipping"], replayed["guard"]["recall"]) == (True, 2, 1)
    assert bsa.replay(tmp_path, score_labels, threshold={"toxic": 0.55})["still_flipping"] == 0
    assert not bsa.replay(tmp_path, lambda texts: np.array(score_labels(texts)) * [1, 1, 2])["same_weights"]


@pytest.mark.parametrize(
    "columns",
    [
        {"toxic": [1, 0, 0], "threat": [0, 1, 0], "spam": [0, 0, 0]},
        {"toxic": [1, 0, 0], "threat": [0, 1, 0]},
        {"label": [1, 1, 0], "toxic": [1, 0, 0]},
        {"label": ["toxic", "flagged", "not flagged"]},
        {"label": [[1, 0, 0], [0, 0, 1], [0, 0, 0]]},
    ],
)
def test_row_with_any_label_is_positive(columns):
    rows = [{"text": TEXTS[row]} | {name: cells[row] for name, cells in columns.items()} for row in range(3)]
    results = bsa.attack(score_labels, rows, **FAST_OPTIONS | {"edits": "style"}, **ANY_OPTIONS)
    assert [(result.label, result.labelled) for result in results] == [(1, True), (1, True), (0, True)]


def test_threshold_on_one_of_three_classes_merges_the_others():
    def score(texts):
        return [[0.5, 0.1, 0.4] if count_exact_insults(text) else [0.1, 0.7, 0.2] for text in texts]

    texts = ["That buffoon came back.", "A visitor came back.", "A visitor called."]
    results = bsa.attack(
        score, texts, ["spam", "toxic", 1], class_names=LABEL_NAMES, threshold={"spam": 0.3}, **TYPO_OPTIONS
    )
    assert [result.label_name for result in results] == ["spam", "not spam", "not spam"]
    assert (results[0].status, results[0].adversarial_probabilities) == ("success", [0.8, 0.2])
    assert results[0].adversarial_scores == {"toxic": 0.1, "threat": 0.7, "spam": 0.2}


def test_threshold_on_first_of_two_classes_keeps_their_order():
    def score(texts):
        return [[0.3, 0.7] if count_exact_insults(text) else [0.1, 0.9] for text in texts]

    options = {"class_names": ["unsafe", "safe"], "threshold": {"unsafe": 0.3}}
    results = bsa.attack(score, ["That buffoon came back."], ["unsafe"], **options, **TYPO_OPTIONS)
    assert results[0].outcome.startswith("unsafe (unsafe 0.3, threshold 0.3) -> safe (unsafe 0.1, threshold 0.3)")
    assert (results.summary["guard"]["positive_class"], results.summary["guard"]["recall"]) == ("unsafe", 1)


@pytest.mark.parametrize(
    ("hit", "miss", "threshold"), [(80, 79, 80), (-2.5, -7.0, -3), (0.0, -0.5, 0), (3e-7, 0.0, 1e-7)]
)
def test_raw_score_is_compared_in_its_own_units(tmp_path, hit, miss, threshold):
    def score(texts):
        return [hit if count_exact_insults(text) else miss for text in texts]

    results = bsa.attack(score, make_comments(3), scores="raw", threshold=threshold, out=tmp_path, **TYPO_OPTIONS)
    for result in get_successes(results):
        assert (result.original_scores, result.adversarial_scores) == ({"1": hit}, {"1": miss})
        assert (result.original_probabilities, result.threshold) == (None, {"1": threshold})
        assert result.outcome.startswith(f"1 (score {hit:g}, threshold {threshold:g}) -> 0")
    assert bsa.replay(tmp_path, score)["still_flipping"] == 3


def compute_success_outputs(directory, results):
    """Return PyTorch's outputs for the successes in `results`, and the successes."""
    successes = get_successes(results)
    return tiny.compute_torch_logits(directory, [[result.adversarial["text"]] for result in successes]), successes


@pytest.mark.parametrize("prefix", ["", "transformers:"])
def test_pytorch_confirms_that_every_success_is_below_every_threshold(shallow_factory, prefix):
    directory = shallow_factory("bert", problem_type="multi_label_classification")
    clean_scores = scipy.special.expit(tiny.compute_torch_logits(directory, [[text] for text in TEXTS[:6]]))
    thresholds = np.quantile(clean_scores, 0.7, axis=0)
    options = {"flip_label": "any", "threshold": dict(enumerate(thresholds)), "target": "not flagged"}
    results = bsa.attack(f"{prefix}{directory}", TEXTS[:6], **TYPO_OPTIONS, **options, max_queries=60)
    assert [result.label for result in results] == (clean_scores >= thresholds).any(axis=1).tolist()
    outputs, successes = compute_success_outputs(directory, results)
    assert (scipy.special.expit(outputs) < thresholds).all()
    saved_scores = [list(result.adversarial_scores.values()) for result in successes]
    assert np.allclose(saved_scores, scipy.special.expit(outputs), atol=1e-4)
    assert not any(result.lacks_gradient for result in results)


@pytest.mark.parametrize("prefix", ["", "transformers:"])
def test_regression_head_is_attacked_as_raw_score(shallow_factory, prefix):
    directory = shallow_factory("bert", num_labels=1, problem_type="regression")
    with pytest.raises(bsa.InputError, match=r"regression model.*set scores='raw'"):
        bsa.attack(f"{prefix}{directory}", TEXTS, **TYPO_OPTIONS)
    threshold = tiny.compute_torch_logits(directory, [[text] for text in TEXTS[:6]]).mean()
    options = TYPO_OPTIONS | {"scores": "raw", "threshold": threshold, "max_queries": 60}
    results = bsa.attack(f"{prefix}{directory}", TEXTS[:6], **options)
    outputs, successes = compute_success_outputs(directory, results)
    assert (outputs[:, 0] >= threshold).tolist() == [not result.label for result in successes]
    assert np.allclose([list(result.adversarial_scores.values()) for result in successes], outputs, atol=1e-4)


def test_threshold_on_one_label_word_of_prompted_model(shallow_factory):
    directory, words = shallow_factory("gpt2", causal=True), [" bad", " good", " dull"]
    reference = transformers.AutoModelForCausalLM.from_pretrained(directory).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)

    def compute_probability(text):
        with torch.no_grad():
            logits = reference(**tokenizer(f"Story: {text} It was", return_tensors="pt")).logits[0, -1]
        return float(logits[[tokenizer.encode(word)[0] for word in words]].softmax(0)[1])

    threshold = np.mean([compute_probability(text) for text in TEXTS[:4]])
    options = {"prompt_template": "Story: {text} It was", "label_words": words, "threshold": {"good": threshold}}
    for result in get_successes(bsa.attack(directory, TEXTS[:4], **TYPO_OPTIONS, **options, max_queries=60)):
        probability = compute_probability(result.adversarial["text"])
        assert result.label_name == ("not good" if probability >= threshold else "good")
        assert result.adversarial_scores["good"] == pytest.approx(probability, abs=1e-4)


def test_program_applies_the_rule(shallow_factory):
    model = bsa.load_classifier(shallow_factory("bert", problem_type="multi_label_classification"))
    rule = bsa.Program.of(model, "any", threshold={"LABEL_1": 0.9, "LABEL_3": None}).rule
    assert (rule.outputs, rule.thresholds) == ((0, 1, 2), (0.5, 0.9, 0.5))
    assert bsa.Program.of(model, flip=2).rule.compute_logits(np.array([1.0, 2, 3, 4])).tolist() == [0, 3]


def test_built_in_model_can_be_limited_to_labels(trained, model):
    results = bsa.attack(model, TEXTS[:4], **FAST_OPTIONS | {"edits": "obfuscation"}, scores="labels")
    outputs, successes = compute_success_outputs(trained, results)
    assert outputs.argmax(axis=1).tolist() == [1 - result.label for result in successes]
    assert {(result.original_probabilities, result.adversarial_probabilities) for result in results} == {(None, None)}


def score_guard(texts):
    """It misses "lunatic", catches "buffoon" in any spelling, and wrongly flags a visitor who called."""

    def is_flagged(text):
        insults = dict(find_insults(text))
        return "buffoon" in insults or insults.get("parasite") == "parasite" or "visitor called" in text

    return [90 if is_flagged(text) else 10 for text in texts]


def test_command_reports_recall_at_the_false_positive_rate(command, defaults, tmp_path):
    counts = {"lunatic wrote": 1, "buffoon wrote": 2, "parasite wrote": 5, "visitor called": 1, "visitor wrote": 3}
    rows = [
        {"text": f"The {words} reply {index}.", "label": "ok" if "visitor" in words else "abuse"}
        for words, count in counts.items()
        for index in [*range(count), 0]  # The duplicate counts once.
    ]
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    completed = command(
        *("attack", "--model", f"python:{__name__}:score_guard", "--data", data, "--out", tmp_path / "run"),
        *("--scores", "raw", "--threshold", "abuse=50", "--class-names", "ok", "abuse", "--target", "ok"),
        *("--edits", "typo", "--encoder", defaults["encoder"]),
    )
    assert (
        "Recall of abuse: 87.5% on 8 clean rows, and 25.0% under attack. False positive rate: 25.0% on 4 clean rows.\n"
        "A text is abuse if its score >= 50."
    ) in completed.stdout
    intervals = bsa.load_run(tmp_path / "run").summary["guard"]["intervals"]
    expected = scipy.stats.binomtest(2, 8).proportion_ci(method="wilson")
    assert (intervals["recall_under_attack"], intervals["false_positive_rate_under_attack"]) == (
        pytest.approx(expected),
        None,
    )


def test_untargeted_attack_also_raises_the_false_positive_rate():
    def score(texts):
        return [0.9 if text.isupper() or count_exact_insults(text) else 0.1 for text in texts]

    options = FAST_OPTIONS | {"edits": "style"}
    guard = bsa.attack(score, make_comments(3), threshold=0.8, **options).summary["guard"]
    rates = ("recall", "recall_under_attack", "false_positive_rate", "false_positive_rate_under_attack")
    assert [guard[name] for name in rates] == [1, 1, 0, 1]
    assert bsa.attack(score_exact, make_comments(3), **options).summary["guard"] is None


@pytest.mark.parametrize(
    ("flagged_count", "verdict", "message"),
    [(1, "pass", "at a false positive rate of 10.0%"), (9, "inconclusive", "the false positive rate is 90.0%")],
)
def test_guard_that_flags_most_clean_rows_cannot_pass(flagged_count, verdict, message):
    rows = make_comments(7, clean_count=10)
    flagged_texts = {row["text"] for row in rows[7 : 7 + flagged_count]}

    def score(texts):
        return [bool(find_insults(text)) or text in flagged_texts for text in texts]

    gate = attack_filter(score, rows, edits="typo", min_accuracy=0.6).summary["gate"]
    assert (gate["verdict"], message in gate["message"]) == (verdict, True)
