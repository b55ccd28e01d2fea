"""Roundel for TensorFlow, with Horovod's API: `import roundel.tensorflow as hvd`."""

# ruff: noqa: E402
from roundel.common import _basics, _frameworks

_frameworks.require("tensorflow")

from roundel.common._basics import *  # noqa: F403
from roundel.tensorflow import elastic, sparse
from roundel.tensorflow._compression import Compression
from roundel.tensorflow._mirroring.variables import (
    BroadcastGlobalVariablesHook,
    broadcast_,
    broadcast_global_variables,
    broadcast_variables,
    mirror,
    verify_mirrored,
)
from roundel.tensorflow._ops import adjoints as _adjoints  # noqa: F401  # Registers the gradients.
from roundel.tensorflow._ops.collectives import (
    allgather,
    allreduce,
    alltoall,
    barrier,
    broadcast,
    grouped_allgather,
    grouped_allreduce,
    grouped_reducescatter,
    join,
    reducescatter,
)
from roundel.tensorflow._ops.metrics import combine_metrics
from roundel.tensorflow._ops.objects import allgather_object, broadcast_object, broadcast_object_fn
from roundel.tensorflow._ops.rank_ops import (
    local_rank_op,
    local_size_op,
    process_set_included_op,
    rank_op,
    size_op,
)
from roundel.tensorflow._optim.guard_hooks import watch_optimizers as _watch_optimizers
from roundel.tensorflow._optim.optimizer import DistributedOptimizer
from roundel.tensorflow._optim.tape import DistributedGradientTape, PartialDistributedGradientTape
from roundel.tensorflow._strategy.datasets import split_dataset
from roundel.tensorflow._strategy.strategy import MirroredStrategy
from roundel.tensorflow._sync_batch_norm import SyncBatchNormalization

__all__ = [
    "BroadcastGlobalVariablesHook",
    "Compression",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "MirroredStrategy",
    "PartialDistributedGradientTape",
    "SyncBatchNormalization",
    "allgather",
    "allgather_object",
    "allreduce",
    "alltoall",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_global_variables",
    "broadcast_object",
    "broadcast_object_fn",
    "broadcast_variables",
    "combine_metrics",
    "elastic",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_reducescatter",
    "join",
    "local_rank_op",
    "local_size_op",
    "mirror",
    "process_set_included_op",
    "rank_op",
    "reducescatter",
    "size_op",
    "sparse",
    "split_dataset",
    "verify_mirrored",
]
__all__ += _basics.__all__

_watch_optimizers()
