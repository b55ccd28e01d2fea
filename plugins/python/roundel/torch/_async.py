"""Collectives that return a handle for `synchronize`. Leave their tensors alone until then."""

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack

from roundel import _native
from roundel.common._ops import ProcessSet, check_process_set, choose_op, global_process_set
from roundel.torch._tensors import as_input, copying_back_to


def allreduce_async(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts `allreduce` into a new tensor."""
    check_process_set(process_set)
    source = as_input(tensor, name)
    output = torch.empty_like(source)
    return _native.allreduce(
        to_dlpack(source),
        to_dlpack(output),
        name,
        choose_op(average, op),
        prescale_factor,
        postscale_factor,
        output,
        None,
    )


def allreduce_async_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts `allreduce` in place."""
    check_process_set(process_set)
    source = as_input(tensor, name)
    return _native.allreduce(
        to_dlpack(source),
        None,
        name,
        choose_op(average, op),
        prescale_factor,
        postscale_factor,
        source,
        None if source is tensor else copying_back_to(tensor),
    )


def broadcast_async(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts `broadcast` into a new tensor."""
    check_process_set(process_set)
    source = as_input(tensor, name)
    output = torch.empty_like(source)
    return _native.broadcast(to_dlpack(source), to_dlpack(output), name, root_rank, output, None)


def broadcast_async_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts `broadcast` in place."""
    check_process_set(process_set)
    source = as_input(tensor, name)
    finish = None if source is tensor else copying_back_to(tensor)
    return _native.broadcast(to_dlpack(source), None, name, root_rank, source, finish)


def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Starts `allgather`."""
    check_process_set(process_set)
    return _native.allgather(to_dlpack(as_input(tensor, name)), name, from_dlpack)
