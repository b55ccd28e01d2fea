"""The collectives that do no arithmetic. Asynchronous ones return a handle for `synchronize`."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from roundel import _native
from roundel.common._ops import Request, barrier_among
from roundel.common._process_sets import ProcessSet, global_process_set, ranks_of
from roundel.common._types import Capsule
from roundel.torch._compat import is_compiling, is_dynamo_compiling
from roundel.torch._ops import user_reductions
from roundel.torch._ops.custom_op import apply
from roundel.torch._ops.dispatch import (
    NOT_SIMPLE,
    Handle,
    as_group,
    begin,
    begin_in_place,
    only,
    pair,
    run,
    synchronize,
)
from roundel.torch._ops.dlpack import from_dlpack
from roundel.torch._ops.submit import Splits, count_call


def _gather_if_simple(
    start: Callable[..., Capsule | None], tensor: Tensor, name: str | None, process_set: ProcessSet
) -> Tensor | None:
    """The short path, for an ordinary tensor in host memory that autograd need not see."""
    if (
        process_set is not global_process_set
        or is_dynamo_compiling()
        or user_reductions.is_watching
    ):
        return None
    if (rows := start(tensor, name)) is None:
        return None
    count_call(name, ())
    return from_dlpack(rows)


def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Copies a tensor from one rank to all.

    Args:
        tensor: This rank's input.
        root_rank: The rank to copy from, numbered within the whole job.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        process_set: The ranks that take part.

    Returns:
        A copy of the root's tensor. It is differentiable.

    Raises:
        ValueError: An argument is invalid.
        HorovodInternalError: The ranks disagree, or one has failed.
    """
    return run(Request("broadcast", name, ranks_of(process_set), root=root_rank), [tensor])[0]


def broadcast_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Runs `broadcast` in place.

    Args:
        tensor: This rank's input.
        root_rank: The rank to copy from, numbered within the whole job.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        process_set: The ranks that take part.

    Returns:
        The same tensor.

    Raises:
        ValueError: An argument is invalid.
        HorovodInternalError: The ranks disagree, or one has failed.
    """
    handle = NOT_SIMPLE
    if process_set is global_process_set and not is_dynamo_compiling():
        handle = _native.broadcast_if_simple(tensor, name, root_rank, True)
    if handle == NOT_SIMPLE:
        synchronize(broadcast_async_(tensor, root_rank, name, process_set))
    elif handle >= 0:
        _native.synchronize(handle)
    return tensor


def broadcast_async(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Starts `broadcast`. Do not change the tensor until the operation has ended.

    Args:
        tensor: This rank's input.
        root_rank: The rank to copy from, numbered within the whole job.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        process_set: The ranks that take part.

    Returns:
        A handle, for which `synchronize` returns the result.

    Raises:
        ValueError: An argument is invalid. `synchronize` raises the errors of the operation.
    """
    return begin(Request("broadcast", name, ranks_of(process_set), root=root_rank), [tensor], only)


def broadcast_async_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Starts `broadcast_`. Do not use the tensor until the operation has ended.

    Args:
        tensor: This rank's input.
        root_rank: The rank to copy from, numbered within the whole job.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        process_set: The ranks that take part.

    Returns:
        A handle, for which `synchronize` returns the same tensor.

    Raises:
        ValueError: An argument is invalid. `synchronize` raises the errors of the operation.
    """
    if process_set is global_process_set and not is_dynamo_compiling():
        handle = _native.broadcast_if_simple(tensor, name, root_rank, False)
        if handle >= 0:
            return handle
    request = Request("broadcast", name, ranks_of(process_set), root=root_rank)
    return begin_in_place(request, [tensor], only)


def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Concatenates the ranks' tensors along the first dimension, in which they may differ.

    Args:
        tensor: This rank's input.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        process_set: The ranks that take part.

    Returns:
        The rows of all ranks, in rank order. It is differentiable.

    Raises:
        ValueError: An argument is invalid.
        HorovodInternalError: The ranks disagree, or one has failed.
    """
    if (rows := _gather_if_simple(_native.allgather_if_simple, tensor, name, process_set)) is None:
        return run(Request("allgather", name, ranks_of(process_set)), [tensor])[0]
    return rows


def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Handle:
    """Starts `allgather`. Do not change the tensor until the operation has ended.

    Args:
        tensor: This rank's input.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        process_set: The ranks that take part.

    Returns:
        A handle, for which `synchronize` returns the result.

    Raises:
        ValueError: An argument is invalid. `synchronize` raises the errors of the operation.
    """
    return begin(Request("allgather", name, ranks_of(process_set)), [tensor], only)


def grouped_allgather(
    tensors: Iterable[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Tensor]:
    """Runs `allgather` on several tensors as one operation.

    Args:
        tensors: This rank's inputs.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        process_set: The ranks that take part.

    Returns:
        A result for each tensor.

    Raises:
        ValueError: An argument is invalid.
        HorovodInternalError: The ranks disagree, or one has failed.
    """
    return run(Request("allgather", name, ranks_of(process_set)), as_group(tensors))


def grouped_allgather_async(
    tensors: Iterable[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> Handle:
    """Starts `grouped_allgather`. Do not change the tensors until the operation has ended.

    Args:
        tensors: This rank's inputs.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        process_set: The ranks that take part.

    Returns:
        A handle, for which `synchronize` returns the list of results.

    Raises:
        ValueError: An argument is invalid. `synchronize` raises the errors of the operation.
    """
    return begin(Request("allgather", name, ranks_of(process_set)), as_group(tensors), list)


def alltoall(
    tensor: Tensor,
    splits: Splits = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor | tuple[Tensor, Tensor]:
    """Sends some rows to each rank, and concatenates the rows that arrive.

    Args:
        tensor: This rank's input.
        splits: How many rows to send to each rank. By default all get equally many.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        process_set: The ranks that take part.

    Returns:
        The rows. With `splits`, a pair of the rows and how many came from each rank.

    Raises:
        ValueError: An argument is invalid.
        HorovodInternalError: The ranks disagree, or one has failed.
    """
    if splits is None:
        rows = _gather_if_simple(_native.alltoall_if_simple, tensor, name, process_set)
        if rows is not None:
            return rows
    results = run(Request("alltoall", name, ranks_of(process_set)), [tensor], splits)
    return only(results) if splits is None else pair(results)


def alltoall_async(
    tensor: Tensor,
    splits: Splits = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Starts `alltoall`. Do not change the tensor until the operation has ended.

    Args:
        tensor: This rank's input.
        splits: How many rows to send to each rank. By default all get equally many.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        process_set: The ranks that take part.

    Returns:
        A handle, for which `synchronize` always returns `(rows, received_splits)`.

    Raises:
        ValueError: An argument is invalid. `synchronize` raises the errors of the operation.
    """
    return begin(Request("alltoall", name, ranks_of(process_set)), [tensor], pair, splits)


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Waits until all ranks have called it.

    Args:
        process_set: The ranks that take part.

    Raises:
        HorovodInternalError: The ranks disagree, or one has failed.
    """
    if is_compiling():
        apply(Request("barrier", None, ranks_of(process_set)), [torch.zeros(1, device="cpu")])
    else:
        barrier_among(ranks_of(process_set))
