"""Makes shards ordinary tensors for an optimizer's step, and ShardTensors again after it."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.optim import Optimizer

from roundel.common._types import Function
from roundel.torch._compat import (
    FOREACH,
    RAW_INDICES,
    as_ordinary_tensors,
    eager,
    keep_from_compiler,
)
from roundel.torch._shard_tensor.dispatch import flat
from roundel.torch._shard_tensor.elementwise import RANDOM, own_random_numbers
from roundel.torch._shard_tensor.reductions import REDUCTIONS, parse_reduction
from roundel.torch._shard_tensor.tensor import (
    OwningShard,
    RowLayout,
    ShardInfo,
    ShardParameter,
    ShardTensor,
    covered,
    dim_of,
    name_set,
)

_STATISTICS = REDUCTIONS | name_set(
    "aminmax argmax argmin logsumexp median nanmean nansum prod std_mean var_mean"
)
_ALONG_ONE_DIMENSION = name_set(
    "topk kthvalue sort argsort cumsum softmax normalize cosine_similarity"
)
_TRANSPOSES = name_set("T mT t transpose permute swapaxes")
_OF_MATRICES = name_set(
    """__matmul__ matmul mm mv addmm dot vdot tensordot einsum linalg_qr linalg_svd svd quantile
    dist linalg_matrix_norm"""
)

_shards: weakref.WeakSet[OwningShard] = weakref.WeakSet()
_exposed: list[tuple[weakref.ref[Tensor], type]] = []
"""The tensors that are ordinary for now, each with its own class."""


def cover_weight(shard: OwningShard, layout: RowLayout) -> None:
    covered(shard.weight, ShardInfo(layout, "weight", layout.rows)).__class__ = ShardParameter
    _shards.add(shard)


def _combines_rows(self: Tensor, kind: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if kind in _OF_MATRICES:
        return True
    if kind in _ALONG_ONE_DIMENSION:
        dim = dim_of(kind, args, kwargs)
        return not dim or dim == -self.dim()
    operands = flat([*args[1:], kwargs.get("other")])
    is_binary = kind in ("max", "min") and any(isinstance(x, Tensor) for x in operands)
    return (
        kind in _STATISTICS
        and not is_binary
        and 0 in parse_reduction(self, kind, args[1:], kwargs)[1]
    )


def _moves_rows(self: Tensor, kind: str, result: object) -> bool:
    """Whether the rows have left the first dimension, where `_combines_rows` looks for them."""
    if not isinstance(result, Tensor) or min(self.dim(), result.dim()) < 2:
        return False
    return kind in _TRANSPOSES or (kind in ("view", "reshape") and len(result) != len(self))


def _with_sources(
    self: Tensor, name: str, args: Sequence[object], result: object
) -> list[tuple[object, object]]:
    """Pairs each result with its inputs. A `_foreach_` function's lists hold other weights too."""
    if not name.startswith(FOREACH):
        return [(self, each) for each in flat([result])]
    results = flat([args[0] if name.endswith("_") else result])
    lists = [each for each in args if isinstance(each, list | tuple)]
    return [pair for each in lists for pair in zip(each, results, strict=False)]


class _WatchedShard(Tensor):
    """A shard, or what is made of it, in the step of an optimizer that is not PyTorch's."""

    part: ShardInfo

    @classmethod
    @eager
    def __torch_function__(
        cls, func: Function, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> object:
        kind, kwargs = func.__name__.removeprefix(FOREACH), kwargs or {}
        if kind == "__get__":
            kind = func.__self__.__name__  # type: ignore[attr-defined]
        with as_ordinary_tensors():
            self = next((x for x in flat([*args, *kwargs.values()]) if type(x) is cls), None)
            if self is None or self.dim() == 0 or kind in ("indices", RAW_INDICES):
                return func(*args, **kwargs)
            if _combines_rows(self, kind, args, kwargs):
                self._refuse(kind)
            is_random = kind.removesuffix("_") in RANDOM
            with own_random_numbers(self, kwargs) if is_random else nullcontext():
                result = func(*args, **kwargs)
            if _moves_rows(self, kind, result):
                self._refuse(kind)
        for source, each in _with_sources(self, func.__name__, args, result):
            if type(source) is cls and type(each) is Tensor:
                vars(each)["part"] = source.part
                _become(each, cls, Tensor)
        return result

    def _refuse(self, kind: str) -> NoReturn:
        self.part.refuse(
            f"give its optimizer a {kind.strip('_')} over all rows",
            "Give the table an optimizer that works element by element, or row by row",
        )


keep_from_compiler(ShardTensor, ShardParameter, _WatchedShard)


def _become(tensor: Tensor, kind: type, afterwards: type) -> None:
    tensor.__class__ = kind
    _exposed.append((weakref.ref(tensor), afterwards))


@eager
def expose_shards(optimizer: Optimizer | None = None) -> None:
    """Makes the weights and their gradients ordinary, which PyTorch's fastest kernels ask for.

    State that the optimizer's constructor has computed from a weight stays ordinary afterwards.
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
    """Until `cover_shards`, computing a statistic across this exposed weight's rows raises."""
    weight.__class__ = _WatchedShard


@eager
def cover_shards() -> None:
    while _exposed:
        reference, kind = _exposed.pop()
        if (tensor := reference()) is not None:
            tensor.__class__ = kind
