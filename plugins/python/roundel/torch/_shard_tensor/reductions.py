"""Sums, norms and the like, which cover the rows of all ranks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from roundel import _native
from roundel.common._ops import Request
from roundel.common._types import Function
from roundel.torch._ops.dispatch import run
from roundel.torch._shard_tensor.tensor import (
    NonScalingEdit,
    ShardTensor,
    Squaring,
    derived,
    edits_of,
    name_set,
    whole_shape,
)

NORMS = name_set("norm linalg_norm linalg_vector_norm")
_COMBINED_BY: dict[str, Function] = {
    "sum": torch.sum, "count_nonzero": torch.sum, "mean": torch.sum, "any": torch.any,
    "all": torch.all, "max": torch.amax, "amax": torch.amax, "min": torch.amin, "amin": torch.amin,
}  # fmt: skip
REDUCTIONS = NORMS | _COMBINED_BY.keys() | {"std", "var"}


def parse_reduction(
    self: Tensor, kind: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[dict[str, Any], list[int]]:
    """Returns a reduction's arguments by name, and the dimensions that it runs over."""
    given = dict(zip(("p", "dim", "keepdim")[kind not in NORMS :], args, strict=False)) | kwargs
    dim = given.get("dim", given.get("axis"))
    listed = [dim] if isinstance(dim, int) else dim or range(self.dim())
    return given, [each % self.dim() for each in listed]


def reduce_shard(
    self: ShardTensor, func: Function, kind: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> object:
    """Returns NotImplemented if the ranks' results cannot be combined."""
    part = self.part
    given, dims = parse_reduction(self, kind, args, kwargs)
    dim, order = given.get("dim", given.get("axis")), given.get("p", given.get("ord"))
    order = 2 if order in (None, "fro") else order
    if isinstance(dim, bool) or given.get("out") is not None or isinstance(order, str):
        return NotImplemented
    if part.role == "gauge":
        return func(_gauge_for(self, kind, order), *args, **kwargs)
    if 0 not in dims:
        result = func(self, *args, **kwargs)
        if isinstance(result, tuple):
            return type(result)([derived(each, part, NonScalingEdit()) for each in result])
        return derived(result, part, NonScalingEdit())
    is_of_matrix = kind == "linalg_norm" and len(dims) > 1 and given.get("ord", given.get("p"))
    if (is_of_matrix and is_of_matrix != "fro") or order <= 0:
        return NotImplemented
    if dim is not None and kind in ("max", "min"):
        return NotImplemented
    if kind in ("mean", "std", "var") and part.length is None:
        return NotImplemented
    result = _from_gauge(self, kind, order) if len(dims) == self.dim() else None
    if result is None and kind in ("std", "var"):
        result = NotImplemented if args or kwargs else _spread(self, kind)
    elif result is None:
        result = _from_all_ranks(derived(self.to(given.get("dtype")), part), kind, order, dims)
    if result is NotImplemented:
        return result
    if given.get("keepdim", given.get("keepdims")):
        result = result.reshape([1 if d in dims else n for d, n in enumerate(self.shape)])
    return result.to(given.get("dtype") or result.dtype)


def _gauge_for(self: ShardTensor, kind: str, order: float) -> Tensor:
    """Returns what to reduce in place of a gauge's gradient."""
    if self.dtype is torch.bool:  # As in a search for overflows.
        return self
    if not self.part.layout.is_fused:
        # The weight's gradient already gives the whole table's result.
        return torch.zeros_like(self)
    is_sum_of_squares = kind == "sum" and _is_squared(self.part.edits)
    if not (is_sum_of_squares or (kind in NORMS and order == 2) or kind in ("any", "all")):
        raise ValueError(
            f"only the 2-norm of the gradient of fused table {self.part.layout.name!r} is known, "
            f"and not this {kind}: use that norm, or leave the table out"
        )
    return self


def _is_squared(edits: list[object] | None) -> bool:
    return bool(edits and isinstance(edits[-1], Squaring))


def gauge_of(gradient: ShardTensor, is_squared: bool = False) -> Tensor | None:
    """Returns the gauge's gradient, if it still has this one's 2-norm."""
    shard, edits = gradient.part.layout.shard(), gradient.part.edits
    if edits is None or shard is None or (gauge := shard.gauge.grad) is None:
        return None
    return gauge if (edits[:-1] if is_squared else edits) == edits_of(gauge) else None


def _from_gauge(self: ShardTensor, kind: str, order: float) -> Tensor | None:
    """Returns a gradient's 2-norm or sum of squares without communication, if it can."""
    is_sum = kind == "sum" and _is_squared(self.part.edits)
    gauge = gauge_of(self, is_sum) if is_sum or (kind in NORMS and order == 2) else None
    if gauge is None:
        return None
    result: Tensor = gauge.square().sum() if is_sum else torch.linalg.vector_norm(gauge)
    return result.to(self.device, self.dtype)


def _spread(self: ShardTensor, kind: str) -> Tensor:
    dims, count = list(range(self.dim())), math.prod(whole_shape(self))
    centered = derived(self.to_dense() - _from_all_ranks(self, "mean", 2, dims), self.part)
    deviation = _from_all_ranks(centered, "norm", 2, dims) / math.sqrt(count - 1)
    return deviation if kind == "std" else deviation.square()


def _from_all_ranks(self: ShardTensor, kind: str, order: float, dims: list[int]) -> Tensor:
    def combine(values: Tensor, over: Sequence[int]) -> Tensor:
        for dim in sorted(over, reverse=True):
            is_norm = kind in NORMS
            values = values.norm(order, dim) if is_norm else _COMBINED_BY[kind](values, dim)
        return values

    name, own = self.part.layout.name, self.to_dense()
    own = own != 0 if kind == "count_nonzero" else own
    own = combine(own, [dim for dim in dims if dim])
    # An empty shard sends nothing, but still takes part in backward.
    padded = own if len(own) else torch.cat([own, own.new_zeros(1, *own.shape[1:])])
    own = combine(padded, [0]).unsqueeze(0)[: len(own)]
    label = f"roundel.{kind} of table {name!r}, which all ranks must compute"
    # A rank that has joined would add nothing, and get no gradient.
    if len(_native.exchange(b"", label, None)) < _native.size():
        self.part.refuse(
            f"compute {kind} while a rank has joined",
            "Give all ranks equally many batches, which may be empty",
        )
    result = combine(run(Request("allgather", f"roundel.tables.{name}", ()), [own])[0], [0])
    if kind == "mean":
        return result / math.prod(whole_shape(self)[dim] for dim in dims)
    return result
