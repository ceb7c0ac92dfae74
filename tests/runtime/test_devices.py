"""Jobs on several simulated devices, and on several processes that communicate over loopback."""

import json
import shutil
import signal

import fakes
import forked_jobs
import jax
import numpy as np
import pytest
import tiny
from forking import ForkedProcess, run_command, start_hosts
from helpers import load_weights, read_results, write_rows

import bsa_jax as bsa


@pytest.mark.parametrize(("method", "shard_weights"), [("paper", 2), ("guided", 1)])
def test_thirteen_rows_on_four_devices(attack_arguments, model, defaults, tmp_path, method, shard_weights):
    data, options = write_rows(tmp_path / "rows.jsonl", 13), {"method": method, "max_steps": 5, "precision": "float32"}
    paths = {"data": data, "out": tmp_path / "run", "trace": tmp_path / "trace"}
    child = ForkedProcess(
        run_command, *attack_arguments, device_count=4, shard_weights=shard_weights, **options | paths
    )
    expected = bsa.attack(model, data, **defaults | options)
    child.assert_exit_code(0)
    assert expected.summary["success"] > 0
    assert [line["adversarial"] for line in read_results(tmp_path / "run")] == [
        result.adversarial for result in expected
    ]
    assert json.loads((tmp_path / "run/run.json").read_text())["devices"] == 4
    assert list((tmp_path / "trace").rglob("*.xplane.pb"))


def test_four_hosts_finish_an_attack_after_one_is_killed_twice(shallow_factory, tmp_path):
    model, run = shallow_factory("gpt2"), tmp_path / "run"
    bsa.load_classifier(model)  # caches its description, so that no host imports transformers
    texts = [row["text"] for row in tiny.make_reviews(41)]
    options = {"edits": "typo", "max_steps": 1, "encoder": fakes.LetterCounts(), "out": run, "device_count": 2}
    for kill_count in (1, 2):
        coordinator, *survivors = start_hosts(4, forked_jobs.attack_until_killed, 0, model, texts, **options)
        coordinator.assert_exit_code(-signal.SIGKILL)
        for host in survivors:
            host.assert_exit_code(0)
        saved_results = bsa.load_run(run)
        assert [result.row for result in saved_results if result.row % 4] == [row for row in range(41) if row % 4]
        assert 30 + 2 * kill_count <= len(saved_results) < 41
        assert not (run / "summary.json").exists()
    for host in start_hosts(4, forked_jobs.attack_until_killed, None, model, texts, **options):
        host.assert_exit_code(0)
    assert [line["row"] for line in read_results(run)] == list(range(41))
    results = bsa.load_run(run)
    assert [results[result.row] for result in saved_results] == saved_results
    summary = json.loads((run / "summary.json").read_text())
    assert (summary["rows"], summary["invalid"], summary["success"] > 0) == (41, 0, True)


def assert_same_training(output_directory, expected):
    epochs = json.loads((output_directory / "training.json").read_text())["epochs"]
    assert [epoch["loss"] for epoch in epochs] == pytest.approx([epoch.loss for epoch in expected.epochs], rel=1e-4)
    assert [epoch["accuracy"] for epoch in epochs] == [epoch.accuracy for epoch in expected.epochs]
    # Adam amplifies rounding errors in gradients that are exactly zero, such as those of the attention key biases.
    assert np.mean(np.abs(load_weights(output_directory) - load_weights(expected.folder)) < 1e-5) > 0.99


@pytest.fixture
def training_base(shallow_factory):
    if jax.default_backend() != "cpu":
        pytest.skip("the reference must round as the simulated devices do")
    return shallow_factory("gpt2", base=True, initializer_range=0.1)


def test_two_hosts_train_on_the_fresh_examples_of_one(training_base, defaults, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", 8)
    options = {"epochs": 1, "learning_rate": 3e-3, "batch_size": 8, "holdout": 0, "precision": "float32"}
    options |= {"fresh_examples": 0.5, "edits": "typo", "encoder": defaults["encoder"]}
    hosts = start_hosts(2, run_command, "train", model=training_base, data=data, out=tmp_path / "model", **options)
    expected = bsa.train(training_base, data, tmp_path / "expected", **options)
    for host in hosts:
        host.assert_exit_code(0)
    assert_same_training(tmp_path / "model", expected)


def test_four_hosts_finish_training_after_one_is_killed_twice(training_base, tmp_path):
    """The losses and weights equal those of one device, dropout included, so each row counts once."""
    base, data, out = training_base, write_rows(tmp_path / "rows.jsonl", 40), tmp_path / "model"
    options = {"epochs": 3, "learning_rate": 3e-3, "batch_size": 7, "holdout": 0.25, "precision": "float32"}
    expected = bsa.train(base, data, tmp_path / "expected", **options)
    assert expected.epochs[0].evaluation_rows == 9  # so an epoch has five updates

    topology = {"device_count": 2, "shard_weights": 2}
    for last_update in (7, 12):
        job = forked_jobs.train_until_killed, 2, last_update, base, data, out
        hosts = start_hosts(4, *job, **topology, **options)
        try:
            hosts[2].assert_exit_code(-signal.SIGKILL)
        finally:
            for host in hosts:  # as a cluster manager does
                host.kill()
    assert "resuming: 5 of 15" in hosts[0].output
    shutil.copytree(out, tmp_path / "copy")
    hosts = start_hosts(4, run_command, "train", model=base, data=data, out=out, **topology, **options)
    hosts.append(ForkedProcess(forked_jobs.train_on_mesh, base, data, tmp_path / "copy", device_count=5, **options))
    for host in hosts:
        host.assert_exit_code(0)
    assert "resuming: 10 of 15" in hosts[0].output and "resuming: 10 of 15" in hosts[-1].output
    assert_same_training(out, expected)
    assert_same_training(tmp_path / "copy", expected)


@pytest.mark.parametrize(
    ("backend", "has_returned_first", "training_message"),
    [("gpu", True, "call jax.distributed.initialize() before"), ("tpu", False, "training joins: (1, 2)")],
)
def test_hosts_divide_a_shard_and_wait_only_on_a_tpu(tmp_path, backend, has_returned_first, training_message):
    hosts = start_hosts(2, forked_jobs.attack_twice, backend, tmp_path)
    for host, expected_rows in zip(hosts, (["[1, 5]", "[0, 4]"], ["[3, 7]", "[2, 6]"]), strict=True):
        host.assert_exit_code(0)
        assert [line[6:] for line in host.output.splitlines() if line.startswith("rows: ")] == expected_rows
    assert f"host 0 has returned: {has_returned_first}" in hosts[1].output
    assert training_message in hosts[1].output
    assert [line["row"] for line in read_results(tmp_path / "run")] == list(range(8))


def test_joining_hosts_after_loading_a_model_says_what_to_call_first(model, monkeypatch):
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_: pytest.fail("JAX would refuse this call"))
    with pytest.raises(bsa.InputError, match=r"call jax\.distributed\.initialize\(\) before load_classifier"):
        bsa.Attacker(model, distributed=True)


def test_gpu_memory_is_preallocated_only_for_a_jax_model(trained, tmp_path):
    options = {"encoder": fakes.LetterCounts(), "edits": "typo"}
    bsa.attack(fakes.CONSTANT, ["A fine film."], out=tmp_path, **options)
    for expected, call, call_options in [
        (False, (bsa.Attacker, fakes.CONSTANT), options),
        (False, (bsa.Attacker, f"transformers:{trained}"), options),
        (False, (bsa.replay, tmp_path, fakes.CONSTANT), {}),
        (True, (bsa.Attacker, trained), options),
    ]:
        child = ForkedProcess(forked_jobs.print_preallocation, *call, **call_options)
        child.assert_exit_code(0)
        assert f"preallocate: {expected}" in child.output
