"""Starts jobs that always end: by themselves, or at a deadline."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent
ROUNDELRUN = str(BIN / "roundelrun")
DEADLINE = 240


@contextlib.contextmanager
def started(*command, **environment):
    process = subprocess.Popen(
        [str(word) for word in command],
        env=os.environ | {"OMP_NUM_THREADS": "1"} | environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        # Hydra's proxies end their ranks when mpiexec is gone.
        if process.poll() is None:
            process.send_signal(signal.SIGKILL)
        process.wait()


def run(*command, **environment):
    """Returns the exit status, and both output streams as one."""
    with started(*command, **environment) as process:
        output, _ = process.communicate(timeout=DEADLINE)
    return process.returncode, output


def succeed(*command, **environment):
    status, output = run(*command, **environment)
    assert status == 0, output
    return output


def python(ranks, code):
    return [ROUNDELRUN, "-np", ranks, sys.executable, "-c", textwrap.dedent(code)]


def mpiexec():
    """The one that Roundel was built with."""
    cache = (ROOT / "build/release/CMakeCache.txt").read_text()
    return cache.split("MPIEXEC_EXECUTABLE:FILEPATH=")[1].splitlines()[0]
