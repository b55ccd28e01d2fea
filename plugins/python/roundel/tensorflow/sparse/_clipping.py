"""Clips gradients by their global norm, when some belong to sharded tables."""

from collections.abc import Sequence

import tensorflow as tf

from roundel import _native
from roundel.common._ops import Request, Sum
from roundel.tensorflow._graph.control_flow import require
from roundel.tensorflow._graph.table_gradients import squared_norm
from roundel.tensorflow._ops.dispatch import run
from roundel.tensorflow._tables.shard import shard_of
from roundel.tensorflow._types import Gradient, Tensor, Variable

_JOINED = (
    "clip_by_global_norm cannot reach the rows of a rank that has joined: give all ranks equally "
    "many batches, which may be empty"
)


def _merged(gradient: Gradient) -> Tensor:
    """Returns a row for each id. Each lookup of a table gives rows of its own."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    ids, positions = tf.unique(gradient.indices)
    return tf.math.unsorted_segment_sum(gradient.values, positions, tf.size(ids))


def clip_by_global_norm(
    gradients: Sequence[Gradient | None], variables: Sequence[Variable], clip_norm: float | Tensor
) -> tuple[list[Gradient | None], Tensor]:
    """Like `tf.clip_by_global_norm`, but counts all ranks' shards. All ranks must call it.

    Args:
        gradients: The gradients from a distributed tape.
        variables: The variable of each gradient.
        clip_norm: The largest norm to allow.

    Returns:
        The clipped gradients, and the norm before clipping.

    Raises:
        tf.errors.InvalidArgumentError: A rank has joined.
    """
    mirrored = sharded = tf.constant(0, tf.float64)
    for gradient, variable in zip(gradients, variables, strict=True):
        shard = shard_of(variable)
        squares = 0 if gradient is None else squared_norm(_merged(gradient) if shard else gradient)
        if shard is None or shard.native.placement == "replicated":
            mirrored += squares
        else:
            sharded += squares
    [totals] = run(Request("allreduce", "roundel.norm", (), Sum), [tf.stack([sharded, 1])])
    if any(map(shard_of, variables)):
        require(tf.equal(totals[1], _native.size()), _JOINED)
    norm = tf.cast(tf.sqrt(mirrored + totals[0]), tf.float32)
    return tf.clip_by_global_norm(gradients, clip_norm, norm)[0], norm
