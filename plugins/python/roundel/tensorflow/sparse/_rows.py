"""Reads and writes a table's rows, outside any training step."""

from collections.abc import Sequence

import tensorflow as tf

from roundel import _native
from roundel.tensorflow._errors import as_op_errors
from roundel.tensorflow._shard import from_capsule, to_capsule, write_rows
from roundel.tensorflow._types import Tensor, Variable
from roundel.tensorflow.sparse._tables import table_of


def _pair(rows: _native.sparse.Rows) -> tuple[Tensor, Tensor]:
    return from_capsule(rows.keys), from_capsule(rows.values)


def _require_eager(call: str) -> None:
    if not tf.executing_eagerly():
        raise RuntimeError(f"{call} works at once, so call it outside any tf.function")


def export(var: Variable) -> tuple[Tensor, Tensor]:
    """Reads this rank's part of a table.

    Args:
        var: A table.

    Returns:
        The keys in ascending order, and their rows.

    Raises:
        RuntimeError: The call is inside a tf.function.
    """
    _require_eager("export")
    shard = table_of(var)
    if not shard.is_external:
        return _pair(shard.native.local_rows())
    own = shard.own_ids
    return tf.range(own.start, own.stop, own.step, tf.int64), tf.identity(var)


def gather(var: Variable) -> tuple[Tensor, Tensor]:
    """Reads a whole table. All ranks must call it.

    Args:
        var: A table.

    Returns:
        All keys in ascending order, and their rows.

    Raises:
        RuntimeError: The call is inside a tf.function.
    """
    _require_eager("gather")
    shard = table_of(var)
    with as_op_errors():
        rows = to_capsule(var) if shard.is_external else None
        return _pair(_native.sparse.gather(shard.native, rows))


def assign(var: Variable, keys: Tensor | Sequence[int], rows: Tensor) -> None:
    """Sets the rows of the keys that this rank owns, and skips the others.

    Args:
        var: A table.
        keys: The keys.
        rows: A row for each key.

    Raises:
        ValueError: A key is out of range.
        RuntimeError: The call is inside a tf.function.
    """
    _require_eager("assign")
    shard = table_of(var)
    keys = tf.cast(keys, tf.int64) if tf.is_tensor(keys) else tf.constant(keys, tf.int64)
    rows = tf.ensure_shape(tf.cast(rows, tf.float32), [len(keys), shard.width])
    if not shard.is_external:
        shard.native.assign(_native.sparse.Rows(to_capsule(keys), to_capsule(rows)))
        return
    if len(outside := keys[(keys < 0) | (keys >= shard.rows)]):
        raise ValueError(f"table {shard.name!r} has {shard.rows} rows, and no id {outside[0]}")
    own = shard.own_ids
    is_own = (keys < own.stop) & (keys % own.step == own.start)
    write_rows(var, keys[is_own] // own.step, rows[is_own])
