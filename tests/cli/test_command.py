"""The `bsa` command and the run directory that it writes."""

import ast
import json
import re
import subprocess
import sys

import pytest
import scipy.stats
import tiny
from helpers import ROOT, read_results

import bsa_jax as bsa
from bsa_jax.cli.options import parse
from bsa_jax.intervals import compute_wilson_interval
from bsa_jax.runs.summary import MetricsAccumulator

ROWS = tiny.make_reviews(10, seed=2)


@pytest.fixture
def data_path(tmp_path):
    lines = [f"r{index},{row['text']},{row['label']}" for index, row in enumerate(ROWS)]
    (tmp_path / "rows.csv").write_text("\n".join(["id,text,label", *lines]))
    return tmp_path / "rows.csv"


def test_run_directory_contains_each_row_once(command, attack_arguments, data_path, tmp_path, paper_options):
    completed = command(*attack_arguments, "--data", data_path, "--out", tmp_path / "run")
    assert completed.returncode == 0
    lines, summary = read_results(tmp_path / "run"), json.loads((tmp_path / "run/summary.json").read_text())
    assert [(line["row"], line["extra"]) for line in lines] == [(index, {"id": f"r{index}"}) for index in range(10)]
    assert all(
        (line["reason"] is None) == (line["adversarial"] is not None) == (line["status"] == "success") for line in lines
    )
    assert summary["success"] == sum(line["status"] == "success" for line in lines) > 0
    assert (
        summary["encoder"]
        == json.loads((tmp_path / "run/run.json").read_text())["identity"]["encoder"]
        == paper_options["encoder"]
    )
    assert [result.to_dict() for result in bsa.load_run(tmp_path / "run")] == lines
    assert f"Attack success rate {summary['success_rate']:.1%}" in completed.stdout
    assert re.search(rf"^clean accuracy +{summary['clean_accuracy']:.1%}", completed.stdout, re.MULTILINE)
    queries = [line["passes"] for line in lines if line["status"] in ("success", "failed")]
    assert re.search(rf"^worst case .*\) +[\d.]+ +{sum(queries) / len(queries):,.0f} ", completed.stdout, re.MULTILINE)
    assert "{+" in completed.stdout
    for kind, metrics in summary["kinds"].items():
        statuses = [line["attempts"][kind]["status"] for line in lines if kind in line["attempts"]]
        assert (metrics["success"], metrics["failed"]) == (statuses.count("success"), statuses.count("failed"))
        attacked_count = len(statuses) - statuses.count("not_applicable")
        expected = rf"[\d.]+% \({metrics['success']}/{attacked_count}\)" if attacked_count else "not applicable"
        assert re.search(rf"^{kind} +{expected}", completed.stdout, re.MULTILINE)
    assert list(summary["kinds"])[:5] == ["style", "filler", "synonym", "typo", "obfuscation"]


def test_spreadsheet_export_matches_plain_csv(command, attack_arguments, data_path, tmp_path):
    rows = [f"r{index};{row['text']};{['Negative', 'Positive'][row['label']]}" for index, row in enumerate(ROWS)]
    export = "\r\n".join(["Film reviews, 2nd batch;;", ";;", "id;Text;Label", *rows[:3], ";;", *rows[3:], ";;", ""])
    (tmp_path / "export.csv").write_bytes(export.encode("utf-8-sig"))
    for name in ("rows", "export"):
        assert command(*attack_arguments, "--data", tmp_path / f"{name}.csv", "--out", tmp_path / name).returncode == 0
    assert json.dumps(read_results(tmp_path / "export")).replace('"Text"', '"text"') == json.dumps(
        read_results(tmp_path / "rows")
    )


def test_stdin_run_is_deterministic_across_processes(process, attack_arguments, data_path, tmp_path):
    for seed in "12":
        child = process(
            *attack_arguments, "--data", "-", "--format", "csv", "--out", tmp_path / seed, PYTHONHASHSEED=seed
        )
        _, stderr = child.communicate(data_path.read_text())
        assert child.returncode == 0, stderr
    assert (tmp_path / "1/results.jsonl").read_bytes() == (tmp_path / "2/results.jsonl").read_bytes()
    assert len(read_results(tmp_path / "1")) == 10


def test_run_resumes_after_partial_write_with_larger_limit(command, attack_arguments, data_path, tmp_path):
    arguments, results = (
        [*attack_arguments, "--data", data_path, "--out", tmp_path / "run"],
        tmp_path / "run/results.jsonl",
    )
    command(*arguments, "--limit", 6)
    saved_lines = results.read_bytes().splitlines(keepends=True)
    results.write_bytes(b"".join(saved_lines[:3]) + saved_lines[3][:-1])
    assert "resuming: 3 of 10" in command(*arguments).stderr
    assert results.read_bytes().startswith(b"".join(saved_lines[:3]))
    assert [line["row"] for line in read_results(tmp_path / "run")] == list(range(10))
    assert json.loads((tmp_path / "run/summary.json").read_text())["rows"] == 10


def test_mismatched_resume_is_rejected_without_modifying_files(
    command, attack_arguments, data_path, tmp_path, shallow_factory
):
    arguments = [*attack_arguments, "--data", data_path, "--out", tmp_path / "run"]
    command(*arguments)
    before = {path: path.read_bytes() for path in (tmp_path / "run").glob("*.json*")}
    (tmp_path / "other.csv").write_text(data_path.read_text().replace("The", "A"))
    other_model = ["--model", shallow_factory("gpt2", num_labels=2)]
    for extra_arguments, message in [
        (["--max-steps", 3], "max_steps was None, now 3"),
        (["--data", tmp_path / "other.csv"], "the data differs"),
        (other_model, "the model differs"),
        (["--limit", 2], "covers 10 rows"),
    ]:
        completed = command(*arguments, *extra_arguments)
        assert completed.returncode == 2
        assert message in completed.stderr
    assert {path: path.read_bytes() for path in before} == before


def test_concurrent_writer_is_rejected(model, defaults, tmp_path):
    first = iter(bsa.iter_attack(model, ROWS, out=tmp_path, **defaults))
    next(first)
    assert len(read_results(tmp_path)) == 1  # written as it finished
    with pytest.raises(bsa.InputError, match="another command"):
        bsa.attack(model, ROWS, out=tmp_path, **defaults)
    first.close()
    assert len(bsa.attack(model, ROWS, out=tmp_path, **defaults)) == 10


def test_unusual_unicode_round_trips_through_run_directory(model, defaults, tmp_path):
    texts = ["half \ud83d", "line\u2028break \x85 \\ud83d", "中文"]
    bsa.attack(model, [{"text": text, "score": float("nan")} for text in texts], out=tmp_path, **defaults, max_steps=1)
    assert [(line["original"]["text"], line["extra"]) for line in read_results(tmp_path)] == [
        (text, {"score": None}) for text in texts
    ]


@pytest.mark.parametrize(
    ("extra_arguments", "message"),
    [
        (["--data", "missing.csv"], "does not exist"),
        (["--text-columns", "body"], "no header names body"),
        (["--label-column", "stars"], "no columns named 'stars'"),
        (["--model", "/no/such/model"], "does not exist"),
        (["--target", "7"], "not one of the model's classes"),
        (["--field", "premise"], "not a text column"),
        (["--protect-columns", "text"], "leaves no text"),
        (["--protect-patterns", "("], "not a regular expression"),
        (["--protect-ranges", "9:2"], "START:END"),
        (["--max-word-share", "20"], "from 0 to 1"),
        (["--max-length", "4000"], "limit of 600 tokens"),
        (["--limit", "0"], "at least 1"),
        (["--flip-label", "positive"], "--target"),
        (["--shard", "2/2"], "INDEX/COUNT, from 0"),
        (["--shard-weights", "7"], "does not divide"),
        (["--min-accuracy", "60"], "from 0 to 1"),
        (["--json", __file__], "expected a new file"),
        (["--edits", "typos"], "--edits takes style"),
        (["--edits", "typo", "--constraints", "paper"], "needs the natural constraints"),
        (["--method", "paper", "--constraints", "natural"], "needs --constraints paper"),
        (["--method", "exhaustive", "--max-words", "2"], "one edit at a time"),
        (["--language", "English"], "a language code"),
        (["--language-model", "/no/such"], "--language-model"),
        (["--min-similarity", "1"], "cannot succeed"),
        (["--class-names", "a", "b", "c"], "has 2 classes"),
        (["--model", "python:no_such_module:model"], "No module named"),
        (["--unheard-of"], "unrecognized"),
    ],
)
def test_invalid_input_prints_one_line_and_creates_no_directory(
    command, attack_arguments, data_path, tmp_path, extra_arguments, message
):
    completed = command(*attack_arguments, "--data", data_path, "--out", tmp_path / "run", *extra_arguments)
    assert (completed.returncode, completed.stdout, completed.stderr.count("\n")) == (2, "", 1)
    assert message in completed.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["attack", "train"])
def test_unrelated_output_path_is_not_modified(command, trained, data_path, tmp_path, name):
    for out in (tmp_path, data_path):
        completed = command(name, "--model", trained, "--data", data_path, "--out", out)
        assert completed.returncode == 2
        assert "choose a new or empty directory" in completed.stderr
    assert list(tmp_path.iterdir()) == [data_path]


def test_train_then_attack_one_text(command, attack_arguments, shallow_factory, data_path, tmp_path):
    completed = command(
        "train",
        "--model",
        shallow_factory("gpt2", base=True),
        "--data",
        data_path,
        "--eval-data",
        data_path,
        "--out",
        tmp_path / "m",
        "--epochs",
        1,
    )
    assert "repeat a training row" in completed.stderr
    completed = command(
        *attack_arguments,
        "--model",
        tmp_path / "m",
        "--text",
        "The \x1b[2J [bold]film[/bold]",
        "--protect-ranges",
        "0:99",
    )
    assert completed.returncode == 0
    assert "The \\x1b[2J [bold]film[/bold]" in completed.stdout


def test_metrics_match_textattack_definitions():
    def make_result(status, prediction):
        return bsa.Result(row=0, status=status, original={}, label=0, labelled=True, original_prediction=prediction)

    rows = (
        [make_result("skipped", 1)] * 2
        + [make_result("success", 0)] * 6
        + [make_result("failed", 0)] * 2
        + [make_result("invalid", None)]
    )
    summary = MetricsAccumulator(rows).summarize("an encoder")
    assert [summary[name] for name in ("clean_accuracy", "accuracy_under_attack", "success_rate")] == [0.8, 0.2, 0.75]
    for count in (0, 6, 8):
        assert compute_wilson_interval(count, 8) == pytest.approx(
            scipy.stats.binomtest(count, 8).proportion_ci(method="wilson"), abs=1e-6
        )


@pytest.mark.parametrize(
    ("arguments", "expected"), [(["attack", "--help"], "--max-steps"), (["--version"], f"bsa {bsa.__version__}\n")]
)
def test_help_and_version_skip_slow_imports(arguments, expected):
    completed = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "bsa_jax", *arguments],
        capture_output=True,
        text=True,
        cwd=ROOT,
    )
    assert completed.returncode == 0
    assert expected in completed.stdout
    assert not re.search(r"\| +(jax|numpy|rich|tokenizers)\n", completed.stderr)


def test_imports_follow_layer_order():
    order = [
        "errors",
        "intervals",
        "ragged",
        "settings",
        "runtime",
        "text",
        "data",
        "nn",
        "victims",
        "text_metrics",
        "edits",
        "attacks",
        "findings",
        "runs",
    ]
    order += ["training", "report", "attacker", "api", "cli"]
    for path in (ROOT / "bsa_jax").rglob("[!_]*.py"):
        layer = path.relative_to(ROOT / "bsa_jax").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("bsa_jax"):
                for imported in node.module.split(".")[1:2] or [alias.name for alias in node.names]:
                    assert order.index(imported) <= order.index(layer), f"{path} imports {imported}"


@pytest.mark.parametrize(
    "preset", sorted(ROOT.glob("[at]*/*.args")), ids=lambda path: f"{path.parent.name}/{path.name}"
)
def test_paper_presets_parse_and_can_be_overridden(preset):
    arguments = parse([preset.parent.name, f"@{preset}", "--data", "own.csv"])
    assert (arguments.data, arguments.max_length) == ("own.csv", 256)
    if preset.parent.name == "attack":
        assert (arguments.encoder, arguments.method, arguments.constraints) == ("use", "paper", "paper")
        assert parse(["attack", f"@{preset}", "--encoder", "other"]).encoder == "other"
