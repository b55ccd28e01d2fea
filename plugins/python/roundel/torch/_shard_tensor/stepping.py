"""Makes shards ordinary tensors for an optimizer's step, and ShardTensors again after it."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from roundel.common._types import Function
from roundel.torch._compat import (
    as_ordinary_tensors,
    keep_from_compiler,
)
from roundel.torch._shard_tensor.dispatch import flat
from roundel.torch._shard_tensor.reductions import REDUCTIONS, parse_reduction
from roundel.torch._shard_tensor.tensor import (
    Layout,
    Owner,
    ShardInfo,
    ShardParameter,
    ShardTensor,
    covered,
    name_set,
)

_STATISTICS = REDUCTIONS | name_set("aminmax logsumexp median nanmean nansum std_mean var_mean")
_OF_MATRICES = name_set("__matmul__ matmul mm dot einsum linalg_qr linalg_svd svd quantile")

_shards: weakref.WeakSet[Owner] = weakref.WeakSet()
_exposed: list[tuple[weakref.ref[Tensor], type]] = []
"""The tensors that are ordinary for now, each with its own class."""


def cover_weight(shard: Owner, layout: Layout) -> None:
    covered(shard.weight, ShardInfo(layout, "weight", layout.rows)).__class__ = ShardParameter
    _shards.add(shard)


def _combines_rows(self: Tensor, kind: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if kind in _OF_MATRICES:
        return True
    is_binary = kind in ("max", "min") and any(isinstance(x, Tensor) for x in flat(args[1:]))
    return (
        kind in _STATISTICS
        and not is_binary
        and 0 in parse_reduction(self, kind, args[1:], kwargs)[1]
    )


class _Watched(Tensor):
    """A shard, or what is made of it, in the first step of an optimizer that is not PyTorch's."""

    part: ShardInfo

    @classmethod
    def __torch_function__(
        cls, func: Function, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> object:
        kind, kwargs = func.__name__.removeprefix("_foreach_"), kwargs or {}
        with as_ordinary_tensors():
            self = next((x for x in flat([*args, *kwargs.values()]) if type(x) is cls), None)
            if self is None or self.dim() == 0:
                return func(*args, **kwargs)
            if _combines_rows(self, kind, args, kwargs):
                self.part.refuse(
                    f"give its optimizer a {kind.strip('_')} over all rows",
                    "Give the table an optimizer that works element by element, or row by row",
                )
            result = func(*args, **kwargs)
        if type(result) is Tensor:
            vars(result)["part"] = self.part
            _become(result, cls, Tensor)
        return result


keep_from_compiler(ShardTensor, ShardParameter, _Watched)


def _become(tensor: Tensor, kind: type, afterwards: type) -> None:
    tensor.__class__ = kind
    _exposed.append((weakref.ref(tensor), afterwards))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def expose_shards(optimizer: Optimizer | None = None) -> None:
    """Makes the weights and their gradients ordinary, which PyTorch's fastest kernels ask for.

    State that the optimizer's constructor has made of a weight becomes ordinary for good.
    """
    for shard in () if _exposed else _shards:
        _become(shard.weight, nn.Parameter, ShardParameter)
        for gradient in (shard.weight.grad, shard.gauge.grad):
            if type(gradient) is ShardTensor:
                _become(gradient, Tensor, ShardTensor)
    for state in optimizer.state.values() if optimizer and _exposed else ():
        for value in state.values() if isinstance(state, dict) else ():
            if type(value) is ShardTensor:
                value.__class__ = Tensor  # type: ignore[assignment]


def watch_step(weight: Tensor) -> None:
    """Until `cover_shards`, a statistic of the rows of this exposed weight raises."""
    weight.__class__ = _Watched


@torch.compiler.disable  # type: ignore[untyped-decorator]
def cover_shards() -> None:
    while _exposed:
        reference, kind = _exposed.pop()
        if (tensor := reference()) is not None:
            tensor.__class__ = kind
