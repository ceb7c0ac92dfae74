"""The paper's experiments, from their first command to their tables, on tiny models."""

import json
import runpy
import shlex
import sys
from xml.etree import ElementTree

import pytest
import tiny
from helpers import ROOT

import bsa_jax as bsa
from bsa_jax.attacks.engine import Engine
from bsa_jax.cli.main import main
from bsa_jax.victims.pretrained import PretrainedClassifier


@pytest.fixture
def run_experiment(monkeypatch, capsys, tmp_path):
    for name in ("ag_news", "mnli", "yelp_polarity"):
        (directory := tmp_path / "data" / name).mkdir(parents=True)
        for split, count in (("train", 32), ("test", 8)):
            rows = tiny.make_reviews(count)
            if name == "mnli":
                rows = [{"premise": "I saw it.", "hypothesis": row["text"], "label": row["label"]} for row in rows]
            (directory / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    monkeypatch.syspath_prepend(ROOT / "attack")

    def run_bsa(*arguments, **_):
        if exit_code := main([*map(str, arguments)]):
            sys.exit(exit_code)

    monkeypatch.setattr("experiment.run_bsa", run_bsa)

    def run(script, *options):
        paths = ["--data", tmp_path / "data", "--out", tmp_path]
        monkeypatch.setattr(sys, "argv", [script, *map(str, [*paths, *options])])
        runpy.run_path(str(ROOT / f"{script}.py"), run_name="__main__")
        output = capsys.readouterr().out
        return output, [line.strip("| ").split(" | ") for line in output.splitlines() if line.startswith("|")][2:]

    return run


def interrupt_once(monkeypatch, owner, name, is_interrupted):
    """Raise KeyboardInterrupt from the first call of `owner.name` whose arguments satisfy `is_interrupted`."""
    function = getattr(owner, name)

    def call(*arguments, **options):
        if is_interrupted(*arguments):
            monkeypatch.setattr(owner, name, function)
            raise KeyboardInterrupt
        return function(*arguments, **options)

    monkeypatch.setattr(owner, name, call)


def test_one_command_goes_from_nothing_to_the_tables_and_resumes(
    run_experiment, trained, shallow_factory, paper_options, tmp_path, monkeypatch
):
    attack_options = ["--", "--encoder", paper_options["encoder"], "--stage-steps", 25]
    train_options = ["--model", str(shallow_factory("gpt2", base=True)), "--epochs", "1"]
    arguments = ["attack/table3", "--columns", "mnli_premise", "--methods", "gbda", "--rows", 2]
    arguments += ["--train-options", shlex.join(train_options), *attack_options]
    arguments += ["--causal-model", shallow_factory("gpt2", causal=True), "--max-steps", 2]
    interrupt_once(monkeypatch, PretrainedClassifier, "save", lambda *_: True)
    interrupt_once(monkeypatch, Engine, "_attack_example", lambda _, example, *__: example.row >= 0)
    for is_trained in (False, True):
        with pytest.raises(SystemExit, match="130"):
            run_experiment(*arguments)
        assert bool(json.loads((tmp_path / "models/mnli/training.json").read_text())["epochs"]) == is_trained
    output, rows = run_experiment(*arguments)
    assert [row[:3] for row in rows] == [["MNLI premise", "gbda", "2"]]
    assert "- classifier: epochs 1 (paper: 5): all\n" in output
    assert [path.name for path in (tmp_path / "models").iterdir()] == ["mnli"]

    for name in ("ag_news", "yelp"):
        (tmp_path / "models" / name).mkdir()
        for file in set(trained.iterdir()) - {trained / "training.json"}:
            (tmp_path / "models" / name / file.name).symlink_to(file)
    output, rows = run_experiment("train/table2")
    assert rows[0] == ["AG News", "2", "8", "43", "8", "7600", "100.0 (67.6 to 100.0)", "94.8"]
    assert "- epochs 1 (paper: 5): MNLI\n" in output
    assert "- a model that was trained elsewhere: AG News, Yelp\n" in output

    output, rows = run_experiment("attack/table3", "--columns", "yelp", "--methods", "paper", "guided", *attack_options)
    assert [row[:3] for row in rows] == [["MNLI premise", "gbda", "2"], ["Yelp", "paper", "8"], ["Yelp", "guided", "8"]]
    summary = bsa.load_run(tmp_path / "runs" / "yelp-paper").summary
    assert float(rows[1][4].split()[0]) == 100 * summary["accuracy_under_attack"]
    assert (rows[1][5], rows[1][6][:4]) == ("1.8", f"{summary['mean_similarity']:.2f}")
    assert "- stage_steps 25 (paper: 501): all\n" in output
    assert "- max_steps 2: MNLI premise gbda\n" in output

    _, rows = run_experiment("attack/figure2", "--alphas", 1, 20, *attack_options)
    identity = json.loads((tmp_path / "runs" / "alpha-20" / "run.json").read_text())["identity"]
    assert ([row[0] for row in rows], identity["alphas"], identity["learning_rates"]) == (["1", "20"], [20], [0.15])
    assert len(ElementTree.parse(tmp_path / "figure2.svg").findall(".//{*}polyline")) == 3

    output, _ = run_experiment("attack/table1", *attack_options, "--max-steps", 25)
    assert (output.count("That row is not in this data"), output.count("Row 0: ")) == (3, 3)
