"""Prepares the processes that a rank starts with `multiprocessing`, such as a loader's workers."""

import functools
import multiprocessing.util
import os
import signal
from collections.abc import Callable

from roundel import _native
from roundel.common import _compat
from roundel.common._preemption import catches_sigterm, launcher_process

at_start: list[Callable[[], object]] = []
"""Each worker calls these before its work."""


class _CallWhenUnpickled:
    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self._call


class _MaskSigterm(_CallWhenUnpickled):
    """Holds the signal back while a preemptible rank's worker imports the script."""

    def __init__(self, how: int) -> None:
        super().__init__(signal.pthread_sigmask, how, [signal.SIGTERM])

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return super().__reduce__() if catches_sigterm() else (tuple, ())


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
    _compat.send_to_workers([_CallWhenUnpickled(_start_worker), _MaskSigterm(signal.SIG_UNBLOCK)])
    # If the script imports mpi4py, a worker's MPI_Init would fail to reach the launcher.
    if _native.size() > 1:
        without_mpi = _CallWhenUnpickled(os.putenv, "MPI4PY_RC_INITIALIZE", "0")
    else:
        without_mpi = _CallWhenUnpickled(os.unsetenv, "PMI_FD")
    _compat.send_to_workers_first([_MaskSigterm(signal.SIG_BLOCK), without_mpi])
