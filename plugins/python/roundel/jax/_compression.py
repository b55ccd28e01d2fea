"""Ways to shrink a tensor for the time of a reduction."""

import jax.numpy as jnp

from roundel.common._compression import define_compression

Compression = define_compression(__name__, jnp, jnp.astype)
_Float16, _BFloat16 = Compression.fp16, Compression.bf16  # Pickles use these names.
