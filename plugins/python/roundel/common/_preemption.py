"""Tells all ranks at the same step that one of them has got SIGTERM."""

import contextlib
import dataclasses
import os
import signal
import threading
from collections.abc import Callable
from pathlib import Path
from types import FrameType

from roundel import _native
from roundel.common._process_sets import ProcessSet, global_process_set, members_of, ranks_of

# roundelrun reads from this file which process gets SIGTERM first. It adds a word if the signal
# is for a job that cannot go on.
_FILE_VARIABLE = "ROUNDEL_INTERNAL_PREEMPTION_FILE"


@dataclasses.dataclass
class _PreemptionStatus:
    has_signal: bool = False
    is_told: bool = False
    """Whether `is_preempted` has returned True, so that the program may be saving."""


_progress = _PreemptionStatus()
_forking = threading.local()


def launcher_process() -> int:
    """Returns the ID of roundelrun's process that signals this rank, or 0."""
    path = os.environ.get(_FILE_VARIABLE, "/proc/0")
    return int(Path(path).parts[2])


def _job_is_ended() -> bool:
    try:
        return b"ended" in Path(os.environ[_FILE_VARIABLE]).read_bytes()
    except (KeyError, OSError):
        return False


@dataclasses.dataclass
class _Handler:
    """Notes SIGTERM, and then calls the handler that it has replaced."""

    previous: Callable[[int, FrameType | None], object] | int | None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        is_repeated, _progress.has_signal = _progress.has_signal, True
        is_ended = _job_is_ended()
        if callable(self.previous):
            if not (is_ended and is_repeated):
                self.previous(number, frame)
        elif is_ended and self._replaces_death() and not _progress.is_told:
            self.remove()
            signal.raise_signal(number)

    def _replaces_death(self) -> bool:
        # If the program's own handler has called this one, that handler decides.
        return self.previous == signal.SIG_DFL and signal.getsignal(signal.SIGTERM) is self

    def remove(self) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if self.previous is None else self.previous)


def _catch_sigterm() -> None:
    # Each call looks, since the program may have set a handler of its own since the last.
    current = signal.getsignal(signal.SIGTERM)
    if isinstance(current, _Handler):
        return
    if threading.current_thread() is not threading.main_thread():
        raise ValueError(
            "is_preempted() can catch SIGTERM only from the main thread: call it there first"
        )
    signal.signal(signal.SIGTERM, _Handler(current))
    _native.mark_rank_as_preemptible()
    with contextlib.suppress(KeyError, OSError), open(os.environ[_FILE_VARIABLE], "r+") as file:
        file.write(f"{os.getpid()} ")


def _before_fork() -> None:
    # Block SIGTERM during the fork. The child would lose one that came before it has removed our
    # handler.
    _forking.has_blocked = isinstance(
        signal.getsignal(signal.SIGTERM), _Handler
    ) and signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _after_fork() -> None:
    if getattr(_forking, "has_blocked", False):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _after_fork_in_child() -> None:
    if isinstance(current := signal.getsignal(signal.SIGTERM), _Handler):
        current.remove()
    _after_fork()


def is_preempted(process_set: ProcessSet = global_process_set) -> bool:
    """Returns whether any rank has got SIGTERM. It is a collective: call it once in each step.

    All ranks get True in the same call, and in every later one. They should then save a checkpoint
    and exit. From the first call on, SIGTERM no longer kills the process; a handler that the
    program has set with `signal.signal` still runs. Call it from plain Python, since a function
    that is compiled or traced would keep the first answer.

    Args:
        process_set: The ranks that take part.

    Returns:
        The same answer on all of those ranks.

    Raises:
        ValueError: `init()` has not been called, or the first call is not on the main thread.
        HorovodInternalError: A rank has failed.
    """
    _native.size()  # Before init() this raises, and SIGTERM stays as it is.
    members = members_of(ranks_of(process_set))
    _catch_sigterm()
    own = _progress.has_signal or _progress.is_told
    if not _native.maxima([int(own)], "roundel.is_preempted", members)[0]:
        return False
    _progress.is_told = True
    return True


# A forked worker never calls is_preempted(), and its parent ends it with SIGTERM.
os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
)
