"""Corrects or refuses PyTorch's tools that would take one rank's shard for the whole table."""

import functools
import math
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from roundel import _native
from roundel.common._types import Function
from roundel.torch._compat import current_backward_pass, wrap_fans, wrap_total_norm
from roundel.torch._shard import TorchShard, shard_of, torch_shards

_PROBE = (3e-12, 1e-12)
"""The gauge's value. It adds nothing to a penalty, but gets a gradient that shows its kind."""


def _of_whole_table(fans: Function) -> Function:
    @functools.wraps(fans)
    def whole(tensor: Tensor) -> object:
        shard = shard_of(tensor)
        return (shard.width, shard.rows) if shard and tensor.dim() == 2 else fans(tensor)

    return whole


def _require_whole_norm(gradients: Iterable[Tensor | None], norm_type: float) -> None:
    given = {id(gradient) for gradient in gradients if gradient is not None}
    for shard in torch_shards():
        has_rows, has_gauge = id(shard.weight.grad) in given, id(shard.gauge.grad) in given
        if shard.is_seen_whole or not (has_rows or has_gauge):
            continue
        if float(norm_type) != 2:
            raise ValueError(
                f"only the 2-norm of the gradient of table {shard.name!r} is known on each rank, "
                f"and not its {norm_type}-norm: use norm_type=2, or leave the table out"
            )
        if has_rows and not has_gauge and shard.gauge.grad is not None:
            raise ValueError(
                f"the weight of table {shard.name!r} has only this rank's part of the gradient: "
                "take the norm of all of table.parameters() together"
            )


def cover_norms_and_fans() -> None:
    wrap_fans(_of_whole_table)
    wrap_total_norm(_require_whole_norm)


class PenaltyCheck:
    """Sees the gradients that reach a table's parameters past its lookups, as a penalty's do.

    A sum over the elements, such as that of their squares, is right on each shard. A norm or a mean
    is not. Over all parameters, those give the shard and the gauge different multiples of their
    values as gradients.
    """

    def __init__(self, shard: TorchShard) -> None:
        self._shard = weakref.ref(shard)  # Its parameters keep this alive.
        self._is_settled = shard.is_seen_whole
        self._pass = -1
        self._multiples: dict[int, float] = {}
        shard.gauge.register_hook(functools.partial(self._see, "gauge"))
        if shard.is_external:
            shard.gauge.detach().copy_(torch.tensor(_PROBE, device="cpu"))
            shard.weight.register_hook(functools.partial(self._see, "weight"))

    def _see(self, name: str, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or (shard := self._shard()) is None:
            return None
        if not shard.is_external:
            raise RuntimeError(
                f"the loss uses the parameters of table {shard.name!r}, but its rows are not among "
                "them, since it has a fused optimizer. Leave the table out of the penalty, and "
                "give it sparse.AdamW(weight_decay=...) or sparse.Ftrl(l1=..., l2=...)"
            )
        if not self._is_settled and not gradient.is_sparse:
            self._compare(shard.name, getattr(shard, name).detach(), gradient)
        if name == "gauge":
            return torch.zeros_like(gradient)
        # Under Sum, each rank's loss adds the penalty, as it does for a dense parameter.
        return None if shard.averages else gradient * _native.size()

    def _compare(self, table: str, values: Tensor, gradient: Tensor) -> None:
        if current_backward_pass() != self._pass:
            self._pass, self._multiples = current_backward_pass(), {}
        if not (squares := float(values.square().sum())):
            return
        multiple = float((values * gradient).sum()) / squares
        is_multiple = torch.allclose(values * multiple, gradient, rtol=1e-2, atol=0)
        self._multiples[values.dim()] = multiple if is_multiple else math.nan
        if len(self._multiples) == 2:
            of_gauge, of_rows = self._multiples.pop(1), self._multiples.pop(2)
            if abs(of_gauge - of_rows) > 1e-2 * abs(of_rows):
                raise RuntimeError(
                    f"the loss takes a norm or a mean of table {table!r}, of which this rank "
                    "has only a shard: use p.square().sum(), or the optimizer's weight_decay"
                )
            self._is_settled = True
