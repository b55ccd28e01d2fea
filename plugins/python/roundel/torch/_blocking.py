"""Collectives that wait for their result. Those that are not in place are differentiable."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from roundel import _native
from roundel.common._ops import ProcessSet, global_process_set
from roundel.torch._async import (
    allgather_async,
    allreduce_async,
    allreduce_async_,
    broadcast_async,
    broadcast_async_,
)
from roundel.torch._compression import Compression, Compressor, check_compressor
from roundel.torch._tensors import check_tensor

_wait: Callable[[int], Tensor] = _native.synchronize


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, start: Callable[[Tensor], int], pull: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.pull = pull
        return _wait(start(tensor))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return ctx.pull(gradients[0]), None, None


def _run(
    tensor: Tensor, start: Callable[[Tensor], int], pull: Callable[[Tensor], Tensor]
) -> Tensor:
    """`pull` takes the gradient of the output to that of the input, by Horovod's conventions."""
    if getattr(tensor, "requires_grad", False):
        output: Tensor = _Collective.apply(tensor, start, pull)
        return output
    return _wait(start(tensor))


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Returns `postscale_factor * op(prescale_factor * tensor)` over the ranks.

    The default op is Average. Operations pair across ranks by name, and unnamed ones by order.
    """
    rest = (op, prescale_factor, postscale_factor, process_set)
    if compression is not Compression.none:
        check_compressor(compression)
        check_tensor(tensor, name)
    compressed, context = compression.compress(tensor)
    reduced = _run(
        compressed,
        lambda value: allreduce_async(value, average, name, *rest),
        lambda gradient: allreduce(gradient, average, None, Compression.none, *rest),
    )
    return compression.decompress(reduced, context)


def allreduce_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """`allreduce` in place. Returns the tensor."""
    return _wait(
        allreduce_async_(tensor, average, name, op, prescale_factor, postscale_factor, process_set)
    )


def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Returns a copy of the root's tensor."""

    def pull(gradient: Tensor) -> Tensor:
        mean = allreduce(gradient, process_set=process_set)
        return mean if _native.rank() == root_rank else torch.zeros_like(mean)

    return _run(tensor, lambda value: broadcast_async(value, root_rank, name, process_set), pull)


def broadcast_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """`broadcast` in place. Returns the tensor."""
    return _wait(broadcast_async_(tensor, root_rank, name, process_set))


def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Concatenates the ranks' tensors along the first dimension, which may differ between them."""
    shape = getattr(tensor, "shape", ())

    def pull(gradient: Tensor) -> Tensor:
        rows = shape[0] if shape else 1
        all_rows = allgather(torch.tensor([rows], device="cpu"), process_set=process_set)
        first = int(all_rows[: process_set.rank()].sum())
        return allreduce(gradient, process_set=process_set)[first : first + rows].reshape(shape)

    return _run(tensor, lambda value: allgather_async(value, name, process_set), pull)
