"""The collectives that do no arithmetic. Asynchronous ones return a handle for `synchronize`."""

from collections.abc import Iterable

import torch
from torch import Tensor

from roundel.common._ops import Request, barrier_among
from roundel.common._process_sets import ProcessSet, global_process_set, ranks_of
from roundel.torch._compat import is_compiling
from roundel.torch._ops.custom_op import apply
from roundel.torch._ops.dispatch import (
    Handle,
    as_group,
    begin,
    begin_in_place,
    only,
    pair,
    run,
    synchronize,
)
from roundel.torch._ops.submit import Splits


def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Returns a copy of the root's tensor. `root_rank` is a rank of the job, also in a set."""
    return run(Request("broadcast", name, ranks_of(process_set), root=root_rank), [tensor])[0]


def broadcast_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """`broadcast` in place. Returns the tensor."""
    synchronize(broadcast_async_(tensor, root_rank, name, process_set))
    return tensor


def broadcast_async(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Starts `broadcast`."""
    return begin(Request("broadcast", name, ranks_of(process_set), root=root_rank), [tensor], only)


def broadcast_async_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Starts `broadcast_`."""
    request = Request("broadcast", name, ranks_of(process_set), root=root_rank)
    return begin_in_place(request, [tensor], only)


def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Concatenates the ranks' tensors along the first dimension, which may differ between them."""
    return run(Request("allgather", name, ranks_of(process_set)), [tensor])[0]


def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Handle:
    """Starts `allgather`."""
    return begin(Request("allgather", name, ranks_of(process_set)), [tensor], only)


def grouped_allgather(
    tensors: Iterable[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Tensor]:
    """`allgather` on several tensors as one operation."""
    return run(Request("allgather", name, ranks_of(process_set)), as_group(tensors))


def grouped_allgather_async(
    tensors: Iterable[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> Handle:
    """Starts `grouped_allgather`."""
    return begin(Request("allgather", name, ranks_of(process_set)), as_group(tensors), list)


def alltoall(
    tensor: Tensor,
    splits: Splits = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor | tuple[Tensor, Tensor]:
    """Sends each rank some rows, and concatenates those that arrive.

    With `splits`, the rows for each rank, it returns `(output, received_splits)`.
    """
    results = run(Request("alltoall", name, ranks_of(process_set)), [tensor], splits)
    return only(results) if splits is None else pair(results)


def alltoall_async(
    tensor: Tensor,
    splits: Splits = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Starts `alltoall`, whose result is then always `(output, received_splits)`."""
    return begin(Request("alltoall", name, ranks_of(process_set)), [tensor], pair, splits)


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Returns once all ranks have called it."""
    if is_compiling():
        apply(Request("barrier", None, ranks_of(process_set)), [torch.zeros(1, device="cpu")])
    else:
        barrier_among(ranks_of(process_set))
