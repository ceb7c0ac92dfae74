"""Runs a function in a process that is forked from a server, which has already spent the seconds of importing JAX.

Each process imports the module of its function, so that module must not import `tiny` or `helpers`, which load PyTorch.
"""

import atexit
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import textwrap
from pathlib import Path

import jax

from bsa_jax.cli.main import main

TIMEOUT_SECONDS = 600
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.fork_server"])


class ForkedProcess:
    """Calls `function(*arguments, **options)` on `device_count` CPU devices. Its result is the exit code."""

    def __init__(self, function, *arguments, device_count=1, **options):
        self._directory = tempfile.TemporaryDirectory()
        self._output_path = Path(self._directory.name, "output")
        inputs = dict(os.environ), self._output_path, device_count, function, arguments, options
        self._process = _CONTEXT.Process(target=_call_function, args=inputs, daemon=True)
        self._process.start()

    @property
    def output(self):
        """Standard output and standard error so far."""
        return self._output_path.read_text() if self._output_path.exists() else ""

    @property
    def is_running(self):
        return self._process.is_alive()

    def send_signal(self, signal_number):
        if self.is_running:
            os.kill(self._process.pid, signal_number)

    def kill(self):
        self._process.kill()
        self._process.join()

    def assert_exit_code(self, expected=0):
        """Wait for the process, and kill it after `TIMEOUT_SECONDS`. A signal gives its negative number."""
        self._process.join(TIMEOUT_SECONDS)
        exit_code = self._process.exitcode
        self.kill()
        assert exit_code == expected, f"exit code {exit_code}: {self.output}"


def _call_function(environment, output_path, device_count, function, arguments, options):
    os.environ.update(environment)
    with output_path.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", device_count)
    exit_code = function(*arguments, **options)
    atexit._run_exitfuncs()  # multiprocessing skips them, and JAX disconnects from the other hosts in one
    sys.exit(exit_code)


def run_command(*arguments, **options):
    """Run the `bsa` command with `arguments`, and with one flag for each of `options`."""
    flags = [part for name, value in options.items() for part in (f"--{name.replace('_', '-')}", value)]
    return main([str(argument) for argument in (*arguments, *flags)])


def run_script(source, device_count):
    """Execute the indented Python `source` on `device_count` CPU devices, and return its output. It must not raise."""
    child = ForkedProcess(exec, textwrap.dedent(source), {}, device_count=device_count)
    child.assert_exit_code(0)
    return child.output


def start_hosts(host_count, function, *arguments, **options):
    """Start `host_count` processes, whose `function` also gets the options of a cluster on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        options |= {"coordinator": f"127.0.0.1:{server.getsockname()[1]}", "processes": host_count}
    return [ForkedProcess(_run_host, function, *arguments, process_id=index, **options) for index in range(host_count)]


def _run_host(function, *arguments, **options):
    # With its device ids also given, JAX does not look for a cluster manager.
    os.environ.update(JAX_COORDINATOR_BIND_ADDRESS=options["coordinator"], JAX_LOCAL_DEVICE_IDS="0")
    return function(*arguments, **options)


def kill_this_process():
    os.kill(os.getpid(), signal.SIGKILL)
