"""Starting and stopping the engine, and this rank's place in the job."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import functools
import multiprocessing.util
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING

from roundel import _native
from roundel.common._compat import before_threads_are_joined
from roundel.common._process_sets import (
    ProcessSet,
    add_process_set,
    global_process_set,
    is_communicator,
    registry,
    to_ranks,
)
from roundel.common._rendezvous import find_rendezvous
from roundel.common._workers import at_start, prepare_workers

if TYPE_CHECKING:
    from mpi4py import MPI


@dataclasses.dataclass
class Settings:
    """What the adapters and `init()` tell each other."""

    verify_every: int = 0
    world_size: str | None = None
    before_early_exit: Callable[[], None] | None = None
    """See `allow_early_exit`."""


settings = Settings()
_transition = threading.Lock()
# Cached, since a compiler that traces Python cannot look into the native module.
_place: dict[str, int] = {}
_last_waits: list[Callable[[], None]] = []
at_init: list[Callable[[], None]] = []
"""`init()` calls these, so that adapters can patch libraries that were imported after them."""


def _take_parents_place() -> bool:
    """Gives a child process, such as a data loader's worker, its parent's rank and size."""
    if place := _native.parent_place():
        _place.update(place)
        if not registry.sets:  # A forked child has inherited the rank's process sets.
            registry.start(place["rank"], place["size"])
    return bool(place)


_take_parents_place()
# A fork server may have imported this module before the rank's init().
at_start.append(_take_parents_place)


def before_shutdown(wait: Callable[[], None]) -> Callable[[], None]:
    """Registers a function that ends an adapter's use of the engine, such as a last wait."""
    _last_waits.append(wait)
    return wait


@contextlib.contextmanager
def _fatal_interrupts() -> Iterator[None]:
    """Lets Ctrl-C end the process in a native call that cannot be abandoned halfway."""
    swap = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    if swap:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        if swap:
            signal.signal(signal.SIGINT, signal.default_int_handler)


@functools.cache
def _shut_down_in_finalize(mpi: ModuleType) -> None:
    """Has a script's own `MPI.Finalize()` call `shutdown`, as the check at exit needs that.

    MPI deletes the attributes of COMM_SELF newest first, so this runs before the engine's.
    """
    mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=lambda *_: shutdown()), None)


def _require_same_world() -> None:
    world_size = os.environ.get("WORLD_SIZE")
    if _native.size() == 1 and world_size not in (None, "1", settings.world_size):
        raise ValueError(
            f"WORLD_SIZE is now {world_size}, but an earlier init() has started this process as a "
            "job of one rank, so it would train alone: call init() only after the variables are set"
        )


def init(
    comm: MPI.Comm | Iterable[int] | None = None,
    process_sets: Iterable[ProcessSet] | str | None = None,
) -> None:
    """Starts the engine. Every rank must call it; further calls do nothing.

    Without a launcher the job has one rank. Settings are read from the environment here. In a child
    process of a rank it starts nothing: the child has that rank's place, and cannot communicate.

    Args:
        comm: Makes a job of only some processes: a list of the launcher's ranks, or an mpi4py
            communicator.
        process_sets: Process sets to register. "dynamic" is accepted and has no effect.

    Raises:
        TypeError: `comm` is of another type.
        ValueError: An argument or a setting is invalid.
        HorovodInternalError: A rank has not come in time, or MPI is missing.
    """
    start(find_rendezvous, comm, process_sets)


def start(
    rendezvous: Callable[[], _native.Rendezvous | None],
    comm: MPI.Comm | Iterable[int] | None = None,
    process_sets: Iterable[ProcessSet] | str | None = None,
) -> None:
    communicator = comm if is_communicator(comm) else None
    chosen = [] if comm is None or communicator is not None else to_ranks(comm, "comm")
    if isinstance(process_sets, str) and process_sets != "dynamic":
        raise ValueError(f"process_sets must be a list or 'dynamic', not {process_sets!r}")
    sets = [] if process_sets is None or isinstance(process_sets, str) else list(process_sets)
    for hook in at_init:
        hook()
    with _transition:
        if _native.is_initialized() and registry.sets:
            _require_same_world()
            return
        if _take_parents_place():
            for process_set in sets:
                if process_set.process_set_id is None and process_set.ranks:
                    registry.enter(process_set)
            return
        offered = rendezvous()
        with _fatal_interrupts():
            _native.init(chosen, None if communicator is None else communicator.py2f(), offered)
        os.environ.update(_native.variables_for_children())
        prepare_workers()
        settings.world_size = os.environ.get("WORLD_SIZE")
        # A process that multiprocessing has forked exits without running atexit's handlers.
        if multiprocessing.parent_process() is not None:
            multiprocessing.util.Finalize(None, _shut_down_at_exit, exitpriority=0)
        if (mpi := sys.modules.get("mpi4py.MPI")) is not None and mpi.Is_initialized():
            _shut_down_in_finalize(mpi)
        queries = ("rank", "size", "local_rank", "local_size", "cross_rank", "cross_size")
        _place.update({query: getattr(_native, query)() for query in queries})
        settings.verify_every = _native.verify_every()
        registry.open(communicator, chosen)
        for process_set in sets:
            if process_set is not global_process_set:
                add_process_set(process_set)


def shutdown() -> None:
    """Stops the engines of all ranks. Their pending operations fail. It also runs at exit."""
    for wait in _last_waits:
        wait()
    registry.close()
    _place.clear()
    _native.shutdown("")


@functools.cache
def allow_early_exit(before: Callable[[], None]) -> None:
    """Lets this rank exit before the others. It calls `before`, and serves them until they exit."""
    settings.before_early_exit = before
    exit_at_once, rank_process = os._exit, os.getpid()

    def exit_in_order(status: int) -> None:
        if os.getpid() != rank_process:
            exit_at_once(status)
        try:
            if status == 0 and _native.is_initialized():
                _leave_job()
            if not _native.is_initialized():
                with _fatal_interrupts():
                    _native.stop_and_exit(status)
        except BaseException:  # The program expects `os._exit` to end the process.
            status = status or 1
            traceback.print_exc()
        finally:
            exit_at_once(status)

    # `os._exit` runs no exit handlers, and every process forked by multiprocessing ends with it.
    vars(os)["_exit"] = exit_in_order


def _leave_job() -> None:
    for wait in _last_waits:
        wait()
    if settings.before_early_exit is None:
        return _native.shutdown("")
    settings.before_early_exit()
    # The wait for the others depends on the exit status, which only the C exit handler knows.
    return _native.serve_others_at_exit()


def _fatal_error() -> BaseException | None:
    """Returns the exception that is ending the process, or None.

    In a multiprocessing child the exception is still being raised, and spawn wraps it in
    SystemExit.
    """
    if hasattr(sys, "ps1"):
        return None
    error = getattr(sys, "last_value", sys.exc_info()[1])
    if isinstance(error, SystemExit):
        return error.__context__ if error.code else None
    return error


def _shut_down_at_exit() -> None:
    if (error := _fatal_error()) is None:
        return _leave_job()
    text = f"{type(error).__name__}: {error}"
    first_line = text.splitlines()[0]
    # A first line that ends in a colon introduces the details, such as which rank is waiting.
    summary = text if first_line.rstrip().endswith(":") else first_line
    if len(summary) > 500:
        summary = f"{summary[:500]}..."
    return _native.shutdown(f"raised {summary}".encode(errors="replace").decode())


def _shut_down_if_raised() -> None:
    if hasattr(sys, "last_value"):
        _shut_down_at_exit()


def is_initialized() -> bool:
    """Returns whether `init()` has been called, and `shutdown()` has not been since."""
    return _native.is_initialized() or bool(_place)


def rank() -> int:
    """Returns this process's number in the job, from 0.

    Raises:
        ValueError: `init()` has not been called.
    """
    return _place["rank"] if _place else _native.rank()


def size() -> int:
    """Returns the number of ranks in the job.

    Raises:
        ValueError: `init()` has not been called.
    """
    return _place["size"] if _place else _native.size()


def local_rank() -> int:
    """Returns this process's number among the ranks of its host.

    Raises:
        ValueError: `init()` has not been called.
    """
    return _place["local_rank"] if _place else _native.local_rank()


def local_size() -> int:
    """Returns the number of ranks on this host.

    Raises:
        ValueError: `init()` has not been called.
    """
    return _place["local_size"] if _place else _native.local_size()


def cross_rank() -> int:
    """Returns this process's number among the ranks that have its local rank, one on each host.

    Raises:
        ValueError: `init()` has not been called.
    """
    return _place["cross_rank"] if _place else _native.cross_rank()


def cross_size() -> int:
    """Returns the number of hosts that have a rank with this local rank.

    Raises:
        ValueError: `init()` has not been called.
    """
    return _place["cross_size"] if _place else _native.cross_size()


def is_homogeneous() -> bool:
    """Returns whether all hosts have equally many ranks.

    Raises:
        ValueError: `init()` has not been called.
    """
    return _native.is_homogeneous()


# The engine must stop before the interpreter frees the tensors that it works on.
atexit.register(_shut_down_at_exit)
before_threads_are_joined(_shut_down_if_raised)
