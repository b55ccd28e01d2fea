"""Roundel for PyTorch, with Horovod's API: `import roundel.torch as hvd`."""

from roundel.common._lifecycle import (
    cross_rank,
    cross_size,
    init,
    is_initialized,
    local_rank,
    local_size,
    rank,
    shutdown,
    size,
)
from roundel.common._ops import (
    Average,
    Max,
    Min,
    Product,
    Sum,
    barrier,
    global_process_set,
    poll,
    synchronize,
)
from roundel.common.exceptions import HorovodInternalError
from roundel.torch._async import (
    allgather_async,
    allreduce_async,
    allreduce_async_,
    broadcast_async,
    broadcast_async_,
)
from roundel.torch._blocking import allgather, allreduce, allreduce_, broadcast, broadcast_
from roundel.torch._compression import Compression
from roundel.torch._optimizer import DistributedOptimizer
from roundel.torch._state import broadcast_parameters
from roundel.torch._tensors import empty, in_arena

__all__ = [
    "Average",
    "Compression",
    "DistributedOptimizer",
    "HorovodInternalError",
    "Max",
    "Min",
    "Product",
    "Sum",
    "allgather",
    "allgather_async",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "broadcast_parameters",
    "cross_rank",
    "cross_size",
    "empty",
    "global_process_set",
    "in_arena",
    "init",
    "is_initialized",
    "local_rank",
    "local_size",
    "poll",
    "rank",
    "shutdown",
    "size",
    "synchronize",
]
