"""A disk, bucket, device, file or pipe failure produces one accurate error line and the documented exit code."""

import json
import resource
import subprocess
import sys
import time

import jax
import pytest
from fakes import FAST_OPTIONS, WordWeights
from fsspec.implementations.memory import MemoryFileSystem
from helpers import REVIEWS, write_rows

import bsa_jax as bsa
from bsa_jax.nn.checkpoint import Checkpoint
from bsa_jax.runtime import cache, locks
from bsa_jax.runtime.storage import Store


class BucketError(Exception):
    """A storage error that, like gcsfs's, is not an OSError."""


@pytest.fixture
def arguments(attack_arguments, tmp_path):
    return [*attack_arguments, "--edits", "typo", "--data", write_rows(tmp_path / "rows.jsonl", 4)]


@pytest.fixture(autouse=True)
def short_leases(monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.5)


def assert_single_line_error(completed, exit_code, message):
    assert (completed.returncode, completed.stderr.count("\n"), message in completed.stderr) == (exit_code, 1, True), (
        completed.stderr
    )


def test_closed_pipe_preserves_json_output_and_exit_code(process, arguments, tmp_path):
    child = process(*arguments, "--out", tmp_path / "run", "--min-accuracy", 0.99, "--json", tmp_path / "g.json")
    child.stdout.close()
    assert (child.wait(), child.stderr.read()) == (3, "")
    assert json.loads((tmp_path / "g.json").read_text())["gate"]["verdict"] == "fail"


def test_bucket_error_is_one_line_and_credentials_are_redacted(command, arguments, tmp_path, monkeypatch):
    out = f"memory://user:SECRET@bucket{tmp_path}"
    completed = command(*arguments, "--out", out)
    assert (completed.returncode, "SECRET" in completed.stdout + completed.stderr) == (0, False)
    assert "SECRET" not in command("report", out).stdout
    assert not any(b"SECRET" in Store(out).read(name) for name in ("run.json", "report.html"))

    def raise_bucket_error(self, path, *_, **__):
        raise BucketError(f"Invalid credentials for memory:/{path}, 401")

    monkeypatch.setattr(MemoryFileSystem, "ls", raise_bucket_error)
    completed = command(*arguments, "--out", out)
    assert_single_line_error(completed, 1, "401")
    assert "SECRET" not in completed.stderr


def test_directory_placeholder_and_ds_store_are_ignored(tmp_path, monkeypatch):
    (tmp_path / ".DS_Store").touch()
    assert len(bsa.attack(WordWeights(), REVIEWS, out=tmp_path, **FAST_OPTIONS)) == len(REVIEWS)
    monkeypatch.setattr(MemoryFileSystem, "ls", lambda self, path, **_: [f"{path}/"])
    assert Store("memory://bucket/new").list_contents() == []


def test_writer_stops_before_its_lease_expires(tmp_path, monkeypatch):
    store = Store(f"memory://{tmp_path}")
    with locks.lock_store(store):
        with monkeypatch.context() as outage:
            outage.setattr(MemoryFileSystem, "_open", lambda *_, **__: (_ for _ in ()).throw(BucketError("429")))
            time.sleep((locks.WATCHED_RENEWALS - 0.2) * locks.LEASE_SECONDS)
        with pytest.raises(OSError, match="could not be renewed"):
            store.write_json("late.json", 1)
    assert store.list_contents() == []


def test_regex_timeout_is_reported_before_the_run_starts(command, arguments, tmp_path):
    text = "The plot was good and the acting was great and the ending was lovely and fine to me!"
    (tmp_path / "long.csv").write_text(f"text,label\n{text},1\n")
    arguments = [*arguments, "--data", tmp_path / "long.csv", "--out", tmp_path / "run"]
    assert_single_line_error(
        command(*arguments, "--protect-patterns", r"(?:(\w|\w\w|\s|\w\s)+)+\1\1\1\1:|x^"), 2, "nested quantifiers"
    )
    assert not (tmp_path / "run").exists()
    # This pattern is exponential in `re` but not in `regex`, so it must be accepted.
    assert command(*arguments, "--protect-patterns", r"(\w+\s?)+:").returncode == 0
    assert len(bsa.load_run(tmp_path / "run")) == 1


def test_corrupt_crash_log_is_ignored_and_corrupt_metadata_is_reported(command, arguments, tmp_path):
    run = tmp_path / "run"
    command(*arguments, "--out", run, "--limit", 2)
    (run / "crashes-0-of-1.json").touch()
    assert command(*arguments, "--out", run).returncode == 0
    record = json.loads((run / "run.json").read_text())
    for corrupt_content in (
        json.dumps({name: part for name, part in record.items() if name != "data"}),
        "[" * 100_000,
        "",
    ):
        (run / "run.json").write_text(corrupt_content)
        assert_single_line_error(command(*arguments, "--out", run), 2, "run.json is damaged")
        assert_single_line_error(command("report", run), 2, "run.json is damaged")


def test_corrupt_cache_entry_is_recomputed(tmp_path, monkeypatch):
    monkeypatch.setenv("BSA_CACHE", str(tmp_path))
    assert (
        cache.get_or_compute("kind", ["key"], lambda: [1]) == cache.get_or_compute("kind", ["key"], lambda: [2]) == [1]
    )
    next(tmp_path.glob("kind/*")).write_text("{}")
    assert cache.get_or_compute("kind", ["key"], lambda: [3]) == [3]


@pytest.mark.parametrize("suffix", ["json", "jsonl"])
@pytest.mark.parametrize(
    ("content", "message"),
    [("[" * 100_000, "nested too deeply"), ("9" * 5000, "too long a number")],
    ids=["deep", "long"],
)
def test_json_exceeding_parser_limits_is_rejected(command, arguments, tmp_path, suffix, content, message):
    (tmp_path / f"odd.{suffix}").write_text(f'{{"text": "A film.", "id": {content}}}\n')
    assert_single_line_error(
        command(*arguments, "--data", tmp_path / f"odd.{suffix}", "--out", tmp_path / "run"), 2, message
    )


def test_out_of_memory_error_suggests_a_remedy(command, arguments, tmp_path, monkeypatch):
    def make_raiser(error):
        return lambda *_, **__: (_ for _ in ()).throw(error)

    (tmp_path / "big.json").write_text("[]")
    with monkeypatch.context() as patch:
        patch.setattr("bsa_jax.data.files._read_lines", make_raiser(MemoryError()))
        assert_single_line_error(
            command(*arguments, "--data", tmp_path / "big.json", "--out", tmp_path / "run"), 2, "JSON Lines"
        )
    monkeypatch.setattr(
        Checkpoint, "read", make_raiser(jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory"))
    )
    assert_single_line_error(command(*arguments, "--out", tmp_path / "run"), 1, "--shard-weights")


@pytest.mark.parametrize("epochs", [1, 2], ids=["model", "checkpoint"])
def test_file_size_limit_in_training_is_reported(shallow_factory, tmp_path, epochs):
    base, data = shallow_factory("gpt2", base=True), write_rows(tmp_path / "rows.jsonl", 8)
    limit = f"import resource; resource.setrlimit({resource.RLIMIT_FSIZE}, (40_000, 40_000))"
    script = f"{limit}; import jax, sys; jax.config.update('jax_enable_compilation_cache', False); "
    script += "from bsa_jax.cli.main import main; sys.exit(main())"
    train_arguments = ["train", "--model", base, "--data", data, "--out", tmp_path / "m", "--epochs", str(epochs)]
    # Under the limit, Python would truncate the bytecode files that it writes, and break every later import.
    argv = [sys.executable, "-B", "-c", script, *train_arguments]
    assert_single_line_error(subprocess.run(argv, capture_output=True, text=True), 1, "too large")


def test_cached_model_loads_without_output(downloads):
    bsa.download(edits="typo")
    script = "import os; os.environ.pop('HF_HUB_DISABLE_PROGRESS_BARS', None); "
    script += "import bsa_jax as bsa; bsa.download(edits='typo')"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr == ""
