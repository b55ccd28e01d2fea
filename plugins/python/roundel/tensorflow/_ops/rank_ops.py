"""Ops that give this rank's place in the job when a graph runs, and not when it was built.

Under XLA they are constants.
"""

import tensorflow as tf

from roundel import _native
from roundel.common._process_sets import Ranks, registry
from roundel.tensorflow._ops.loader import on_cpu, ops
from roundel.tensorflow._types import Tensor
from roundel.tensorflow._xla.ffi import is_compiling

_UNKNOWN_SET = -2


def _query(field: str, name: str | None) -> Tensor:
    if is_compiling():
        return tf.constant(getattr(_native, field)(), name=name or field)
    with on_cpu():
        value = getattr(ops.roundel_place(), field)
    return tf.ensure_shape(value, [], name=name)


def rank_op(name: str | None = None) -> Tensor:
    """Makes an op that evaluates `rank()` when it runs.

    Args:
        name: The op's name.

    Returns:
        An int32 scalar.
    """
    return _query("rank", name)


def local_rank_op(name: str | None = None) -> Tensor:
    """Makes an op that evaluates `local_rank()` when it runs.

    Args:
        name: The op's name.

    Returns:
        An int32 scalar.
    """
    return _query("local_rank", name)


def local_size_op(name: str | None = None) -> Tensor:
    """Makes an op that evaluates `local_size()` when it runs.

    Args:
        name: The op's name.

    Returns:
        An int32 scalar.
    """
    return _query("local_size", name)


def size_op(process_set_id: int = 0, name: str | None = None) -> Tensor:
    """Makes an op that gives the number of ranks in a process set.

    Args:
        process_set_id: The set's id. 0 is the whole job, whose size is read when the op runs.
        name: The op's name.

    Returns:
        An int32 scalar.

    Raises:
        ValueError: There is no such set.
    """
    if process_set_id == 0:
        return _query("size", name)
    if process_set_id not in registry.sets:
        raise ValueError(f"there is no process set with id {process_set_id!r}")
    return tf.constant(len(registry.sets[process_set_id].ranks), name=name or "size")


def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> Tensor:
    """Makes an op that tells whether this rank is in a process set.

    Args:
        process_set_id: The set's id.
        name: The op's name.

    Returns:
        An int32 scalar: 1 if it is, 0 if not, and -2 if there is no such set.
    """
    if process_set_id not in registry.sets:
        return tf.constant(_UNKNOWN_SET, name=name or "included")
    ranks = registry.sets[process_set_id].ranks
    return tf.cast(tf.reduce_any(tf.equal(ranks, rank_op())), tf.int32, name=name)


def member_count(ranks: Ranks, dtype: tf.DType) -> Tensor:
    return tf.cast(len(ranks) if ranks else size_op(), dtype)
