"""Horovod's registry of process sets. The engine has none: it identifies a set by its ranks."""

from __future__ import annotations

import functools
import itertools
import operator
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Final, TypeAlias, TypeGuard

from roundel import _native
from roundel.common.exceptions import HorovodInternalError

if TYPE_CHECKING:
    from mpi4py import MPI

Ranks: TypeAlias = tuple[int, ...]
"""A set's ranks in ascending order. An empty tuple stands for all ranks."""


def is_communicator(value: object) -> TypeGuard[MPI.Comm]:
    return hasattr(value, "py2f") and hasattr(value, "Get_group")


def to_ranks(value: Any, what: str) -> list[int]:
    try:
        return [operator.index(rank) for rank in value]
    except TypeError:
        raise TypeError(
            f"{what} must be a list of ranks or an mpi4py communicator, not {value!r}"
        ) from None


@functools.lru_cache(maxsize=1024)
def members_of(ranks: Ranks) -> _native.Members | None:
    return _native.Members(ranks) if ranks else None


class ProcessSet:
    """A subset of the ranks, for collectives among them alone.

    Register it with `init(process_sets=[...])` or `add_process_set`.

    Args:
        ranks_or_comm: The ranks, or an mpi4py communicator.

    Raises:
        TypeError: The argument is neither.
    """

    def __init__(self, ranks_or_comm: Iterable[int] | MPI.Comm) -> None:
        self.process_set_id: int | None = None
        self.mpi_comm: MPI.Comm | None = ranks_or_comm if is_communicator(ranks_or_comm) else None
        self.ranks: list[int] = []
        if self.mpi_comm is None:
            self.ranks = sorted(to_ranks(ranks_or_comm, "a process set"))
        self._engine_ranks: Ranks | None = None
        self._position: int | None = None

    def size(self) -> int | None:
        """Returns the number of ranks in the set, or None if it is not registered."""
        return None if self.process_set_id is None else len(self.ranks)

    def rank(self) -> int | None:
        """Returns this rank's position in the set, or None if the set is not registered.

        Raises:
            ValueError: This rank is not in the set.
        """
        if self.process_set_id is not None and self._position is None:
            raise ValueError(f"rank {registry._rank} is not in {self}")
        return self._position

    def included(self) -> bool:
        """Returns whether this rank is in the set."""
        return (
            _native.rank() in self.ranks
            if self.process_set_id is None
            else self._position is not None
        )

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks})"


global_process_set: Final = ProcessSet([])
"""All ranks of the job. It is the default `process_set`."""


def ranks_of(process_set: ProcessSet) -> Ranks:
    if process_set is global_process_set:
        return ()
    if not isinstance(process_set, ProcessSet):
        raise TypeError(f"process_set must be a ProcessSet, not {process_set!r}")
    if process_set._engine_ranks is None:
        raise ValueError(f"{process_set} is not registered: all ranks must call add_process_set")
    return process_set._engine_ranks


def place_in(ranks: Ranks) -> tuple[int, int]:
    """Returns this rank's position among the ranks, and how many they are."""
    own = _native.rank()
    if ranks and own not in ranks:
        raise ValueError(f"rank {own} is not in the process set of ranks {list(ranks)}")
    return (ranks.index(own), len(ranks)) if ranks else (own, _native.size())


def share_of(rows: int, ranks: Ranks) -> int:
    """Returns how many of the rows a reducescatter gives this rank. `rows` may be symbolic."""
    position, members = place_in(ranks)
    return (rows + members - 1 - position) // members


class _Registry:
    def __init__(self) -> None:
        self.sets: dict[int, ProcessSet] = {}
        self._rank, self._ids = 0, itertools.count()
        self._comm: MPI.Comm | None = None
        self._chosen: list[int] = []
        self.job = ""
        """Identifies this job, since the launcher's processes may have formed several."""

    def open(self, comm: MPI.Comm | None, chosen: list[int]) -> None:
        """Starts the registry for a job. `comm` and `chosen` say which processes form the job."""
        self._comm, self._chosen = comm, chosen
        self.job = str(
            chosen if comm is None else _native.maxima([os.getpid()], "roundel.job", None)
        )
        self.start(_native.rank(), _native.size())

    def start(self, rank: int, size: int) -> None:
        self._rank, self._ids = rank, itertools.count()
        global_process_set.ranks = list(range(size))
        self.enter(global_process_set)

    def close(self) -> None:
        for process_set in list(self.sets.values()):
            self.drop(process_set)

    def add(self, process_set: ProcessSet) -> None:
        if process_set.mpi_comm is not None:
            process_set.ranks = self._translate(process_set.mpi_comm)
        else:
            _require_agreement(f"adds {process_set.ranks}")
        ranks = process_set.ranks
        if not ranks or len(set(ranks)) < len(ranks) or ranks[0] < 0 or ranks[-1] >= _native.size():
            raise ValueError(
                f"a process set needs distinct ranks from 0 to {_native.size() - 1}, not {ranks}"
            )
        for other in self.sets.values():
            if other.ranks == ranks:
                raise ValueError(f"a process set with these ranks exists already: {other}")
        self.enter(process_set)

    def drop(self, process_set: ProcessSet) -> None:
        self.sets = {key: other for key, other in self.sets.items() if other is not process_set}
        process_set.process_set_id = process_set._engine_ranks = process_set._position = None

    def enter(self, process_set: ProcessSet) -> None:
        ranks, own = process_set.ranks, self._rank
        process_set.process_set_id = next(self._ids)
        process_set._engine_ranks = tuple(ranks)
        process_set._position = ranks.index(own) if own in ranks else None
        self.sets[process_set.process_set_id] = process_set

    def _translate(self, comm: MPI.Comm) -> list[int]:
        """Returns the communicator's members as ranks of the job.

        The ranks are not compared, since after a split each passes a different communicator.
        """
        from mpi4py import MPI

        job = (MPI.COMM_WORLD if self._comm is None else self._comm).Get_group()
        job = job.Incl(self._chosen) if self._chosen else job
        group = comm.Get_group()
        return sorted(MPI.Group.Translate_ranks(group, list(range(group.Get_size())), job))


registry: Final = _Registry()


def _require_agreement(action: str) -> None:
    actions = _native.exchange(action.encode(), "roundel.process_sets", None)
    first, usual = next(iter(actions.items()))
    for rank, theirs in actions.items():
        if theirs != usual:
            raise HorovodInternalError(
                f"Mismatched process sets: rank {first} {usual.decode()}, "
                f"but rank {rank} {theirs.decode()}"
            )


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Registers a process set. All ranks must add the same sets in the same order.

    Args:
        process_set: A `ProcessSet`, or its ranks.

    Returns:
        The registered set.

    Raises:
        ValueError: The ranks are not distinct ranks of the job, or such a set exists already.
        HorovodInternalError: The ranks add different sets.
    """
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    registry.add(process_set)
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Unregisters a process set. All ranks must call it. Its pending operations go on.

    Args:
        process_set: The set to remove.

    Returns:
        False for the global set or one that is not registered, and otherwise True.

    Raises:
        TypeError: The argument is not a `ProcessSet`.
        HorovodInternalError: The ranks remove different sets.
    """
    if not isinstance(process_set, ProcessSet):
        raise TypeError(f"process_set must be a ProcessSet, not {process_set!r}")
    if not process_set.process_set_id:
        return False
    if process_set.mpi_comm is None:
        _require_agreement(f"removes {process_set.ranks}")
    registry.drop(process_set)
    return True
