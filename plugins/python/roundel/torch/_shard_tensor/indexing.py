"""Sizes, views and indexes. A write goes to the rank that owns the row."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from roundel import _native
from roundel.common._types import Function
from roundel.torch._compat import RAW_VALUES
from roundel.torch._ops.tensors import checksum
from roundel.torch._shard_tensor.elementwise import own_part_of, run_elementwise
from roundel.torch._shard_tensor.tensor import (
    NonScalingEdit,
    ShardInfo,
    ShardTensor,
    covered,
    dim_of,
    name_set,
    note_write,
    view_of,
    whole_shape,
)

_ALIASES = name_set("data detach values _values view reshape flatten ravel")
_MAY_KEEP_ROWS = name_set("normalize renorm unsqueeze squeeze")
_SIZES: dict[str, Callable[..., object]] = {
    "shape": lambda shape: shape,
    "size": lambda shape, dim=None: shape if dim is None else shape[dim],
    "numel": math.prod,
    "nelement": math.prod,
    "__len__": lambda shape: shape[0],
}


def select_from(
    self: ShardTensor, func: Function, kind: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> object:
    """Sizes, views and indexes. Returns NotImplemented if it needs the rows of other ranks."""
    part = self.part
    if kind in _SIZES:
        return _SIZES[kind](whole_shape(self), *args[1:], **kwargs)
    if kind in ("detach", "values", RAW_VALUES):
        return view_of(func(self), part, part.length if kind == "detach" else None)
    if kind in _ALIASES and not kwargs and args[1:] in ((), (-1,), ((-1,),), ([-1],)):
        length = None if part.length is None else math.prod(whole_shape(self))
        return view_of(func(*args), part, length)
    if part.role == "gauge":
        return NotImplemented
    if kind in _MAY_KEEP_ROWS:
        dim = dim_of(kind, args, kwargs)
        # Unlike the others, renorm's dimension is the one that it keeps apart.
        if (dim % (self.dim() + (kind == "unsqueeze")) == 0) != (kind == "renorm"):
            return NotImplemented
        if func.__name__ in ("unsqueeze", "squeeze"):  # A write to a view edits the original.
            return view_of(func(*args, **kwargs), part, part.length)
        return run_elementwise(self, func, kind, args, kwargs, func.__name__.endswith("_"))
    if kind in ("__getitem__", "__setitem__") and part.has_rows and not self.is_sparse:
        first, *rest = args[1] if isinstance(args[1], tuple) and args[1] else (args[1],)
        if all(isinstance(each, int | slice | None) for each in rest):
            return (_read if len(args) == 2 else _write)(self, first, tuple(rest), *args[2:])
    return NotImplemented


def _is_all_rows(self: ShardTensor, first: object, rest: tuple[object, ...]) -> bool:
    if first is ...:
        return sum(each is not None for each in rest) < self.dim()
    return isinstance(first, slice) and first == slice(None)


def _is_id(index: object) -> bool:
    return isinstance(index, numbers.Integral) and not isinstance(index, bool)


def _read(self: ShardTensor, first: Any, rest: tuple[Any, ...]) -> object:
    part, ids = self.part, self.part.layout.ids
    if _is_all_rows(self, first, rest):
        if rest and part.edits is not None:
            part.edits.append(NonScalingEdit())  # The view's edits cover only some columns.
        return view_of(self[(first, *rest)], part, part.length)
    if not _is_id(first) or part.role != "weight":
        return NotImplemented
    # The result can only be written to, as in weight.data[padding].zero_().
    id_ = range(part.layout.rows)[first]
    row = self[ids.index(id_)] if id_ in ids else self.new_zeros(self.shape[1:])
    return covered(row[rest], ShardInfo(part.layout, "row", None, row_id=id_))


def _is_that_row(value: Tensor, self: ShardTensor, index: int) -> bool:
    """Whether `value` is `self[index]`, with all of the table's columns."""
    layout, shard = self.part.layout, self.part.layout.shard()
    if not isinstance(value, ShardTensor) or shard is None or self.part.role != "weight":
        return False
    row = ShardInfo(layout, "row", None, row_id=range(layout.rows)[index])
    return value.part == row and value.shape == self.shape[1:] == shard.weight.shape[1:]


def _write(self: ShardTensor, first: Any, rest: tuple[Any, ...], value: Any) -> object:
    part, action = self.part, "write that value"
    value = value if isinstance(value, Tensor) else self.new_tensor(value)
    if _is_id(first) and not rest and _is_that_row(value, self, first):
        return None  # The end of `weight[id] += x`, which has changed the row in place.
    if not isinstance(first, slice | Tensor | None) and first is not ...:
        first = torch.as_tensor(first)
    is_mask = isinstance(first, Tensor) and first.dtype is torch.bool
    if _is_all_rows(self, first, rest):
        view: Any = view_of(self[(first, *rest)], part, part.length)
        view.copy_(own_part_of(value, view, action))
    elif is_mask and value.dim() == 0 and (isinstance(first, ShardTensor) or first.dim() > 1):
        column: tuple[Any, ...] = (slice(None), *[0] * (self.dim() - first.dim()))
        like: Any = view_of(self[column], part, part.length)
        self[(own_part_of(first, like, action), *rest)] = value
    elif isinstance(first, ShardTensor) or isinstance(value, ShardTensor):
        part.refuse(action)
    else:
        ids, own = ids_to_write(first, part).to(self.device), part.layout.ids
        is_own = (ids >= own.start) & (ids < own.stop) & ((ids - own.start) % own.step == 0)
        shape = self.new_empty(1, *self.shape[1:])[(0, *rest)].shape
        while value.dim() > ids.dim() + len(shape) and len(value) == 1:
            value = value[0]
        values = value.to(self).broadcast_to((*ids.shape, *shape))
        self[((ids[is_own] - own.start) // own.step, *rest)] = values[is_own]
    note_write(part, NonScalingEdit())
    return None


def ids_to_write(index: Any, part: ShardInfo) -> Tensor:
    """Returns the ids of the rows to write. All ranks must give the same."""
    name, rows = part.layout.name, part.layout.rows
    if isinstance(index, slice):
        return torch.arange(*index.indices(rows))
    ids = torch.as_tensor(index)
    is_mask = ids.dtype in (torch.bool, torch.uint8)
    if is_mask and ids.shape != (rows,):
        part.refuse("write through that mask", f"Give ids, or a mask of the shape [{rows}]")
    ids = ids.nonzero().squeeze(1) if is_mask else ids.long()
    label = f"roundel.write to table {name!r}, which all ranks must make"
    theirs = _native.exchange(checksum(ids).encode(), label, None)
    if len(theirs) < _native.size() or len(set(theirs.values())) > 1:
        part.refuse("write these rows", "All ranks must write to the same ids, before any joins")
    if ((ids < -rows) | (ids >= rows)).any():
        raise IndexError(f"table {name!r} has {rows} rows, and an index is out of that range")
    return ids % rows
