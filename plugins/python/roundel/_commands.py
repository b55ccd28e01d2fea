"""Puts the native programs, which lie inside the package beside libroundel, on the PATH."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from roundel import _native


def _become(program: str) -> NoReturn:
    # Python ignores these, and an ignored signal stays ignored across exec.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    path = Path(_native.__file__).parent / "bin" / program
    os.execv(path, [program, *sys.argv[1:]])


def roundelrun() -> NoReturn:
    _become("roundelrun")


def roundel_bench() -> NoReturn:
    _become("roundel-bench")
