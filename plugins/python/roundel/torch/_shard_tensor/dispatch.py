"""Sends each operation on a ShardTensor to the code for its kind, or refuses it.

All that code runs inside `as_ordinary_tensors()`, so it sees the shard's own shape and elements.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from roundel.common._types import Function
from roundel.torch._compat import (
    FOREACH,
    PRIVATE_QUERIES,
    Operator,
    as_ordinary_tensors,
    current_backward_pass,
    eager,
    is_dynamo_compiling,
    sparse_values,
)
from roundel.torch._shard_tensor.elementwise import (
    CASTS,
    edit_of,
    is_elementwise,
    own_part_of,
    run_elementwise,
)
from roundel.torch._shard_tensor.indexing import ids_to_write, select_from
from roundel.torch._shard_tensor.reductions import REDUCTIONS, reduce_shard
from roundel.torch._shard_tensor.tensor import (
    READ_REMEDY,
    NonScalingEdit,
    ShardTensor,
    covered,
    is_whole,
    name_set,
    note_write,
    whole_shape,
)

_UNAFFECTED = PRIVATE_QUERIES | name_set(
    """dim ndimension element_size stride storage_offset untyped_storage get_device
    is_contiguous is_floating_point is_complex is_coalesced is_neg is_conj is_pinned is_shared
    is_inference sparse_dim dense_dim requires_grad_ detach_ retain_grad record_stream
    share_memory_ result_type new_zeros new_ones new_full new_empty __hash__ __dir__
    register_hook register_post_accumulate_grad_hook"""
)


def _gradient_of(weight: ShardTensor) -> Tensor | None:
    gradient = weight.grad
    if gradient is None or isinstance(gradient, ShardTensor):
        return gradient
    return covered(gradient, weight.part._replace(role="other", edits=[NonScalingEdit()]))


def _call(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    with as_ordinary_tensors():
        name = func.__name__
        if name == "__get__":
            return _get(args[0], func.__self__.__name__, func)
        if name == "__set__":
            return func(args[0], _assigned(args[0], func.__self__.__name__, args[1]))
        if isinstance(func, Operator) and current_backward_pass() >= 0:
            return func(*args, **kwargs)  # A dispatch mode runs one of autograd's own formulas.
        if not args:  # nn.init passes its tensor by keyword.
            first = "input" if "input" in kwargs else next(iter(kwargs))
            args, kwargs = (kwargs[first],), {k: v for k, v in kwargs.items() if k != first}
        if not name.startswith(FOREACH):
            return _compute(func, name, args, kwargs)
    method = getattr(Tensor, name.removeprefix(FOREACH))
    return [
        method(*(a[index] if isinstance(a, list | tuple) else a for a in args), **kwargs)
        for index in range(len(args[0]))
    ]


_call_eagerly = eager(_call)


def _torch_function(
    _: type, func: Function, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
) -> object:
    return (_call_eagerly if is_dynamo_compiling() else _call)(func, args, kwargs or {})


ShardTensor.__torch_function__ = classmethod(_torch_function)  # type: ignore[assignment]


def _get(self: ShardTensor, name: str, getter: Function) -> object:
    if name == "grad":
        return _gradient_of(self)
    if name == "shape":
        return whole_shape(self)
    if name == "nbytes":
        return whole_shape(self).numel() * self.element_size()
    if name == "data":
        return covered(self.data, self.part)
    if name in ("T", "mT", "H", "mH", "real", "__cuda_array_interface__"):
        return _only_if_whole(self, name, lambda: getter(self))
    return getter(self)


def _assigned(self: ShardTensor, name: str, value: object) -> object:
    if name not in ("data", "grad") or not isinstance(value, Tensor):
        return value
    own = own_part_of(value, self, f"take that {name}")
    if name == "data":
        note_write(self.part, NonScalingEdit())
    return own if own is value else own.detach().clone(memory_format=torch.contiguous_format)


def _only_if_whole(self: ShardTensor, name: str, compute: Callable[[], object]) -> object:
    """Returns `compute()` if this rank has all rows and no gradient is needed, and else raises."""
    if not is_whole(self) or (self.requires_grad and torch.is_grad_enabled()):
        self.part.refuse(f"compute {name.strip('_')}")
    return compute()


def flat(values: Sequence[object]) -> list[object]:
    return [x for value in values for x in (value if isinstance(value, list | tuple) else (value,))]


def _shard_among(values: Sequence[object]) -> ShardTensor | None:
    """Returns the first ShardTensor, preferring one that does not belong to a gauge."""
    found = [value for value in flat(values) if isinstance(value, ShardTensor)]
    return next((x for x in found if x.part.role != "gauge"), found[0] if found else None)


def _is_factor(value: object) -> bool:
    return type(value) is Tensor and value.dim() == 0


def _compute(func: Function, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    self = args[0]
    is_first = isinstance(self, ShardTensor)
    if name in _UNAFFECTED or (name in CASTS and not is_first):
        return func(*args, **kwargs)
    if name in ("new", "new_tensor") and _shard_among([*args[1:], *kwargs.values()]) is None:
        return func(*args, **kwargs)
    if name == "mul_" and is_first and len(args) == 2 and _is_factor(args[1]):  # As in clipping.
        (sparse_values(self) if self.is_sparse else self).mul_(args[1])
        note_write(self.part, edit_of("mul", self, args, kwargs))
        return self
    if not is_first or self.part.role == "gauge":
        self = _shard_among([*args, *kwargs.values()])
    if self is None:  # It is nested more deeply.
        raise RuntimeError(f"{name} cannot take a sharded table. {READ_REMEDY}")
    is_in_place = name.endswith("_") and not name.endswith("__")
    kind = name[:-1] if is_in_place else name
    if self.part.role == "row":
        if not (is_in_place and is_first and is_elementwise(kind)):
            self.part.refuse("read a row by its id")
        ids_to_write(self.part.row_id, self.part)
    is_binary = "other" in kwargs or (len(args) > 1 and isinstance(args[1], Tensor))
    if kind in REDUCTIONS and is_first and not is_binary:
        result = reduce_shard(self, func, kind, args[1:], kwargs)
    elif is_elementwise(kind) and (kind != "where" or len(args) + len(kwargs) > 1):
        result = run_elementwise(self, func, kind, args, kwargs, is_in_place)
    else:
        result = select_from(self, func, kind, args, kwargs) if is_first else NotImplemented
    if result is not NotImplemented:
        return result
    if self.part.role == "gauge":
        return func(*args, **kwargs)
    return _only_if_whole(self, name, lambda: func(*args, **kwargs))
