"""Tells where the program is: in a replica, in an update, or in code that one rank runs alone."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import TypeVar

import tensorflow as tf

from roundel.tensorflow._compat import in_save_context, updated_replica
from roundel.tensorflow._graph.run_hooks import at_each_run
from roundel.tensorflow._optim.guard_hooks import is_in_replica

T = TypeVar("T")

_is_alone = contextvars.ContextVar("is_alone", default=False)


class _RunCounter:
    """Counts the calls that may have changed the replicas' own state. It is alike on all ranks."""

    count = 0

    def note(self) -> None:
        if not in_save_context():
            at_each_run("after", self._add)

    def _add(self) -> None:
        self.count += 1


runs = _RunCounter()


def is_local() -> bool:
    """Whether variables act as this replica's own, and not as those of the whole job."""
    return is_in_replica() or updated_replica() is not None or in_save_context()


def mark_as_merged(values: T) -> T:
    """Notes that `merge_call` has returned these tensors, so that all replicas have the same."""
    for value in tf.nest.flatten(values):
        if isinstance(value, tf.Tensor):
            value._roundel_merged = True
    return values


def is_merged(value: object) -> bool:
    return hasattr(value, "_roundel_merged")


def is_alone() -> bool:
    return _is_alone.get()


@contextlib.contextmanager
def alone(value: bool = True) -> Iterator[None]:
    """Marks the body as code that only this rank runs, so that it does not wait for the others."""
    token = _is_alone.set(value or is_alone())
    try:
        yield
    finally:
        _is_alone.reset(token)
