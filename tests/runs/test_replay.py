"""Replay and the release gate."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
from helpers import write_rows

import bsa_jax as bsa

ROWS = [*tiny.make_reviews(20), {"text": "", "label": 0}]


@pytest.fixture(scope="module")
def run(model, defaults, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    bsa.attack(model, ROWS, out=out, **defaults)
    return out


def test_replay_in_new_process_reproduces_summary(process, run, trained, tmp_path):
    child = process("replay", run, "--model", trained, "--json", tmp_path / "again.json")
    assert "is the same as" in child.communicate()[0]
    replayed, saved = (json.loads(path.read_text()) for path in (tmp_path / "again.json", run / "summary.json"))
    assert (child.returncode, replayed["same_weights"], replayed["still_flipping"]) == (0, True, saved["success"])
    assert saved["success"] > 15
    assert {name: replayed[name] for name in saved} == saved


def test_replay_uses_other_models_tokenizer_and_class_order(run, shallow_factory):
    other = shallow_factory("bert", num_labels=2, id2label={0: "POSITIVE", 1: "NEGATIVE"}, initializer_range=1.0)
    results, summary = (
        [result for result in bsa.load_run(run) if result.label_name and result.steps],
        bsa.replay(run, other),
    )

    def compute_correct_mask(side):
        logits = tiny.compute_torch_logits(
            other, [[(getattr(result, side) or result.original)["text"]] for result in results]
        )
        return 1 - logits.argmax(-1) == [result.label for result in results]

    assert not summary["same_weights"]
    assert summary["clean_accuracy"] == compute_correct_mask("original").mean()
    flips = [
        any(
            1 - tiny.compute_torch_logits(other, [[bsa.apply_edits(result.original, attempt.edits)["text"]]]).argmax()
            != result.label
            for attempt in result.successes.values()
        )
        for result in results
    ]
    assert summary["accuracy_under_attack"] == (compute_correct_mask("original") & ~np.array(flips)).mean()
    with pytest.raises(bsa.InputError, match="its classes are"):
        bsa.replay(run, shallow_factory("bert"))


def test_replay_reports_saved_success_that_does_not_flip(command, run, trained, tmp_path):
    lines = [json.loads(line) for line in (run / "results.jsonl").read_text().splitlines()]
    modified_line = next(line for line in lines if line["adversarial"])
    modified_line["adversarial"] = modified_line["original"]
    (tmp_path / "results.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (tmp_path / "run.json").write_bytes((run / "run.json").read_bytes())
    assert command("replay", tmp_path, "--model", trained).returncode == 3
    assert bsa.replay(tmp_path, trained)["no_longer_flipping"] == [modified_line["row"]]


def test_misclassified_original_does_not_count_as_transfer(command, run):
    completed = command("replay", run, "--model", "python:fakes:CONSTANT")
    saved = [result.label for result in bsa.load_run(run) if result.adversarial]
    assert (
        f"0 of {len(saved)} adversarial examples flip this model; it already misclassifies {saved.count(0)}"
        in completed.stdout
    )


@pytest.mark.parametrize(
    ("extra_arguments", "min_accuracy", "exit_code", "message"),
    [
        (["--edits", "style", "--max-words", 1], 0, 0, "PASS: accuracy under style edits, one at a time,"),
        ([], 0.7, 3, "FAIL: accuracy under style, filler"),
        (["--max-steps", 5], 0.99, 3, "below the required 99.0%"),
        (["--min-similarity", 0.999999, "--edits", "typo"], 0.3, 4, "below the minimum similarity"),
        (["--method", "paper", "--stage-steps", 1, "--learning-rates", 0.001], 0.3, 4, "ran out of steps"),
        (["--edits", "typo", "--protect-patterns", ".+"], 0.3, 4, "nothing in the text could be edited"),
        (["--label-column", "none"], 0, 4, "have no label"),
        (["--shard", "0/3"], 0, 4, "only 3 of 8 rows"),
    ],
)
def test_gate_exit_code_matches_attack_strength(
    command, attack_arguments, tmp_path, extra_arguments, min_accuracy, exit_code, message
):
    files = ["--data", write_rows(tmp_path / "rows.jsonl", 8), "--out", tmp_path / "run", "--json", tmp_path / "g.json"]
    completed = command(*attack_arguments, *files, *extra_arguments, "--min-accuracy", min_accuracy)
    assert (completed.returncode, message in completed.stdout) == (exit_code, True), completed.stdout
    verdict = json.loads((tmp_path / "g.json").read_text())["gate"]["verdict"]
    assert verdict == {0: "pass", 3: "fail", 4: "inconclusive"}[exit_code]
    assert (
        command("replay", tmp_path / "run", *attack_arguments[1:3], "--min-accuracy", min_accuracy).returncode
        == exit_code
    )


@pytest.mark.parametrize("change", [{"activation_function": "relu"}, {"n_head": 2}])
def test_changed_config_is_detected_as_different_model(run, trained, defaults, tmp_path, change):
    edited = Path(shutil.copytree(trained, tmp_path / "edited"))
    (edited / "config.json").write_text(json.dumps(json.loads((edited / "config.json").read_text()) | change))
    with pytest.raises(bsa.InputError, match="the config differs"):
        bsa.attack(edited, ROWS, out=run, **defaults)
    assert not bsa.replay(run, edited)["same_weights"]


def test_changed_code_is_detected_as_different_model(model, defaults, tmp_path):
    def with_logits(logits):
        return bsa.FunctionClassifier(model.tokenizer, model.class_names, model.params, model.embedding_table, logits)

    options = defaults | {"out": tmp_path, "edits": "typo"}
    first = bsa.attack(with_logits(model.logits), ROWS[:4], **options)
    assert bsa.attack(with_logits(model.logits), ROWS[:4], **options) == first
    changed = with_logits(lambda *inputs: 0.5 * model.logits(*inputs))
    with pytest.raises(bsa.InputError, match="a run of another model"):
        bsa.attack(changed, ROWS[:4], **options)
    assert not bsa.replay(tmp_path, changed)["same_weights"]
