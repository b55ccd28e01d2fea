"""The allreduce of sparse tensors."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from roundel import _native
from roundel.common._ops import Average, Request, Sum, choose_op
from roundel.common._process_sets import ProcessSet, Ranks, global_process_set, place_in, ranks_of
from roundel.torch._compat import sparse_values
from roundel.torch._ops.submit import start


def start_sparse(
    tensor: Tensor,
    name: str | None,
    op: int,
    ranks: Ranks,
    deliver: Callable[[Tensor], Tensor] = lambda total: total,
) -> int:
    """Starts the reduction, and returns its handle. The result is coalesced."""
    if op not in (Average, Sum):
        raise ValueError("a sparse tensor can be reduced only with Average or Sum")
    merged = tensor.detach().coalesce()
    shape, divisor = tensor.shape, place_in(ranks)[1] if op == Average else 1

    def add_up(gathered: list[Tensor]) -> Tensor:
        indices, values, _ = gathered
        total = torch.sparse_coo_tensor(
            indices.t(), values, shape, check_invariants=False
        ).coalesce()
        if divisor > 1:
            exact = values.is_floating_point() or values.is_complex()
            sparse_values(total).div_(divisor, rounding_mode=None if exact else "trunc")
        return deliver(total)

    # An empty tensor whose shape and dtype make the engine refuse different shapes or ops.
    shape_tag = merged.indices().new_empty(
        (0, *shape), dtype=torch.int8 if op == Sum else torch.uint8
    )
    parts = [merged.indices().t(), merged.values(), shape_tag]
    return start(Request("allgather", name, ranks), parts, add_up)


def sparse_allreduce_async(
    tensor: Tensor,
    name: str | None = None,
    op: int | None = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[[], Tensor]:
    """Starts the reduction of a sparse tensor. Repeated indices are merged before they are sent.

    Args:
        tensor: A sparse COO tensor.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        op: Average (the default) or Sum.
        process_set: The ranks that take part.

    Returns:
        A function that waits for the result, and returns it coalesced.

    Raises:
        TypeError: The tensor is not sparse.
        ValueError: The op is neither Average nor Sum.
    """
    if not isinstance(tensor, Tensor) or not tensor.is_sparse:
        raise TypeError(
            "the tensor must be a sparse COO tensor; for a dense one use allreduce_async"
        )
    handle = start_sparse(tensor, name, choose_op(None, op), ranks_of(process_set))
    return functools.cache(lambda: _native.synchronize(handle))
