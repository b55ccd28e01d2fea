"""Turns a structure of tensors into bytes and back, so that one collective can move any value.

The bytes are the pieces' lengths, and then each dense tensor's shape and data.
"""

from typing import TypeAlias

import tensorflow as tf

from roundel.tensorflow._types import Tensor

Nest: TypeAlias = object
"""Tensors, or their specs, in any tuples and dicts. They may be ragged or sparse."""

_ALL_BYTES = [bytes([byte]) for byte in range(256)]


def _encode(tensor: Tensor) -> Tensor:
    if tensor.dtype == tf.string:
        return tf.io.decode_raw(tf.io.serialize_tensor(tensor), tf.uint8)
    flat = tf.reshape(tensor, [-1])
    as_bytes = tf.cast if tensor.dtype == tf.bool else tf.bitcast
    return tf.reshape(as_bytes(flat, tf.uint8), [-1])


def _decode(data: Tensor, dtype: tf.DType) -> Tensor:
    if dtype == tf.string:
        text = tf.strings.reduce_join(tf.gather(_ALL_BYTES, tf.cast(data, tf.int32)))
        return tf.io.parse_tensor(text, tf.string)
    if dtype == tf.bool:
        return tf.cast(data, tf.bool)
    return tf.bitcast(tf.reshape(data, [-1, dtype.size]) if dtype.size > 1 else data, dtype)


def _is_absent(spec: object) -> bool:
    """Whether it is an Optional, which Keras puts in the place of a missing input."""
    return isinstance(spec, tf.OptionalSpec | tf.experimental.Optional)


def _dense_parts(nest: Nest) -> list[Tensor]:
    present = [leaf for leaf in tf.nest.flatten(nest) if not _is_absent(leaf)]
    parts = tf.nest.flatten(present, expand_composites=True)
    return [part for part in parts if part is not None]


def pack(value: Nest) -> Tensor:
    pieces = []
    for tensor in _dense_parts(value):
        if tensor.dtype in (tf.variant, tf.resource):
            raise NotImplementedError(
                f"Roundel cannot send a tensor of dtype {tensor.dtype.name}, such as a nested "
                "dataset, to another rank: make it dense, ragged or sparse first"
            )
        pieces += [_encode(tf.shape(tensor, tf.int64)), _encode(tensor)]
    lengths = tf.stack([tf.size(piece, tf.int64) for piece in pieces])
    return tf.concat([_encode(lengths), *pieces], 0)


def unpack(data: Tensor, specs: Nest) -> Nest:
    parts = _dense_parts(specs)
    header = 2 * len(parts) * tf.int64.size
    lengths = tf.concat([[header], _decode(data[:header], tf.int64)], 0)
    _, *pieces = tf.split(data, lengths, num=1 + 2 * len(parts))
    tensors = iter(
        tf.ensure_shape(tf.reshape(_decode(data, spec.dtype), _decode(shape, tf.int64)), spec.shape)
        for spec, shape, data in zip(parts, pieces[::2], pieces[1::2], strict=True)
    )

    def rebuild(spec: tf.TypeSpec) -> object:
        if _is_absent(spec):
            return tf.experimental.Optional.empty(None)
        if not (own := [next(tensors) for _ in _dense_parts(spec)]):
            return None
        return tf.nest.pack_sequence_as(spec, own, expand_composites=True)

    return tf.nest.map_structure(rebuild, specs)
