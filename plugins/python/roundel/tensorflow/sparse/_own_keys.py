"""Has TensorFlow's own lookups read this rank's keys of a table, without communicating."""

import functools

import tensorflow as tf

from roundel import _native
from roundel.common._types import Function
from roundel.tensorflow._compat import could_possibly_record, variable_accessed, wrap_in_place
from roundel.tensorflow._graph.control_flow import require
from roundel.tensorflow._ops.table_ops import act, ids_of, number
from roundel.tensorflow._tables.shard import TensorFlowShard, plain_of, shard_of
from roundel.tensorflow._types import Tensor, TensorLike, Variable
from roundel.tensorflow.sparse._keys import keys_for

_REMEDY = "use a lookup that all ranks make, such as lookup_sparse"


def _read_external(shard: TensorFlowShard, keys: Tensor) -> Tensor:
    own = shard.own_ids
    is_own = (keys >= 0) & (keys < own.stop) & (keys % own.step == own.start)
    message = f"this rank does not hold these ids of table {shard.name!r}: {_REMEDY}"
    require(tf.reduce_all(is_own), message, keys[~is_own])
    return tf.raw_ops.ResourceGather(
        resource=shard.variable.handle, indices=keys // own.step, dtype=tf.float32
    )


def read_own(shard: TensorFlowShard, ids: TensorLike) -> Tensor:
    """Returns the rows of keys that this rank owns. A dynamic table inserts those that are new."""
    ids = tf.cast(keys_for(shard, ids), tf.int64)
    keys, is_shared = tf.reshape(ids, [-1]), shard.native.placement == "replicated"
    if is_shared and _native.size() > 1 and could_possibly_record():
        raise ValueError(f"table {shard.name!r} is replicated, so to train it {_REMEDY}")
    variable_accessed(plain_of(shard.variable))
    if shard.is_external:
        rows = _read_external(shard, keys)
    else:
        inserts = number(not is_shared or _native.size() == 1)
        inputs = [inserts, keys, shard.variable.handle]
        fields = {"tables": ids_of([shard]), "table": shard.name, "width": shard.width}
        [rows] = act("read", inputs, [tf.float32], **fields)
        rows.set_shape([None, shard.width])
    rows = tf.reshape(rows, tf.concat([tf.shape(ids), [shard.width]], 0))
    rows.set_shape(ids.shape.concatenate([shard.width]))
    return rows


def _only_table(params: Variable | list[Variable]) -> TensorFlowShard | None:
    given = params if isinstance(params, list | tuple) else [params]
    shards = list(filter(None, map(shard_of, given)))
    if shards and len(given) > 1:
        raise ValueError(f"table {shards[0].name!r} cannot be one of several partitions")
    return shards[0] if shards else None


def _reading_tables(look_up: Function, argument: str) -> Function:
    """Reads a row for each id, and lets TensorFlow's function look up and pool those."""

    @functools.wraps(look_up)
    def reading(*args: object, **kwargs: object) -> object:
        named = dict(zip(("params", argument), args, strict=False)) | kwargs
        if (shard := _only_table(named.get("params"))) is None:
            return look_up(*args, **kwargs)
        ids = named[argument]
        if isinstance(ids, tf.SparseTensor | tf.RaggedTensor):
            rows = read_own(shard, getattr(ids, "flat_values", ids.values))
            replace = getattr(ids, "with_flat_values", ids.with_values)
            positions = replace(tf.range(tf.shape(rows, tf.int64)[0]))
        else:
            ids = keys_for(shard, ids)
            rows = read_own(shard, tf.reshape(ids, [-1]))
            positions = tf.reshape(tf.range(tf.size(ids)), tf.shape(ids))
            positions.set_shape(ids.shape)
        others = {key: value for key, value in kwargs.items() if key not in ("params", argument)}
        return look_up(rows, positions, *args[2:], **others)

    return reading


@functools.cache
def hook_lookups() -> None:
    """Patches the v1 embedding lookups, which the `tf.nn` versions also call."""
    v1 = tf.compat.v1.nn
    for function, ids in (v1.embedding_lookup, "ids"), (v1.embedding_lookup_sparse, "sp_ids"):
        wrap_in_place(function, functools.partial(_reading_tables, argument=ids))
