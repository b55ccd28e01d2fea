"""Copies a model's state from one rank to the others."""

from collections.abc import Iterable, Mapping

from torch import Tensor

from roundel.common._ops import synchronize_all
from roundel.common.exceptions import HorovodInternalError
from roundel.torch._async import broadcast_async_
from roundel.torch._census import take_census
from roundel.torch._tensors import check_tensor


def broadcast_parameters(
    params: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Tensor], root_rank: int
) -> None:
    """Overwrites the tensors with those of the root.

    Takes `model.state_dict()`, `model.named_parameters()` or `model.parameters()`.
    """
    if isinstance(params, Tensor) or not isinstance(params, Iterable):
        raise ValueError(
            "params must be a dict or a list of tensors, such as model.state_dict(), "
            f"not a {type(params).__name__}"
        )
    items = params.items() if isinstance(params, Mapping) else params
    pairs = [item if isinstance(item, tuple) else (i, item) for i, item in enumerate(items)]
    tensors = {str(key): tensor for key, tensor in pairs}
    if len(tensors) < len(pairs):
        keys = [str(key) for key, _ in pairs]
        raise ValueError(f"params repeats the name {max(keys, key=keys.count)!r}")
    for key, tensor in tensors.items():
        check_tensor(tensor, key)
    _require_same_names(list(tensors))
    synchronize_all(
        [broadcast_async_(t, root_rank, f"parameter.{key}") for key, t in tensors.items()]
    )


def _require_same_names(names: list[str]) -> None:
    """A tensor that only some ranks have would wait for the others forever."""
    by_rank = take_census("roundel.parameters", names).names_by_rank
    if by_rank is None:
        return
    name = min(set.union(*by_rank) - set.intersection(*by_rank))
    lacking = [rank for rank, theirs in enumerate(by_rank) if name not in theirs]
    raise HorovodInternalError(f"Mismatched parameters: {name!r} is missing on ranks {lacking}")
