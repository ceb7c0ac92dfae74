"""Runs that are killed, sharded, or out of disk space or memory still end with every row exactly once."""

import contextlib
import json
import os
import random
import resource
import signal
import time

import jax
import numpy as np
import pytest
import tiny
from forking import ForkedProcess, run_command
from helpers import load_weights, read_results, write_rows

import bsa_jax as bsa
from bsa_jax.attacks.block_sparse import batched_optimizer
from bsa_jax.runs import result_io
from bsa_jax.runtime import locks, storage
from bsa_jax.training import step

ROWS = tiny.make_reviews(13, seed=3)


@pytest.fixture
def fast_options(defaults):
    return defaults | {"max_steps": 2}


@pytest.fixture
def short_leases(monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.5)


def read_complete_lines(path):
    data = path.read_bytes() if path.exists() else b""
    return data[: data.rfind(b"\n") + 1]


def test_kills_at_random_times_neither_lose_nor_duplicate_rows(defaults, tmp_path):
    kill_count, results_path = int(os.environ.get("BSA_TEST_KILLS", "4")), tmp_path / "run/results.jsonl"
    row_count, rng, saved_lines = 500 * kill_count, random.Random(0), b""
    options = {"model": "python:fakes:CONSTANT", "data": write_rows(tmp_path / "rows.jsonl", row_count)}
    options |= {"label_column": "none", "out": tmp_path / "run", "edits": "typo", "max_steps": 1, **defaults}
    exit_codes = {signal.SIGTERM: 143, signal.SIGHUP: 143, signal.SIGINT: 130, signal.SIGKILL: -signal.SIGKILL}
    for signal_number in [*exit_codes, *[signal.SIGKILL] * (kill_count - 1)]:
        child = ForkedProcess(run_command, "attack", **options)
        target_line_count = saved_lines.count(b"\n") + rng.randrange(1, 150)
        if signal_number == signal.SIGKILL and rng.random() < 0.2:
            time.sleep(rng.uniform(0, 0.3))  # to kill it during startup
        else:
            while read_complete_lines(results_path).count(b"\n") < target_line_count and child.is_running:
                time.sleep(0.005)
        child.send_signal(signal_number)
        child.assert_exit_code(exit_codes[signal_number])
        assert read_complete_lines(results_path).startswith(saved_lines)
        saved_lines = read_complete_lines(results_path)
    ForkedProcess(run_command, "attack", **options).assert_exit_code(0)
    assert results_path.read_bytes().startswith(saved_lines)
    assert [line["row"] for line in read_results(tmp_path / "run")] == list(range(row_count))
    assert json.loads((tmp_path / "run/summary.json").read_text())["invalid"] == 0


def test_a_full_disk_stops_the_run_and_loses_nothing(model, fast_options, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # The limit would truncate the bytecode of a late import.
    bsa.attack(model, ROWS, **fast_options)  # Compile first, so that the limit only affects the run's files.
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (6000, original_limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            bsa.attack(model, ROWS, out=tmp_path, **fast_options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    saved_lines = read_complete_lines(tmp_path / "results.jsonl")
    assert saved_lines
    assert [result.row for result in bsa.attack(model, ROWS, out=tmp_path, **fast_options)] == list(range(13))
    assert (tmp_path / "results.jsonl").read_bytes().startswith(saved_lines)
    assert len(read_results(tmp_path)) == 13


def test_standard_input_is_not_resumed(command, attack_arguments, tmp_path):
    command(*attack_arguments, "--data", write_rows(tmp_path / "rows.jsonl", 2), "--out", tmp_path / "run")
    completed = command(*attack_arguments, "--data", "-", "--format", "jsonl", "--out", tmp_path / "run")
    assert completed.returncode == 2
    assert "standard input cannot be resumed" in completed.stderr


def test_a_resumed_run_keeps_its_hub_commit(trained, shallow_factory, fast_options, tmp_path, monkeypatch):
    import huggingface_hub

    (tmp_path / "old").symlink_to(trained)
    (tmp_path / "new").symlink_to(shallow_factory("gpt2", num_labels=2))
    main_commit = "old"
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda name, revision, **_: tmp_path / (revision or main_commit)
    )
    data = write_rows(tmp_path / "rows.jsonl", 6)
    bsa.attack("some/model", bsa.Data(data, limit=3), out=tmp_path / "run", **fast_options)
    main_commit = "new"
    assert len(bsa.attack("some/model", bsa.Data(data), out=tmp_path / "run", **fast_options)) == 6
    assert json.loads((tmp_path / "run/run.json").read_text())["revisions"] == {"some/model": "old"}


@pytest.mark.parametrize("scheme", ["", "file://", "memory://"])
def test_shards_of_changing_count_make_one_run(model, fast_options, tmp_path, short_leases, scheme):
    out = f"{scheme}{tmp_path}"
    first_shard = bsa.attack(model, ROWS, out=out, shard="1/3", **fast_options)
    assert [result.row for result in first_shard] == [1, 4, 7, 10]
    with pytest.raises(bsa.InputError, match="has 4 of its 13 rows"):
        bsa.merge(out)
    with pytest.raises(bsa.InputError, match="max_steps was 2, now 3"):
        bsa.attack(model, ROWS, out=out, shard="0/3", **fast_options | {"max_steps": 3})
    for shard in ("0/2", "1/2"):
        bsa.attack(model, ROWS, out=out, shard=shard, **fast_options)
    store = storage.Store(out)
    merged = store.read("results.jsonl")
    assert sorted(json.loads(line)["row"] for line in merged.splitlines()) == list(range(13))
    assert bsa.load_run(out)[1::3] == first_shard
    assert (store.list_contents("parts"), store.read_json("summary.json")["rows"]) == ([], 13)

    store.write("parts/left-by-a-killed-merge.jsonl", map(result_io.encode, first_shard))
    assert bsa.merge(out) == bsa.merge(out) == store.read_json("summary.json")
    assert sorted(store.read("results.jsonl").splitlines()) == sorted(merged.splitlines())


def test_one_process_finishes_what_shards_began(model, fast_options, tmp_path):
    bsa.attack(model, ROWS, out=tmp_path, shard="2/4", **fast_options)
    assert bsa.attack(model, ROWS, out=tmp_path, **fast_options).summary["rows"] == 13
    assert [line["row"] for line in read_results(tmp_path)] == list(range(13))


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_shard_has_one_writer_and_a_stale_lock_is_taken_over(tmp_path, short_leases, scheme):
    store = storage.Store(f"{scheme}{tmp_path}")
    store.write_json(".lock-0-of-2", "left by a process that was killed")
    with locks.lock_store(store, 0, 2), locks.lock_store(store, 1, 2):
        for shard in [(0, 2), (0, 1), (2, 3)]:
            with pytest.raises(bsa.InputError, match="another command"), locks.lock_store(store, *shard):
                pass
    with locks.lock_store(store):
        assert store.list_contents() == []


def limit_device_memory(monkeypatch, module, name, get_size, max_size):
    """Make `module.name` run out of memory if `get_size` of its arguments exceeds `max_size`. Return all sizes."""
    function, sizes = getattr(module, name), []

    def call_with_limit(*arguments):
        result = function(*arguments)  # As on a device, the donated buffers are lost before the error.
        sizes.append(get_size(*arguments))
        if sizes[-1] > max_size:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes.")
        return result

    monkeypatch.setattr(module, name, call_with_limit)
    return sizes


def test_batches_shrink_when_the_device_is_out_of_memory(model, paper_options, monkeypatch):
    rows = tiny.make_reviews(60)
    options = paper_options | {"max_steps": 3, "precision": "float32", "tokens_per_batch": 256}
    expected = [result.adversarial for result in bsa.attack(model, rows, **options)]
    sizes = limit_device_memory(
        monkeypatch, batched_optimizer, "step_lanes", lambda *arguments: arguments[7].ids.size, 128
    )
    assert [result.adversarial for result in bsa.attack(model, rows, **options)] == expected
    assert sizes[0] > 128 >= sizes[-1]
    limit_device_memory(monkeypatch, batched_optimizer, "step_lanes", lambda *_: 1, 0)
    with pytest.raises(MemoryError, match="out of memory; see shard_weights"):
        bsa.attack(model, rows[:1], **options)


TRAINING_OPTIONS = {"epochs": 3, "learning_rate": 3e-3, "batch_size": 8, "holdout": 0.2, "precision": "float32"}


def test_resumed_training_ends_with_the_same_weights(shallow_factory, tmp_path, short_leases):
    base, rows = shallow_factory("gpt2", base=True, initializer_range=0.1), tiny.make_reviews(40)
    uninterrupted = bsa.train(base, rows, tmp_path / "expected", **TRAINING_OPTIONS)
    out, updates = f"file://{tmp_path}/resumed", []

    def train(interrupt_at=None, **options):
        def on_update(number, total):
            updates.append(number)
            if number == interrupt_at:
                raise KeyboardInterrupt

        return bsa.train(base, rows, out, on_update=on_update, **TRAINING_OPTIONS | options)

    for interrupt_at, seconds in [(2, 0), (7, 300), (9, 0)]:  # an epoch has four updates
        with contextlib.suppress(KeyboardInterrupt):
            train(interrupt_at, checkpoint_seconds=seconds)
    with pytest.raises(bsa.InputError, match="seed was 0, now 1"):
        train(seed=1)
    resumed = train()
    assert updates == [1, 2, 3, 4, 5, 6, 7, 5, 6, 7, 8, 9, 10, 11, 12]
    assert [(epoch.loss, epoch.accuracy) for epoch in resumed.epochs] == [
        (epoch.loss, epoch.accuracy) for epoch in uninterrupted.epochs
    ]
    assert np.array_equal(load_weights(tmp_path / "resumed"), load_weights(tmp_path / "expected"))
    assert (train().epochs, len(updates)) == (resumed.epochs, 15)
    assert not (tmp_path / "resumed/checkpoints").exists()


def test_training_splits_its_batches_when_out_of_memory(shallow_factory, tmp_path, monkeypatch):
    base = shallow_factory("gpt2", base=True, initializer_range=0.1, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    options = TRAINING_OPTIONS | {"epochs": 1}
    bsa.train(base, tiny.make_reviews(40), tmp_path / "expected", **options)
    sizes = limit_device_memory(monkeypatch, step, "train_step", lambda *arguments: len(arguments[3].weights), 2)
    bsa.train(base, tiny.make_reviews(40), tmp_path / "split", **options)
    assert sizes[:4] == [8, 4, 2, 2]
    assert np.mean(np.abs(load_weights(tmp_path / "split") - load_weights(tmp_path / "expected")) < 1e-5) > 0.99
