"""Converts what a program gives as ids to a table's keys."""

import numpy as np
import tensorflow as tf

from roundel import _native
from roundel.tensorflow._dlpack import from_capsule
from roundel.tensorflow._graph.control_flow import require
from roundel.tensorflow._tables.shard import TensorFlowShard
from roundel.tensorflow._types import Tensor, TensorLike

STRING_BINS, STRING_SALT = 2**63 - 1, (0, 0)
"""With these, TensorFlow's strong hash is the engine's `key_of`."""
_EXACT_BITS = {tf.float64: 53, tf.float32: 24, tf.float16: 11, tf.bfloat16: 8}


def hashed(texts: TensorLike) -> Tensor:
    return tf.strings.to_hash_bucket_strong(texts, STRING_BINS, key=STRING_SALT)


def key_of(text: str) -> int:
    return int(from_capsule(_native.sparse.keys_of([text])).numpy()[0])


def keys_for(shard: TensorFlowShard, ids: TensorLike) -> Tensor:
    """Hashes strings. Other ids keep their dtype."""
    is_text = isinstance(ids, np.ndarray) and ids.dtype.kind in "OSU"
    ids = tf.convert_to_tensor(ids, dtype_hint=None if is_text else tf.int64)
    if ids.dtype != tf.string:
        return ids
    if shard.rows is not None:
        raise TypeError(
            f"table {shard.name!r} is static, so its ids are integers: strings need a dynamic table"
        )
    return hashed(ids)


def integers(shard: TensorFlowShard, ids: Tensor) -> Tensor:
    """Converts ids to int64 keys.

    It takes floats too, since Keras casts ids to those by default.
    """
    if (bits := _EXACT_BITS.get(ids.dtype)) is not None:
        require(
            tf.reduce_all(tf.abs(ids) < 2.0**bits),
            f"ids for table {shard.name!r} came as {ids.dtype.name}, which rounds those from "
            f"2**{bits}: start the model with a keras.Input of dtype int64",
        )
    return tf.cast(keys_for(shard, ids), tf.int64)
