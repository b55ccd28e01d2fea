"""Ways to shrink a tensor for the time of a reduction."""

from typing import Any

import tensorflow as tf

from roundel.common._compression import Compressor, Unchanged, require_compressor
from roundel.common._ops import AS_BFLOAT16, AS_FLOAT16, UNCOMPRESSED
from roundel.tensorflow._library import Tensor


class _Float16:
    """The engine does this itself for dense tensors, while it copies them."""

    dtype = tf.float16

    @classmethod
    def compress(cls, tensor: Tensor) -> tuple[Tensor, Any]:
        shrinks = tensor.dtype in (tf.float32, tf.float64)
        return tf.cast(tensor, cls.dtype) if shrinks else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: Tensor, context: Any) -> Tensor:
        return tf.cast(tensor, context)


class _BFloat16(_Float16):
    dtype = tf.bfloat16


class Compression:
    """The built-in compressors. Any object with `compress` and `decompress` serves too."""

    none: Compressor = Unchanged
    fp16: Compressor = _Float16
    bf16: Compressor = _BFloat16


def split_compressor(compression: Compressor) -> tuple[int, Compressor]:
    """What the engine is to do, and the compressor that must run before it."""
    require_compressor(compression)
    if compression is _Float16 or compression is _BFloat16:
        return AS_FLOAT16 if compression is _Float16 else AS_BFLOAT16, Unchanged
    return UNCOMPRESSED, compression
