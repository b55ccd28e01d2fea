"""The console scripts. They run the native programs that are installed inside the package."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from roundel import _native


def native_program(name: str) -> Path:
    return Path(_native.__file__).parent / "bin" / name


def _exec(program: str) -> NoReturn:
    # Python ignores these, and an ignored signal stays ignored across exec.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    os.execv(native_program(program), [program, *sys.argv[1:]])


def roundelrun() -> NoReturn:
    os.environ["ROUNDEL_INTERNAL_PYTHON"] = sys.executable  # For --check-build.
    _exec("roundelrun")


def horovodrun() -> NoReturn:
    sys.argv.insert(1, "--as-horovod")
    roundelrun()


def roundel_bench() -> NoReturn:
    _exec("roundel-bench")
