"""Data, file helpers and assertions that several test files share."""

import dataclasses
import json
import tarfile
from pathlib import Path

import numpy as np
import tiny
from safetensors.numpy import load_file

import bsa_jax as bsa
from bsa_jax.runtime.batch_config import CPU_BATCH_CONFIG
from bsa_jax.runtime.device_policy import DevicePolicy

ROOT = Path(__file__).parents[1]
REVIEWS = tiny.make_reviews(12, seed=1)
TEXTS, LABELS = [row["text"] for row in REVIEWS], [row["label"] for row in REVIEWS]


def train_on_reviews(checkpoint_factory, output_directory):
    """Fine-tune a GPT-2 from `checkpoint_factory` on `tiny.make_reviews`, and return `output_directory`."""
    base = checkpoint_factory("gpt2", base=True, initializer_range=0.1)
    options = {"epochs": 6, "learning_rate": 3e-3, "class_names": ["negative", "positive"], "precision": "float32"}
    bsa.train(base, tiny.make_reviews(300), output_directory, **options)
    return output_directory


def get_successes(results, min_count=3):
    """Return the successful `results`. Assert that there are at least `min_count`, and that their edits replay."""
    successes = [result for result in results if result.status == "success"]
    assert len(successes) >= min_count
    for result in successes:
        assert bsa.apply_edits(result.original, result.edits) == result.adversarial != result.original
    return successes


def compute_adversarial_logits(checkpoint_directory, results, **options):
    return tiny.compute_torch_logits(
        checkpoint_directory, [list(result.adversarial.values()) for result in results], **options
    )


def make_policy(**overrides):
    """Return a device policy with the CPU's batch configuration, whose fields `overrides` replace."""
    return dataclasses.replace(DevicePolicy.create(), batch=dataclasses.replace(CPU_BATCH_CONFIG, **overrides))


def read_results(run_directory):
    return sorted(
        (json.loads(line) for line in (run_directory / "results.jsonl").read_text().splitlines()),
        key=lambda line: line["row"],
    )


def write_rows(path, row_count):
    path.write_text("".join(json.dumps(row) + "\n" for row in tiny.make_reviews(row_count)))
    return path


def load_weights(checkpoint_directory):
    return np.concatenate(
        [value.ravel() for _, value in sorted(load_file(checkpoint_directory / "model.safetensors").items())]
    )


def extract_released_files(format_version, directory):
    """Extract the run and training directories that a release wrote in `format_version` into `directory`."""
    with tarfile.open(ROOT / f"tests/runs/format{format_version}/files.tar.xz") as archive:
        archive.extractall(directory, filter="data")
