"""Reads and writes a table's rows, outside any training step."""

import datetime
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from roundel import _native
from roundel.tensorflow._dlpack import from_capsule, to_capsule
from roundel.tensorflow._errors import as_op_errors
from roundel.tensorflow._tables.shard import TensorFlowShard, state_behind, write_rows
from roundel.tensorflow._types import Tensor, Variable
from roundel.tensorflow.sparse._fit import gathered
from roundel.tensorflow.sparse._keys import keys_for
from roundel.tensorflow.sparse._tables import table_of


def _pair(shard: TensorFlowShard, rows: _native.sparse.Rows) -> tuple[Tensor, Tensor]:
    keys = from_capsule(rows.keys)
    typed = tf.cast(keys, shard.key_type)
    if typed.dtype != keys.dtype and tf.reduce_any(tf.cast(typed, keys.dtype) != keys):
        raise ValueError(f"table {shard.name!r} has keys beyond int32: give it key_type=tf.int64")
    return typed, from_capsule(rows.values)


def _require_eager(call: str) -> None:
    if not tf.executing_eagerly():
        raise RuntimeError(f"{call} works at once, so call it outside any tf.function")


def export(var: Variable) -> tuple[Tensor, Tensor]:
    """Reads this rank's part of a table.

    Args:
        var: A table, or a legacy optimizer's slot for a dynamic table that follows it.

    Returns:
        The keys in ascending order, and their rows.

    Raises:
        RuntimeError: The call is inside a tf.function.
    """
    _require_eager("export")
    shard, array = state_behind(var) or (table_of(var), "weight")
    if not shard.is_external:
        return _pair(shard, shard.native.local_rows(array))
    own = shard.own_ids
    # Reading the shard is safe here: with their keys, its rows cannot be mistaken for the whole
    # table.
    with shard.updating():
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
        return _pair(shard, _native.sparse.gather(shard.native, rows))


def assign(var: Variable, keys: Tensor | Sequence[int | str], rows: Tensor) -> None:
    """Sets the rows of the keys that this rank owns, and skips the others.

    Args:
        var: A table, or a slot as for `export`.
        keys: The keys.
        rows: A row for each key.

    Raises:
        ValueError: A key is out of range.
        RuntimeError: The call is inside a tf.function.
    """
    _require_eager("assign")
    shard, array = state_behind(var) or (table_of(var), "weight")
    keys = tf.cast(keys_for(shard, keys), tf.int64)
    rows = tf.ensure_shape(tf.cast(rows, tf.float32), [len(keys), shard.width])
    if not shard.is_external:
        shard.native.assign(_native.sparse.Rows(to_capsule(keys), to_capsule(rows)), array)
        return
    if len(outside := keys[(keys < 0) | (keys >= shard.rows)]):
        raise ValueError(f"table {shard.name!r} has {shard.rows} rows, and no id {outside[0]}")
    own = shard.own_ids
    is_own = (keys < own.stop) & (keys % own.step == own.start)
    write_rows(var, keys[is_own] // own.step, rows[is_own])
    shard.native.set_fill_checksum(0)


def _changed_since(variable: Variable, time: datetime.datetime) -> tuple[np.ndarray, np.ndarray]:
    shard = table_of(variable)
    since = time.replace(tzinfo=time.tzinfo or datetime.timezone.utc).timestamp()
    own = [part.numpy() for part in _pair(shard, shard.native.local_rows_since(since))]
    parts = [own] if shard.native.placement == "replicated" else gathered(own)
    keys, rows = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(keys)
    return keys[order], rows[order]


def incremental_model_dump(
    sok_vars: Variable | Sequence[Variable],
    time_threshold: datetime.datetime | Sequence[datetime.datetime],
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Reads the rows that were trained, assigned or loaded since a time. All ranks must call it.

    Args:
        sok_vars: A dynamic table, or a list of them.
        time_threshold: The time, or one for each table. Without a time zone it is in UTC.

    Returns:
        For each table the keys of all ranks in ascending order, and for each table their rows.

    Raises:
        ValueError: A table is static, or there are not as many times as tables.
        RuntimeError: The call is inside a tf.function.
    """
    _require_eager("incremental_model_dump")
    tables = sok_vars if isinstance(sok_vars, list | tuple) else [sok_vars]
    times = list(time_threshold) if isinstance(time_threshold, Sequence) else [time_threshold]
    if len(times) not in (1, len(tables)):
        raise ValueError(f"there are {len(times)} times for {len(tables)} tables")
    changes = list(map(_changed_since, tables, times * len(tables)))
    return [keys for keys, _ in changes], [rows for _, rows in changes]
