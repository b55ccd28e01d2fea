"""Roundel for Keras on any back end, with Horovod's API: `import roundel.keras as hvd`."""

from roundel.common import _basics
from roundel.common._basics import *  # noqa: F403
from roundel.keras import callbacks, elastic, layers
from roundel.keras._backends.active import backend as _chosen
from roundel.keras._functions import (
    allgather,
    allreduce,
    broadcast,
    broadcast_global_variables,
    reducescatter,
)
from roundel.keras._optimizer import DistributedOptimizer, PartialDistributedOptimizer, load_model
from roundel.keras._to_local import to_local

Compression = _chosen.adapter.Compression
"""The values for a `compression` argument: `Compression.none`, `fp16` and `bf16`."""
allgather_object = _chosen.adapter.allgather_object
"""Returns a list of all ranks' objects. See [roundel.tensorflow.allgather_object][]."""
barrier = _chosen.adapter.barrier
"""Waits until all ranks have called it. See [roundel.tensorflow.barrier][]."""
broadcast_object = _chosen.adapter.broadcast_object
"""Returns one rank's object on all ranks. See [roundel.tensorflow.broadcast_object][]."""
broadcast_variables = _chosen.adapter.broadcast_variables
"""Copies one rank's variables to all ranks. See [roundel.tensorflow.broadcast_variables][]."""
combine_metrics = _chosen.adapter.combine_metrics
"""Computes metrics over all ranks' data. See [roundel.tensorflow.combine_metrics][]."""
join = _chosen.adapter.join
"""Waits for the ranks that have more steps to take. See [roundel.tensorflow.join][]."""
mirror = _chosen.adapter.mirror
"""Copies rank 0's model and optimizer to all ranks. See [roundel.tensorflow.mirror][]."""
verify_mirrored = _chosen.adapter.verify_mirrored
"""Raises unless all ranks have the same weights. See [roundel.tensorflow.verify_mirrored][]."""

__all__ = [
    "Compression",
    "DistributedOptimizer",
    "PartialDistributedOptimizer",
    "allgather",
    "allgather_object",
    "allreduce",
    "barrier",
    "broadcast",
    "broadcast_global_variables",
    "broadcast_object",
    "broadcast_variables",
    "callbacks",
    "combine_metrics",
    "elastic",
    "join",
    "layers",
    "load_model",
    "mirror",
    "reducescatter",
    "to_local",
    "verify_mirrored",
]
__all__ += _basics.__all__
