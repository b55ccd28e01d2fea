"""Prepares the processes that a rank starts through `multiprocessing`, such as a loader's workers.

`multiprocessing` has no public hook for a spawned process, so this adds to the data that it sends.
"""

import functools
import multiprocessing.spawn
import multiprocessing.util
import os
import sys
from collections.abc import Callable

from roundel import _native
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
    # A DataLoader, which serves other frameworks too, sets a handler of its own after this.
    if handling := sys.modules.get("torch.utils.data._utils.signal_handling"):
        name = "_set_worker_signal_handlers"
        set_handlers = getattr(handling, name, lambda: None)
        setattr(handling, name, lambda: (set_handlers(), outlive()))
    return _CallWhenUnpickled(_start_worker)


@functools.cache
def prepare_workers() -> None:
    multiprocessing.util.register_after_fork(_start_worker, lambda start: start())
    # A spawned worker gets this after it has imported the script again.
    inherited = vars(multiprocessing.current_process())["_config"]
    inherited["roundel"] = _CallWhenUnpickled(_start_worker)
    # And this before. If the script imports mpi4py, MPI_Init would fail to reach the launcher.
    if _native.size() > 1:
        _call_before_import(_CallWhenUnpickled(os.putenv, "MPI4PY_RC_INITIALIZE", "0"))
    else:
        _call_before_import(_CallWhenUnpickled(os.unsetenv, "PMI_FD"))


def _call_before_import(call: _CallWhenUnpickled) -> None:
    get_data = multiprocessing.spawn.get_preparation_data
    vars(multiprocessing.spawn)["get_preparation_data"] = lambda name: (
        get_data(name) | {"roundel": call}
    )
