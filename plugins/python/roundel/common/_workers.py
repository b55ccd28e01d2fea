"""Prepares the processes that a rank starts with `multiprocessing`, such as a loader's workers."""

import functools
import multiprocessing.util
import os
from collections.abc import Callable

from roundel import _native
from roundel.common import _compat
from roundel.common._preemption import launcher_process

at_start: list[Callable[[], object]] = []
"""Each worker calls these before its work."""


class _CallWhenUnpickled:
    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self._call


def _start_worker() -> _CallWhenUnpickled:
    """Returns what makes this worker's own workers call it too."""
    for hook in at_start:
        hook()
    outlive = functools.partial(_native.outlive_sigterm_with_parent_rank, launcher_process())
    outlive()
    _compat.after_data_loaders_signal_handlers(outlive)
    return _CallWhenUnpickled(_start_worker)


@functools.cache
def prepare_workers() -> None:
    multiprocessing.util.register_after_fork(_start_worker, lambda start: start())
    _compat.send_to_workers(_CallWhenUnpickled(_start_worker))
    # If the script imports mpi4py, a worker's MPI_Init would fail to reach the launcher.
    if _native.size() > 1:
        _compat.send_to_workers_first(_CallWhenUnpickled(os.putenv, "MPI4PY_RC_INITIALIZE", "0"))
    else:
        _compat.send_to_workers_first(_CallWhenUnpickled(os.unsetenv, "PMI_FD"))
