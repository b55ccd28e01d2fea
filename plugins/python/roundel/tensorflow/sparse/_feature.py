"""One input of a lookup."""

from typing import NamedTuple

import tensorflow as tf

from roundel import _native
from roundel.tensorflow._tables.shard import TensorFlowShard
from roundel.tensorflow._types import Tensor


class Feature(NamedTuple):
    shard: TensorFlowShard
    ids: Tensor
    pooling: _native.sparse.Pooling = _native.sparse.Pooling.none
    offsets: Tensor | None = None
    weights: Tensor | None = None
    shape: tf.TensorShape = None
    """The shape of the output, without the last dimension."""
