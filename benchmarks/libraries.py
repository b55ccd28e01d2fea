"""Gives the libraries under comparison one interface."""

import functools
import importlib
import os
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from torch import Tensor

RANK = int(os.environ.get("PMI_RANK") or os.environ["RANK"])
SIZE = int(os.environ.get("PMI_SIZE") or os.environ["WORLD_SIZE"])

BACKENDS = {"gloo": "gloo", "distributed": "roundel"}

SumInPlace = Callable[[Sequence[Tensor], Sequence[str]], None]


def start_horovod_api(package: str) -> ModuleType:
    hvd = importlib.import_module(f"{package}.torch")
    hvd.init()
    return hvd


@functools.cache
def start_group(backend: str) -> Any:
    """A torch.distributed group of all ranks."""
    import torch.distributed as dist

    if backend == "roundel":
        start_horovod_api("roundel")
    if dist.is_initialized():
        return dist.new_group(backend=backend)
    dist.init_process_group(
        backend, f"file://{os.environ['GLOO_STORE']}", rank=RANK, world_size=SIZE
    )
    return dist.group.WORLD


def start(library: str) -> SumInPlace:
    """Each library gets the whole list at once, so that it can overlap and fuse what it can."""
    if library == "mpi":
        from mpi4py import MPI

        def with_mpi(tensors: Sequence[Tensor], _names: Sequence[str]) -> None:
            for tensor in tensors:
                MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, tensor.numpy())

        return with_mpi

    if library in BACKENDS:
        import torch.distributed as dist

        group = start_group(BACKENDS[library])

        def with_group(tensors: Sequence[Tensor], _names: Sequence[str]) -> None:
            started: list[Any] = [
                dist.all_reduce(tensor, group=group, async_op=True) for tensor in tensors
            ]
            for work in started:
                work.wait()

        return with_group

    hvd = start_horovod_api(library)

    def with_handles(tensors: Sequence[Tensor], names: Sequence[str]) -> None:
        handles = [
            hvd.allreduce_async_(tensor, name=name, op=hvd.Sum)
            for tensor, name in zip(tensors, names)
        ]
        for handle in handles:
            hvd.synchronize(handle)

    return with_handles
