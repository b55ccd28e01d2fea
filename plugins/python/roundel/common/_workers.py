"""Prepares the processes that a rank starts with `multiprocessing`, such as a loader's workers."""

import contextlib
import functools
import multiprocessing.util
import os
import signal
import sys
from collections.abc import Callable, Iterator
from multiprocessing import resource_tracker
from pathlib import Path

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


def _outlive_sigterm() -> None:
    _native.outlive_sigterm_with_parent_rank(launcher_process())


def _start_worker() -> _CallWhenUnpickled:
    """Sets up a worker. Returns an object that repeats the setup in this worker's own workers."""
    for hook in at_start:
        hook()
    _outlive_sigterm()
    _compat.after_data_loaders_signal_handlers(_outlive_sigterm)
    return _CallWhenUnpickled(_start_worker)


@contextlib.contextmanager
def _blocking_sigterm() -> Iterator[None]:
    """The fork server inherits this mask. If SIGTERM killed it, its workers would count as dead."""
    resource_tracker.ensure_running()  # Starting the tracker later would unblock SIGTERM.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@functools.cache
def prepare_workers() -> None:
    _compat.around_fork_server_start(_blocking_sigterm)
    multiprocessing.util.register_after_fork(_start_worker, lambda start: start())
    _compat.send_to_workers(_CallWhenUnpickled(_start_worker))
    # If the script imports mpi4py, a worker's MPI_Init would fail to reach the launcher.
    if _native.size() > 1:
        without_mpi = _CallWhenUnpickled(os.putenv, "MPI4PY_RC_INITIALIZE", "0")
    else:
        without_mpi = _CallWhenUnpickled(os.unsetenv, "PMI_FD")
    path = [*sys.path, str(Path(__file__).parents[2])]
    # The worker blocks SIGTERM only until it has its handler, since its children inherit the mask.
    while_importing = [
        _CallWhenUnpickled(signal.pthread_sigmask, signal.SIG_BLOCK, [signal.SIGTERM]),
        _CallWhenUnpickled(exec, "import sys; sys.path[:] = path", {"path": path}),
        _CallWhenUnpickled(_outlive_sigterm),
        _CallWhenUnpickled(signal.pthread_sigmask, signal.SIG_UNBLOCK, [signal.SIGTERM]),
    ]
    _compat.send_to_workers_first([without_mpi, *while_importing])
