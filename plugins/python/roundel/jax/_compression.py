"""Ways to shrink a tensor for the time of a reduction."""

import jax.numpy as jnp

from roundel.common._compression import Casting, Compressor, Unchanged
from roundel.common._ops import AS_BFLOAT16, AS_FLOAT16


class _Float16(Casting):
    _wide, _cast = (jnp.float32, jnp.float64), jnp.astype
    _dtype, _in_engine = jnp.float16, AS_FLOAT16


class _BFloat16(_Float16):
    _dtype, _in_engine = jnp.bfloat16, AS_BFLOAT16


class Compression:
    """The built-in compressors. Any object with `compress` and `decompress` serves too."""

    none: Compressor = Unchanged
    fp16: Compressor = _Float16
    bf16: Compressor = _BFloat16
