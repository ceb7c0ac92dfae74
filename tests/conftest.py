import functools
import gc
import importlib.metadata
import os
import signal
import subprocess
import sys
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # tests start subprocesses on the same GPU
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # PyTorch threads busy-wait, which starves the other xdist worker.
os.environ.setdefault("JAX_INCLUDE_FULL_TRACEBACKS_IN_LOCATIONS", "false")  # shortens lowering
# Compilation dominates a tiny model's run time. The next two settings together make it six times as fast on a CPU.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "true")
if importlib.metadata.version("jaxlib").startswith("0.10."):  # later versions abort on the flag
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1")

from bsa_jax.cli.process import prepare_process

prepare_process(has_many_shapes=True)  # the garbage collector and allocator of the command

import jax
import pytest
import tiny
from helpers import train_on_reviews
from hypothesis import settings

import bsa_jax as bsa
from bsa_jax.cli.main import main
from bsa_jax.runtime import cache

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job's subprocesses inherit SIG_IGN
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # as do those under nohup
jax.config.update("jax_numpy_rank_promotion", "raise")
settings.register_profile("quick", max_examples=150, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_sessionfinish():
    gc.freeze()  # At exit, pytest runs a full collection, which takes seconds after thousands of compilations.


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """A temporary cache directory that all xdist workers share."""
    base = tmp_path_factory.getbasetemp()
    os.environ["BSA_CACHE"] = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache")
    cache.enable_compilation_cache()


@pytest.fixture(scope="session")
def shared():
    """The directory of the public test data. Skips the test if BSA_TEST_DATA is unset."""
    if not os.environ.get("BSA_TEST_DATA"):
        pytest.skip("set BSA_TEST_DATA to the directory with data/, reference/ and victim/")
    return Path(os.environ["BSA_TEST_DATA"])


@pytest.fixture(scope="session")
def downloads():
    """A marker for tests that download real checkpoints. Skips the test if BSA_TEST_DOWNLOADS is unset."""
    if not os.environ.get("BSA_TEST_DOWNLOADS"):
        pytest.skip("set BSA_TEST_DOWNLOADS=1 to download real checkpoints (about 4 GB)")


@pytest.fixture(autouse=True)
def xla_optimizations(request):
    """Enable XLA's optimizations, in this process and its subprocesses, for tests that use `downloads`."""

    def set_optimizations_disabled(value):
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(value)
        jax.config.update("jax_disable_most_optimizations", value)

    was_disabled = jax.config.read("jax_disable_most_optimizations")
    set_optimizations_disabled(was_disabled and "downloads" not in request.fixturenames)
    yield
    set_optimizations_disabled(was_disabled)


@pytest.fixture(scope="session")
def checkpoint_factory(tmp_path_factory):
    """A function that returns the directory of a cached tiny random checkpoint. See `tiny.write_model`."""
    checkpoints = {}

    def get_checkpoint(kind, **overrides):
        key = repr((kind, overrides))
        if key not in checkpoints:
            checkpoints[key] = tiny.write_model(tmp_path_factory.mktemp(kind), kind, **overrides)
        return checkpoints[key]

    return get_checkpoint


@pytest.fixture(scope="session")
def shallow_factory(checkpoint_factory):
    """`checkpoint_factory` with one layer instead of two, which compiles faster. It is not for tests of the network."""
    return functools.partial(checkpoint_factory, num_hidden_layers=1)


@pytest.fixture(scope="session")
def trained(shallow_factory, tmp_path_factory):
    """The directory of a tiny GPT-2 that is fine-tuned on `tiny.make_reviews`."""
    return train_on_reviews(shallow_factory, tmp_path_factory.mktemp("trained"))


@pytest.fixture(scope="session")
def model(trained):
    return bsa.load_classifier(trained)


@pytest.fixture(scope="session")
def defaults(shallow_factory):
    """Options for the default attack, with tiny auxiliary models."""
    return {
        "encoder": str(shallow_factory("bert", base=True)),
        "language_model": str(shallow_factory("bert", masked=True)),
    }


@pytest.fixture(scope="session")
def paper_options(shallow_factory):
    """Options for a short run of the paper's method."""
    return {
        "method": "paper",
        "encoder": str(shallow_factory("bert", base=True)),
        "stage_steps": 25,
        "constraints": "paper",
        "tokens_per_batch": 64,  # Each model then compiles one batch size instead of three.
    }


@pytest.fixture
def command(capsys):
    """A function that runs the `bsa` command in this process and returns a `CompletedProcess`."""

    def run(*arguments):
        capsys.readouterr()
        exit_code = main([str(argument) for argument in arguments])
        return subprocess.CompletedProcess(arguments, exit_code, *capsys.readouterr())

    return run


@pytest.fixture
def attack_arguments(trained, defaults):
    options = [part for name, value in defaults.items() for part in (f"--{name.replace('_', '-')}", str(value))]
    return ["attack", "--model", str(trained), *options]


@pytest.fixture
def process():
    """A function that starts the `bsa` command as a subprocess and returns its `Popen`."""

    def start(*arguments, **environment):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        argv = [sys.executable, "-m", "bsa_jax", *map(str, arguments)]
        return subprocess.Popen(argv, env=os.environ | environment, cwd=Path(__file__).parents[1], **pipes)

    return start
