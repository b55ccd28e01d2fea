"""Checks the gradients that reach a table's parameters past its lookups, as a penalty's do.

A sum over the elements, such as that of their squares, is right on each shard. A norm, a mean or an
index is not. Autograd's graph shows which the loss has.
"""

import collections
import functools
import re
import weakref
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.autograd.graph import Node

from roundel import _native
from roundel.torch._compat import nodes_of_backward_pass, saved_value
from roundel.torch._shard import TorchShard

_LINEAR = {
    "Add", "Sub", "Mul", "Div", "Neg", "ToCopy", "Clone", "View", "UnsafeView", "Reshape",
    "ReshapeAlias", "Cat", "Stack", "Unsqueeze", "Squeeze", "Expand",
}  # fmt: skip
_ELEMENTWISE = _LINEAR | {"Pow", "Abs", "Relu", "Clamp", "ClampMin", "Sqrt", "Exp", "Log", "Log1P"}
_NORMS = {"LinalgVectorNorm": "ord", "ForeachNorm": "ord", "Norm": "p"}
_WITHIN_ROWS = ((1,), (-1,), (2**64 - 1,))
"""Dimensions as autograd saves them, which may be unsigned."""

Users = Mapping[Node, list[Node]]


def _kind(node: Node) -> str:
    return re.sub(r"Backward.*", "", node.name())


def _next_steps(node: Node, is_summed: bool, users: Users) -> Iterator[tuple[Node, bool]]:
    """Yields the nodes that use this one, each with whether the elements have been added up.

    Raises LookupError, with the operator's name, if one needs the rows of other ranks.
    """
    for user in users[node]:
        kind = _kind(user)
        if kind == "Sum" or (is_summed and kind in (*_LINEAR, "Mean")):
            yield user, is_summed or saved_value(user, "dim") not in _WITHIN_ROWS
        elif not is_summed and kind in _ELEMENTWISE:
            yield user, False
        elif is_summed or kind not in _NORMS:
            raise LookupError(kind)
        elif saved_value(user, "dim") in _WITHIN_ROWS:  # Each row's own norm.
            yield user, False
        elif (order := saved_value(user, _NORMS[kind])) == 1:
            yield user, True
        else:  # The norm's own power is a sum again.
            for power in users[user] or [user]:
                if _kind(power) != "Pow" or saved_value(power, "exponent") != order:
                    raise LookupError("Norm")
                yield power, True


def _require_sum_of_elements(shard: TorchShard) -> None:
    users: Users = collections.defaultdict(list)
    for node in nodes_of_backward_pass():
        for source, _ in () if _kind(node) == "_Lookup" else node.next_functions:
            if source is not None:
                users[source].append(node)
    unseen = [(n, False) for n in list(users) if getattr(n, "variable", None) is shard.weight]
    seen = set(unseen)
    try:
        while unseen:
            more = set(_next_steps(*unseen.pop(), users)) - seen
            seen |= more
            unseen += more
    except LookupError as error:
        raise RuntimeError(
            f"the loss applies {error} to the weight of table {shard.name!r}, of which this rank "
            "has only a shard: use a sum such as p.square().sum(), the rows of a lookup, or the "
            "optimizer's weight_decay"
        ) from None


class PenaltyCheck:
    """Hooks a table's parameters, which keep it alive."""

    def __init__(self, shard: TorchShard) -> None:
        self._shard = weakref.ref(shard)
        self._is_checked = shard.is_seen_whole
        shard.gauge.register_hook(functools.partial(self._see, False))
        if shard.is_external:
            shard.weight.register_hook(functools.partial(self._see, True))

    def _see(self, is_weight: bool, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or (shard := self._shard()) is None:
            return None
        if not shard.is_external:
            raise RuntimeError(
                f"the loss uses the parameters of table {shard.name!r}, but its rows are not among "
                "them, since it has a fused optimizer. Leave the table out of the penalty, and "
                "give it sparse.AdamW(weight_decay=...) or sparse.Ftrl(l1=..., l2=...)"
            )
        if not is_weight:
            return torch.zeros_like(gradient)
        if not self._is_checked:  # Once, since it reads the whole graph.
            _require_sum_of_elements(shard)
            self._is_checked = True
        # Under Sum, each rank's loss adds the penalty, as it does for a dense parameter.
        return None if shard.averages else gradient * _native.size()
