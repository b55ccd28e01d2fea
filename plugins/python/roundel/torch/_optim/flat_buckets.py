"""Reduces gradients on a GPU a bucket at a time: one copy, one event and one allreduce for each.

The buckets follow from the optimizer's list of parameters alone, so all ranks cut them alike.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from roundel.common._compression import split_compressor
from roundel.common._mirroring.key_agreement import tag_shape
from roundel.common._ops import UNCOMPRESSED, submit
from roundel.common._process_sets import place_in
from roundel.torch._compat import copy_all
from roundel.torch._ops.cuda import keep_for_current_stream, take_over_from
from roundel.torch._ops.dlpack import to_dlpack
from roundel.torch._optim.gradient import GradientState, Origin, Tracked
from roundel.torch._optim.registered_buffers import registered_empty

# PyTorch's kernels are slower on tensors that are less aligned.
_ALIGNMENT = 16

_Form = tuple[str, torch.Size, tuple[int, ...]]
"""A parameter's name, shape and strides."""


class _Layout(NamedTuple):
    length: int
    places: list[tuple[torch.Size, tuple[int, ...], int]]
    """The arguments of `as_strided` for each gradient."""
    tag: tuple[int, int]
    """An empty shape that differs between ranks whose layouts do."""


@functools.lru_cache(maxsize=4096)
def _layout_of(forms: tuple[_Form, ...], element_size: int) -> _Layout:
    """Each gradient gets its parameter's memory order, which autograd and optimizers expect."""
    unit, length, places, orders = _ALIGNMENT // element_size, 0, [], []
    for name, shape, given in forms:
        strides = torch.empty_like(torch.empty_strided(shape, given, device="meta")).stride()
        places.append((shape, strides, length))
        orders.append((name, [(n, s) for n, s in zip(shape, strides, strict=True) if n != 1]))
        length += -(-shape.numel() // unit) * unit
    return _Layout(length, places, tag_shape(repr(orders).encode()))


def _buffer_of(members: Sequence[Tracked], grads: list[Tensor], layout: _Layout) -> Tensor | None:
    """Returns the buffer of an earlier step, if backward has added to all gradients in there."""
    storage, size = grads[0].untyped_storage(), grads[0].element_size()
    for (_, gradient), grad, (_, strides, offset) in zip(
        members, grads, layout.places, strict=True
    ):
        is_in_place = grad.data_ptr() == storage.data_ptr() + offset * size
        if gradient.origin is not Origin.ADDED or not is_in_place or grad.stride() != strides:
            return None
    fits = storage.nbytes() == layout.length * size
    return grads[0].data.as_strided((layout.length,), (1,), 0) if fits else None


def _new_buffer(first: GradientState, like: Tensor, length: int) -> Tensor:
    """Returns memory that holds no gradient which the program has kept."""
    policy, flat = first.policy, None
    # NCCL never sees a compressed bucket itself, only its copy in the fusion buffer.
    is_direct = split_compressor(policy.compression)[0] == UNCOMPRESSED
    if like.is_cuda and is_direct and place_in(policy.ranks)[1] > 1:
        flat = registered_empty(first.bucket, like, length)
    return like.new_empty(length) if flat is None else flat


def _gather(members: Sequence[Tracked], grads: list[Tensor]) -> Callable[[], int]:
    """Brings the gradients into one buffer, and returns a function that starts its allreduce."""
    layout = _layout_of(
        tuple((gradient.name, p.shape, p.stride()) for p, gradient in members),
        grads[0].element_size(),
    )
    first = members[0][1]
    kept: list[Tensor] = []
    results: list[Tensor] = []
    if (flat := _buffer_of(members, grads, layout)) is None:
        flat = _new_buffer(first, grads[0], layout.length)
        # Unlike views, these do not share a version counter.
        parts = [flat.as_strided(*place).data for place in layout.places]
        copy_all(parts, grads)
        for (parameter, gradient), grad, part in zip(members, grads, parts, strict=True):
            if gradient.origin is Origin.CREATED and not grad.requires_grad:
                parameter.grad = part
            else:  # The program may hold it, or the graph that create_graph=True asked for.
                kept.append(grad.data)
                results.append(part)

    def finish(_: object) -> None:
        keep_for_current_stream([flat])
        if kept:
            copy_all(kept, results)

    name = first.name if len(members) == 1 else f"{first.name} and {len(members) - 1} more"
    in_engine = split_compressor(first.policy.compression)[0]
    capsules = [to_dlpack(flat), to_dlpack(flat.new_empty(layout.tag))]
    request = first.policy.request(name)._replace(compression=in_engine)
    return lambda: submit(request, capsules, None, (), finish)


@torch.no_grad()
def start_bucket(members: Sequence[Tracked]) -> list[int]:
    """Starts an allreduce for each dtype among the gradients, and returns the handles."""
    by_dtype: dict[torch.dtype, tuple[list[Tracked], list[Tensor]]] = {}
    by_stream: dict[torch.cuda.Stream | None, list[Tensor | None]] = {}
    for parameter, gradient in members:
        by_stream.setdefault(gradient.stream, []).append(parameter.grad)
    for stream, written in by_stream.items():
        take_over_from(stream, written)
    for member in sorted(members, key=lambda member: member[1].name):
        grad = member[1].contribution(member[0])
        alike, grads = by_dtype.setdefault(grad.dtype, ([], []))
        alike.append(member)
        grads.append(grad)
    # Nothing starts unless there is memory for all.
    starts = [_gather(*group) for group in by_dtype.values()]
    return [start() for start in starts]
