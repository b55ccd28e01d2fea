"""Collectives on any object that cloudpickle can save."""

import operator
import pickle
from collections.abc import Callable
from typing import TypeVar

import cloudpickle

from roundel import _native
from roundel.common._process_sets import ProcessSet, Ranks, global_process_set, members_of, ranks_of
from roundel.common._totals import note_gathered
from roundel.common.exceptions import HorovodInternalError

_SAVED, _FAILED = b"+", b"-"
T = TypeVar("T")


def _exchange(save: Callable[[], bytes], name: str | None, ranks: Ranks) -> dict[int, bytes]:
    """Allgathers what `save` returns. If it raises on one rank, all ranks raise."""
    try:
        mine, failure = _SAVED + save(), None
    except Exception as error:
        mine, failure = _FAILED + repr(error).encode(errors="replace"), error
    by_rank = _native.exchange(mine, name, members_of(ranks))
    if failure is not None:
        raise failure
    for rank, theirs in by_rank.items():
        if theirs.startswith(_FAILED):
            raise HorovodInternalError(
                f"rank {rank} cannot pickle its object: {theirs[1:].decode()}"
            )
    return {rank: theirs[1:] for rank, theirs in by_rank.items()}


def broadcast_bytes(
    save: Callable[[], bytes], root_rank: int, name: str | None, ranks: Ranks
) -> bytes:
    """Returns what `save` returns on the root. The other ranks do not call it."""
    root = operator.index(root_rank)
    if root not in (ranks or range(_native.size())):
        among = list(ranks) if ranks else f"0 to {_native.size() - 1}"
        raise ValueError(f"root_rank {root} is not among ranks {among}")
    claim = b"%d " % root
    by_rank = _exchange(lambda: claim + (save() if _native.rank() == root else b""), name, ranks)
    roots = {rank: int(theirs[: theirs.index(b" ")]) for rank, theirs in by_rank.items()}
    if len(set(roots.values())) > 1:
        raise HorovodInternalError(
            f"Mismatched broadcast of an object: the roots by rank are {roots}"
        )
    if root not in by_rank:
        raise HorovodInternalError(
            f"an object cannot be broadcast: its root, rank {root}, has joined"
        )
    return by_rank[root][len(claim) :]


def broadcast_object(
    obj: T,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> T:
    """Sends a Python object from one rank to all.

    Args:
        obj: Anything that cloudpickle can save.
        root_rank: The rank to copy from, numbered within the whole job.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        process_set: The ranks that take part.

    Returns:
        The root's object: itself on the root, and a copy elsewhere.

    Raises:
        ValueError: An argument is invalid.
        HorovodInternalError: The ranks disagree, or one has failed.
    """
    saved = broadcast_bytes(lambda: cloudpickle.dumps(obj), root_rank, name, ranks_of(process_set))
    return obj if _native.rank() == root_rank else pickle.loads(saved)


def allgather_object(
    obj: T, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[T]:
    """Collects a Python object from each rank.

    Args:
        obj: Anything that cloudpickle can save.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        process_set: The ranks that take part.

    Returns:
        Copies of all ranks' objects, in rank order.

    Raises:
        HorovodInternalError: The ranks disagree, or one has failed.
    """
    by_rank = _exchange(lambda: cloudpickle.dumps(obj), name, ranks_of(process_set))
    if not str(name).startswith("roundel."):
        note_gathered(obj)
    return [pickle.loads(saved) for saved in by_rank.values()]
