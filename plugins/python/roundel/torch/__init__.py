"""Roundel for PyTorch, with Horovod's API: `import roundel.torch as hvd`."""

# ruff: noqa: E402
from roundel.common import _basics, _frameworks, _rendezvous

_frameworks.require("torch")

from roundel._join import join
from roundel.common._basics import *  # noqa: F403
from roundel.common._objects import allgather_object, broadcast_object
from roundel.torch import elastic
from roundel.torch._c10d import registration as _registration
from roundel.torch._c10d.rendezvous import find as _find_rendezvous
from roundel.torch._compression import Compression
from roundel.torch._mirroring.model_state import broadcast_parameters, mirror, verify_mirrored
from roundel.torch._mirroring.optimizer_state import broadcast_optimizer_state
from roundel.torch._ops.allreduce import (
    allreduce,
    allreduce_,
    allreduce_async,
    allreduce_async_,
    grouped_allreduce,
    grouped_allreduce_,
    grouped_allreduce_async,
    grouped_allreduce_async_,
)
from roundel.torch._ops.copy_collectives import (
    allgather,
    allgather_async,
    alltoall,
    alltoall_async,
    barrier,
    broadcast,
    broadcast_,
    broadcast_async,
    broadcast_async_,
    grouped_allgather,
    grouped_allgather_async,
)
from roundel.torch._ops.dispatch import poll, synchronize
from roundel.torch._ops.reducescatter import (
    grouped_reducescatter,
    grouped_reducescatter_async,
    reducescatter,
    reducescatter_async,
)
from roundel.torch._ops.sparse_allreduce import sparse_allreduce_async
from roundel.torch._ops.tensors import empty, in_arena
from roundel.torch._optim.optimizer import DistributedOptimizer
from roundel.torch._sync_batch_norm import SyncBatchNorm

__all__ = [
    "Compression",
    "DistributedOptimizer",
    "SyncBatchNorm",
    "allgather",
    "allgather_async",
    "allgather_object",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "alltoall",
    "alltoall_async",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "elastic",
    "empty",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "in_arena",
    "join",
    "mirror",
    "poll",
    "reducescatter",
    "reducescatter_async",
    "sparse_allreduce_async",
    "synchronize",
    "verify_mirrored",
]
__all__ += _basics.__all__

_registration.register()
_rendezvous.sources.append(_find_rendezvous)
