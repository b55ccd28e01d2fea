"""Ways to shrink an array for the time of a reduction."""

from typing import Any

import jax.numpy as jnp

from roundel.common._compression import Compressor, Unchanged
from roundel.common._ops import AS_BFLOAT16, AS_FLOAT16


class _Float16:
    _dtype: Any = jnp.float16
    _in_engine: int = AS_FLOAT16

    @classmethod
    def compress(cls, tensor: Any) -> tuple[Any, Any]:
        shrinks = tensor.dtype.name in ("float32", "float64")
        return tensor.astype(cls._dtype) if shrinks else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: Any, context: Any) -> Any:
        return tensor.astype(context)


class _BFloat16(_Float16):
    _dtype = jnp.bfloat16
    _in_engine = AS_BFLOAT16


class Compression:
    """The built-in compressors. Any object with `compress` and `decompress` serves too."""

    none: Compressor = Unchanged
    fp16: Compressor = _Float16
    bf16: Compressor = _BFloat16
