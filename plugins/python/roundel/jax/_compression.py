"""Ways to shrink an array for the time of a reduction."""

from typing import Any

import jax.numpy as jnp

from roundel.common._compression import Compressor, Unchanged
from roundel.common._ops import AS_BFLOAT16, AS_FLOAT16


class _Float16:
    dtype: Any = jnp.float16
    _in_engine: int = AS_FLOAT16

    @classmethod
    def compress(cls, array: Any) -> tuple[Any, Any]:
        shrinks = array.dtype.name in ("float32", "float64")
        return array.astype(cls.dtype) if shrinks else array, array.dtype

    @staticmethod
    def decompress(array: Any, context: Any) -> Any:
        return array.astype(context)


class _BFloat16(_Float16):
    dtype = jnp.bfloat16
    _in_engine = AS_BFLOAT16


class Compression:
    """The built-in compressors. Any object with `compress` and `decompress` serves too."""

    none: Compressor = Unchanged
    fp16: Compressor = _Float16
    bf16: Compressor = _BFloat16
