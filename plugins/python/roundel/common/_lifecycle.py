"""Starting and stopping the engine, and this rank's place in the job."""

import atexit
import contextlib
import signal
import threading
from collections.abc import Iterator

from roundel import _native


@contextlib.contextmanager
def _fatal_interrupts() -> Iterator[None]:
    """MPI cannot be left halfway through starting, so Ctrl-C ends the process meanwhile."""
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


def init(comm: object = None, process_sets: object = None) -> None:
    """Starts the engine. Every rank must call it; further calls do nothing.

    Without a launcher the job has one rank. Settings are read from the environment here.
    """
    if comm is not None and comm != []:
        raise NotImplementedError("init(comm=...) is not supported: all ranks of a job take part")
    if process_sets:
        raise NotImplementedError("init(process_sets=...) is not supported")
    with _fatal_interrupts():
        _native.init()


def shutdown() -> None:
    """Ends the engines of all ranks, whose unmatched operations fail. Also runs at exit."""
    _native.shutdown()


def is_initialized() -> bool:
    """Whether init() has been called, and shutdown() has not been since."""
    return _native.is_initialized()


def rank() -> int:
    """This process's number in the job, from 0."""
    return _native.rank()


def size() -> int:
    """The number of ranks in the job."""
    return _native.size()


def local_rank() -> int:
    """This process's number among the ranks of its host."""
    return _native.local_rank()


def local_size() -> int:
    """The number of ranks on this host."""
    return _native.local_size()


def cross_rank() -> int:
    """This process's number among the ranks that have its local rank, one on each host."""
    return _native.cross_rank()


def cross_size() -> int:
    """The number of hosts that have a rank with this local rank."""
    return _native.cross_size()


# The engine must stop before the interpreter frees the tensors that it works on.
atexit.register(shutdown)
