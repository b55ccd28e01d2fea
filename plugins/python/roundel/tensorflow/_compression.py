"""Ways to shrink a tensor for the time of a reduction."""

import tensorflow as tf

from roundel.common._compression import define_compression

Compression = define_compression(__name__, tf, tf.cast)
"""The values for a `compression` argument: `Compression.none`, `fp16` and `bf16`."""
_Float16, _BFloat16 = Compression.fp16, Compression.bf16  # Pickles use these names.
