"""Roundel for JAX: `import roundel.jax as hvd`."""

# ruff: noqa: E402
from roundel.common import _basics, _frameworks

_frameworks.require("jax")

from roundel.common._basics import *  # noqa: F403
from roundel.common._objects import allgather_object, broadcast_object
from roundel.jax._collectives import (
    allgather,
    allreduce,
    alltoall,
    barrier,
    broadcast,
    reducescatter,
)
from roundel.jax._compression import Compression
from roundel.jax._mirror import join, mirror, verify_mirrored
from roundel.jax._optimizer import DistributedOptimizer

__all__ = [
    "Compression",
    "DistributedOptimizer",
    "allgather",
    "allgather_object",
    "allreduce",
    "alltoall",
    "barrier",
    "broadcast",
    "broadcast_object",
    "join",
    "mirror",
    "reducescatter",
    "verify_mirrored",
]
__all__ += _basics.__all__
