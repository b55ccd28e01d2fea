"""Ways to shrink a tensor for the time of a reduction."""

from typing import Any

import tensorflow as tf

from roundel.common._compression import Compressor, Unchanged
from roundel.common._ops import AS_BFLOAT16, AS_FLOAT16
from roundel.tensorflow._library import Tensor


class _Float16:
    """The engine does this itself for dense tensors, while it copies them."""

    _dtype = tf.float16
    _in_engine: int = AS_FLOAT16

    @classmethod
    def compress(cls, tensor: Tensor) -> tuple[Tensor, Any]:
        shrinks = tensor.dtype in (tf.float32, tf.float64)
        return tf.cast(tensor, cls._dtype) if shrinks else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: Tensor, context: Any) -> Tensor:
        return tf.cast(tensor, context)


class _BFloat16(_Float16):
    _dtype = tf.bfloat16
    _in_engine = AS_BFLOAT16


class Compression:
    """The built-in compressors. Any object with `compress` and `decompress` serves too."""

    none: Compressor = Unchanged
    fp16: Compressor = _Float16
    bf16: Compressor = _BFloat16
