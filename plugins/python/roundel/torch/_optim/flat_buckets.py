"""Reduces gradients on a GPU a bucket at a time: one copy, one event and one allreduce for each.

The buckets follow from the optimizer's list of parameters alone, so all ranks cut them alike.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import starmap
from typing import NamedTuple

import torch
from torch import Tensor

from roundel.common._mirroring.key_agreement import tag_shape
from roundel.common._ops import UNCOMPRESSED, submit
from roundel.common._process_sets import place_in
from roundel.torch._compat import copy_all, without_view_tracking
from roundel.torch._ops.cuda import keep_for_current_stream, take_over_from
from roundel.torch._ops.dlpack import to_dlpack
from roundel.torch._optim.gradient import GradientState, Origin, Tracked
from roundel.torch._optim.registered_buffers import registered_empty

# PyTorch's kernels are slower on tensors that are less aligned.
_ALIGNMENT = 16

_Form = tuple[str, torch.dtype, torch.Size, tuple[int, ...]]
"""A gradient's name and dtype, and its parameter's shape and strides."""


class _Layout(NamedTuple):
    """Where a bucket's gradients of one dtype lie in their buffer."""

    name: str
    positions: list[int]
    """The gradients' positions in the bucket, in the order of their names."""
    length: int
    places: list[tuple[torch.Size, tuple[int, ...], int]]
    """The arguments of `as_strided` for each gradient."""
    tag: tuple[int, int]
    """An empty shape that differs between ranks whose layouts do."""


def _layout_of(forms: Sequence[_Form], positions: list[int]) -> _Layout:
    """Places the gradients at these positions in one flat buffer.

    Each gets its parameter's memory order, which autograd and optimizers expect.
    """
    first, dtype = forms[positions[0]][:2]
    unit, length, places, orders = _ALIGNMENT // dtype.itemsize, 0, [], []
    for name, _, shape, given in map(forms.__getitem__, positions):
        strides = torch.empty_like(torch.empty_strided(shape, given, device="meta")).stride()
        places.append((shape, strides, length))
        orders.append((name, [(n, s) for n, s in zip(shape, strides, strict=True) if n != 1]))
        length += -(-shape.numel() // unit) * unit
    name = first if len(positions) == 1 else f"{first} and {len(positions) - 1} more"
    return _Layout(name, positions, length, places, tag_shape(repr(orders).encode()))


@functools.lru_cache(maxsize=4096)
def _layouts_of(forms: tuple[_Form, ...]) -> list[_Layout]:
    """Returns a layout for each dtype.

    The gradients are sorted by name, since backward may make them in another order on another rank.
    """
    by_dtype: dict[torch.dtype, list[int]] = {}
    for position in sorted(range(len(forms)), key=lambda position: forms[position][0]):
        by_dtype.setdefault(forms[position][1], []).append(position)
    return [_layout_of(forms, positions) for positions in by_dtype.values()]


def _buffer_of(members: Sequence[Tracked], grads: list[Tensor], layout: _Layout) -> Tensor | None:
    """Returns an earlier step's buffer, if backward has accumulated all the gradients in it."""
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
    """Returns a bucket buffer that overlaps no old gradient that the program still holds."""
    policy, flat = first.policy, None
    # NCCL never sees a compressed bucket itself, only its copy in the fusion buffer.
    if like.is_cuda and policy.in_engine == UNCOMPRESSED and place_in(policy.ranks)[1] > 1:
        flat = registered_empty(first.bucket, like, length)
    return like.new_empty(length) if flat is None else flat


def _gather(bucket: Sequence[Tracked], dense: list[Tensor], layout: _Layout) -> Callable[[], int]:
    """Brings the gradients into one buffer, and returns a function that starts its allreduce."""
    members = list(map(bucket.__getitem__, layout.positions))
    grads = list(map(dense.__getitem__, layout.positions))
    first = members[0][1]
    kept: list[Tensor] = []
    results: list[Tensor] = []
    if (flat := _buffer_of(members, grads, layout)) is None:
        flat = _new_buffer(first, grads[0], layout.length)
        with without_view_tracking():
            parts = list(starmap(flat.as_strided, layout.places))
        copy_all(parts, grads)
        for (parameter, gradient), grad, part in zip(members, grads, parts, strict=True):
            if gradient.origin is Origin.CREATED and not grad.requires_grad:
                parameter.grad = part
            else:  # Keep the tensor: the program may hold it, or need its create_graph=True graph.
                kept.append(grad.data)
                results.append(part)

    def finish(_: object) -> None:
        keep_for_current_stream([flat])
        if kept:
            copy_all(kept, results)

    capsules = [to_dlpack(flat), to_dlpack(flat.new_empty(layout.tag))]
    request = first.policy.request(layout.name)._replace(compression=first.policy.in_engine)
    return lambda: submit(request, capsules, None, (), finish)


def _written_in(stream: object, members: Sequence[Tracked]) -> Iterator[Tensor | None]:
    return (parameter.grad for parameter, gradient in members if gradient.stream is stream)


@torch.no_grad()
def start_bucket(members: Sequence[Tracked]) -> list[int]:
    """Starts an allreduce for each dtype among the gradients, and returns the handles."""
    grads, forms = [], []
    ordered: set[int] = set()  # Streams by their ids, since their hash is computed in Python.
    for parameter, gradient in members:
        if id(stream := gradient.stream) not in ordered:
            take_over_from(stream, _written_in(stream, members))
            ordered.add(id(stream))
        grads.append(grad := gradient.contribution(parameter))
        forms.append((gradient.name, grad.dtype, parameter.shape, parameter.stride()))
    # Nothing starts unless there is memory for all.
    starts = [_gather(members, grads, layout) for layout in _layouts_of(tuple(forms))]
    return [start() for start in starts]
