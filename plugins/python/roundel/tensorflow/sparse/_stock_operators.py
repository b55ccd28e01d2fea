"""Stock operators of either Keras. On symbolic tensors they leave nodes that it can save."""

import types

import tensorflow as tf

from roundel.tensorflow._types import Tensor
from roundel.tensorflow.sparse._keras_hooks import IS_KERAS_3, keras
from roundel.tensorflow.sparse._keys import STRING_BINS, STRING_SALT, hashed, key_of

if IS_KERAS_3:
    ops = keras.ops
else:
    ops = types.SimpleNamespace(
        any=tf.reduce_any, cast=tf.cast, divide_no_nan=tf.math.divide_no_nan, equal=tf.equal,
        expand_dims=tf.expand_dims, less=tf.less, minimum=tf.minimum, not_equal=tf.not_equal,
        sqrt=tf.sqrt, sum=tf.reduce_sum, where=tf.where,
    )  # fmt: skip


def is_symbolic(value: object) -> bool:
    return type(value).__name__.endswith("KerasTensor")


def is_ragged(value: Tensor) -> bool:
    return "Ragged" in type(value).__name__ or getattr(value, "ragged", False)


def is_sparse(value: Tensor) -> bool:
    return "Sparse" in type(value).__name__ or getattr(value, "sparse", False)


def may_have_gaps(value: Tensor) -> bool:
    """Whether the tensor may be ragged or sparse.

    Every symbolic tensor of Keras 3 may be, since most layers drop that information.
    """
    return is_ragged(value) or is_sparse(value) or (IS_KERAS_3 and is_symbolic(value))


def is_text(value: Tensor) -> bool:
    return bool(tf.as_dtype(value.dtype) == tf.string)


def padded(value: Tensor) -> Tensor:
    """Makes a ragged or sparse tensor dense, with zeros in its gaps."""
    if not may_have_gaps(value):
        return value
    if IS_KERAS_3 and is_symbolic(value):
        return ops.convert_to_tensor(value, sparse=False, ragged=False)
    if is_ragged(value):
        return value.to_tensor()
    return tf.sparse.to_dense(tf.sparse.reorder(value))


def keys_of(ids: Tensor) -> Tensor:
    if not is_text(ids):
        return ids if tf.as_dtype(ids.dtype) == tf.int64 else ops.cast(ids, "int64")
    if is_symbolic(ids):
        return keras.layers.Hashing(STRING_BINS, salt=STRING_SALT)(ids)
    return ids.with_values(hashed(ids.values)) if is_sparse(ids) else hashed(ids)


def masked_key(ids: Tensor) -> int:
    return key_of("") if is_text(ids) else 0


def mask_of(ids: Tensor) -> Tensor:
    """False where the id is 0 or the empty string."""
    if not is_symbolic(ids):
        ids = ids if is_ragged(ids) else tf.convert_to_tensor(ids)
        return tf.not_equal(ids, tf.zeros([], ids.dtype))
    return ops.not_equal(keys_of(ids) if is_text(ids) else ids, masked_key(ids))
