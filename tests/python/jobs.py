"""Starts jobs that always end: by themselves, or at a deadline."""

import contextlib
import os
import re
import select
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent
# The installed command, unless the launcher is being tested under the sanitizers.
ROUNDELRUN = os.environ.get("TEST_ROUNDELRUN") or str(BIN / "roundelrun")
WITH_TENSORFLOW = ROOT / "build/tensorflow/bin/python"
DEADLINE = 120
STARTUP = str(ROOT / "tests/python/startup")
SETTINGS = {
    "OMP_NUM_THREADS": "1",
    # Jobs that run pytest need no plugin.
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    # The tests' programs take longer to compile than to run. XLA's own passes all stay on.
    "XLA_FLAGS": "--xla_backend_optimization_level=0",
    "JAX_COMPILATION_CACHE_DIR": str(ROOT / "build/jax-cache"),
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
}

# If the tests run under nohup, their jobs must not inherit that.
signal.signal(signal.SIGHUP, signal.SIG_DFL)

# The shared layer alone, which spares a job the import of PyTorch.
WITHOUT_TORCH = """
import os, signal, sys, time
from roundel import _native
from roundel.common._diagnostics import start_timeline, stop_timeline
from roundel.common._lifecycle import init, rank, shutdown, size
from roundel.common._objects import allgather_object
def barrier(name=None):
    _native.synchronize(_native.barrier(name, None))
"""


def in_matrix(*values, **options):
    return pytest.param(*values, marks=pytest.mark.matrix, **options)


@contextlib.contextmanager
def started(*command, **environment):
    path = [environment.pop("PYTHONPATH", None), STARTUP, os.environ.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, path))
    process = subprocess.Popen(
        [str(word) for word in command],
        env=os.environ | SETTINGS | environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        # The ranks end when their launcher is gone.
        if process.poll() is None:
            process.send_signal(signal.SIGKILL)
        process.wait()


def read_until(process, text):
    """Reads the process's output, and at least something, until it has held the text."""
    seen, end = b"", time.monotonic() + DEADLINE
    while not seen or text.encode() not in seen:
        assert select.select([process.stdout], [], [], max(end - time.monotonic(), 0))[0], seen
        piece = os.read(process.stdout.fileno(), 65536)
        assert piece, seen.decode()
        seen += piece
    return seen.decode()


def run(*command, deadline=DEADLINE, **environment):
    """Returns the exit status, and both output streams as one."""
    with started(*command, **environment) as process:
        output, _ = process.communicate(timeout=deadline)
    return process.returncode, output


def succeed(*command, **environment):
    status, output = run(*command, **environment)
    assert status == 0, output
    return output


def run_suite(ranks, python, arguments, **environment):
    """`python` is the command that starts an interpreter on each rank."""
    runner = ["-m", "pytest", "-xq", "-p", "no:cacheprovider"]
    deadline = 1800 if os.environ.get("TEST_MATRIX") else 900  # The suites are then longer.
    output = succeed(
        *python, *runner, *arguments, deadline=deadline, EXPECTED_RANKS=str(ranks), **environment
    )
    assert len(re.findall(r"\d+ passed", output)) == ranks, output


def python(ranks, code, *flags):
    launcher = [ROUNDELRUN, "-np", ranks, "--no-prefix", *flags]
    return [*launcher, sys.executable, "-c", textwrap.dedent(code)]


def bare(ranks, code, *flags):
    return python(ranks, WITHOUT_TORCH + textwrap.dedent(code), *flags)


def alone(code):
    """The command for one process, with no launcher."""
    return [sys.executable, "-c", WITHOUT_TORCH + textwrap.dedent(code)]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks, *flags):
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        ranks,
        *address,
        *flags,
    ]


def bare_on_two_hosts(code):
    """Three ranks under plain mpiexec."""
    return [*on_two_hosts(), *alone(code)]


def on_two_hosts():
    # Hydra takes each loopback address for a host of its own.
    hosts = ["-launcher", "fork", "-localhost", "127.0.0.1", "-hosts", "127.0.0.2:2,127.0.0.3:1"]
    return [mpiexec(), *hosts, "-n", 3]


def built_with(pattern):
    cache = (ROOT / "build/release/CMakeCache.txt").read_text()
    return re.search(rf"^{pattern}:\w+=(.*)", cache, re.MULTILINE)[1]


def mpiexec():
    return built_with("MPIEXEC_EXECUTABLE")


def libmpi():
    return built_with("MPI_mpi(?:ch)?_LIBRARY")
