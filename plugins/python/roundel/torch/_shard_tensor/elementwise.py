"""Operations on single elements, which run on this rank's rows."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from roundel import _native
from roundel.common._types import Function
from roundel.torch._compat import (
    sparse_values,
)
from roundel.torch._shard_tensor.tensor import (
    NonScalingEdit,
    ShardTensor,
    Squaring,
    derived,
    name_set,
    note_write,
)

CASTS = name_set(
    """clone contiguous to type type_as cpu cuda float double half bfloat16 bool int long coalesce
    to_dense"""
)
_FILLS = name_set("copy fill zero constant zeros_like ones_like empty_like full_like")
RANDOM = name_set(
    """normal uniform kaiming_uniform bernoulli exponential random log_normal cauchy rand_like
    randn_like dropout"""
)
_ELEMENTWISE = name_set(
    """square clip absolute multiply divide subtract masked_fill isfinite isnan isinf isclose relu
    softshrink expand_as __rsub__ __rdiv__ __rpow__ __eq__ __invert__ __and__ __or__ __iand__
    __ior__ __floordiv__ __mod__"""
)
_SCALINGS = name_set("mul div multiply divide true_divide zero")


@functools.cache
def is_elementwise(kind: str) -> bool:
    if kind in CASTS | _FILLS | RANDOM | _ELEMENTWISE:
        return True
    packet = getattr(torch.ops.aten, kind, None) if not kind.startswith("_") else None
    overloads: list[str] = getattr(packet, "overloads", list)()
    return any(torch.Tag.pointwise in getattr(packet, each).tags for each in overloads)


def own_part_of(value: Any, self: ShardTensor, action: str) -> Any:
    """Returns the part of an operand that belongs with this rank's elements."""
    part, ids = self.part, self.part.layout.ids
    if not isinstance(value, Tensor) or value is self or part.role == "gauge":
        return value
    if isinstance(value, ShardTensor):
        theirs = value.part
        is_alike = (theirs.length, theirs.layout.placement) == (part.length, part.layout.placement)
        if not is_alike or value.dim() != self.dim() or theirs.role == "row":
            theirs.refuse(action)
        return value
    if value.dim() > self.dim():
        part.refuse(action)
    if value.dim() < self.dim() or not part.has_rows or len(value) != part.length:
        return value
    if getattr(value, "ids", None) == ids:  # An entry of a state_dict.
        return vars(value)["own"]
    return (value.to_dense() if value.is_sparse else value)[ids.start : ids.stop : ids.step]


def edit_of(kind: str, self: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    """Describes an operation on a gradient. Two scalings are equal if their factors are."""
    if kind == "mul" and args[0] is not self:
        args = args[::-1]
    if args[0] is not self or kwargs or len(args) > 2:
        return NonScalingEdit()
    other: Any = args[1] if len(args) > 1 else None
    is_tensor = isinstance(other, Tensor)
    if kind == "square" or (kind == "mul" and other is self):
        return Squaring()
    if kind == "pow" and not is_tensor and other == 2:
        return Squaring()
    if kind not in _SCALINGS or isinstance(other, ShardTensor) or (is_tensor and other.numel() > 1):
        return NonScalingEdit()
    return kind, id(other) if is_tensor else None, other


@contextmanager
def own_random_numbers(like: Tensor, kwargs: Mapping[str, object]) -> Iterator[None]:
    """Gives each rank its own random numbers. With one seed, the ranks' rows would be equal."""
    device, generator = like.device, kwargs.get("generator")
    on_gpu = device.type == "cuda" and torch.cuda.is_initialized()
    if not isinstance(generator, torch.Generator):
        generator = (
            torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
        )
    seed = int(torch.randint(2**62, (), generator=generator, device=generator.device))
    state = generator.get_state()
    generator.manual_seed(seed + _native.rank())
    try:
        yield
    finally:
        generator.set_state(state)


def run_elementwise(
    self: ShardTensor,
    func: Function,
    kind: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    is_in_place: bool,
) -> object:
    part, action = self.part, f"compute {kind.strip('_')} with that tensor"
    own: Sequence[Any] = (
        args if kind in CASTS else [own_part_of(value, self, action) for value in args]
    )
    named = {key: own_part_of(value, self, action) for key, value in kwargs.items()}
    target, own_target = (args[0], own[0]) if is_in_place else (kwargs.get("out"), named.get("out"))
    if own_target is not target and not hasattr(target, "own"):
        return NotImplemented  # The target would lack the other ranks' rows.
    edits = [] if kind in CASTS else [edit_of(kind, self, args, kwargs)]
    if is_in_place and own[0].is_sparse:
        # Work on the values, since PyTorch cannot clamp a sparse tensor, and scaling one in place
        # may not change the tensor that it is a view of.
        is_scaling = kind != "zero" and isinstance(edits[0], tuple)
        if is_scaling or kind.startswith(("clamp", "clip")):
            own = [sparse_values(own[0]), *own[1:]]
    if kind in RANDOM:
        with own_random_numbers(self, kwargs):
            result = func(*own, **named)
    else:
        result = func(*own, **named)
    if target is None:
        return derived(result, part, *edits)
    if isinstance(target, ShardTensor):
        note_write(target.part, edits[0] if target is args[0] else NonScalingEdit())
    return target
