"""Collectives on Python objects. They run at once, and add nothing to a graph."""

import functools
from collections.abc import Callable
from typing import TypeVar

from roundel.common import _objects
from roundel.common._process_sets import ProcessSet, global_process_set
from roundel.tensorflow._errors import as_op_errors

T = TypeVar("T")


def broadcast_object(
    obj: T,
    root_rank: int = 0,
    session: object = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> T:
    """Sends a Python object from one rank to all.

    Args:
        obj: Anything that cloudpickle can save.
        root_rank: The rank to copy from, numbered within the whole job.
        session: Has no effect.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        process_set: The ranks that take part.

    Returns:
        The root's object: itself on the root, and a copy elsewhere.

    Raises:
        ValueError: An argument is invalid.
        HorovodInternalError: The ranks disagree, or one has failed.
    """
    with as_op_errors():
        return _objects.broadcast_object(obj, root_rank, name, process_set)


def broadcast_object_fn(
    root_rank: int = 0,
    session: object = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[[T], T]:
    """Binds the arguments of `broadcast_object`.

    Args:
        root_rank: The rank to copy from, numbered within the whole job.
        session: Has no effect.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        process_set: The ranks that take part.

    Returns:
        A function that takes an object, and returns the root's.
    """
    return functools.partial(
        broadcast_object, root_rank=root_rank, name=name, process_set=process_set
    )


def allgather_object(
    obj: T,
    session: object = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[T]:
    """Collects a Python object from each rank.

    Args:
        obj: Anything that cloudpickle can save.
        session: Has no effect.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        process_set: The ranks that take part.

    Returns:
        Copies of all ranks' objects, in rank order.

    Raises:
        HorovodInternalError: The ranks disagree, or one has failed.
    """
    with as_op_errors():
        return _objects.allgather_object(obj, name, process_set)
