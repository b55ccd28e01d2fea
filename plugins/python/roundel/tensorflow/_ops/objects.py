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
    """Returns the root's object: itself on the root, and a copy elsewhere."""
    with as_op_errors():
        return _objects.broadcast_object(obj, root_rank, name, process_set)


def broadcast_object_fn(
    root_rank: int = 0,
    session: object = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[[T], T]:
    return functools.partial(
        broadcast_object, root_rank=root_rank, name=name, process_set=process_set
    )


def allgather_object(
    obj: T,
    session: object = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[T]:
    """Returns copies of all ranks' objects, in the order of the ranks."""
    with as_op_errors():
        return _objects.allgather_object(obj, name, process_set)
