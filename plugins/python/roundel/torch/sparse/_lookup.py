"""Looks rows up in several tables at once, with autograd."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from roundel import _native
from roundel.common._types import Capsule
from roundel.torch._compat import current_backward_pass, when_backward_ends, will_backward_run
from roundel.torch._ops.dlpack import from_dlpack
from roundel.torch._ops.tensors import on_host
from roundel.torch._shard import TorchShard, set_gauges


class Input(NamedTuple):
    shard: TorchShard
    training: bool
    ids: Tensor
    pooling: _native.sparse.Pooling = _native.sparse.Pooling.none
    offsets: Tensor | None = None
    weights: Tensor | None = None

    @property
    def device(self) -> torch.device:
        """The result's device: the table's GPU if it has one, and otherwise that of the ids."""
        return (self.shard.weight if self.shard.weight.is_cuda else self.ids).device


_pending_exchanges: list[tuple[_native.sparse.Backward, list[TorchShard | None]]] = []
"""The running backward pass's exchanges, each with the tables that get a gradient from it."""


def _capsule(tensor: Tensor | None) -> Capsule | None:
    return None if tensor is None else on_host(tensor)


@torch.no_grad()
def _end_backward() -> None:
    exchanges, _pending_exchanges[:] = list(_pending_exchanges), []
    reached: dict[int, TorchShard] = {}
    for backward, shards in exchanges:
        gradients = backward.finish()
        for shard, gradient, is_reached in zip(shards, gradients, backward.reached(), strict=True):
            if shard is None:
                continue
            if is_reached and gradient is not None:
                shard.add_gradient(gradient, 1.0)
            if is_reached or shard.awaits_step:
                reached[id(shard)] = shard
            elif id(shard) not in reached:
                shard.forget_gradient()
    if reached:
        set_gauges(list(reached.values()))


def _accumulates(node: torch.autograd.graph.Node | None) -> bool:
    try:
        return node is not None and bool(will_backward_run(node))
    except RuntimeError:
        raise RuntimeError(
            "torch.autograd.grad cannot give the gradient of a sharded table: use backward()"
        ) from None


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: list[Input], shards: list[TorchShard], compression: int, *_: Tensor
    ) -> tuple[Tensor, ...]:
        features = [
            _native.sparse.Feature(
                shard.native, _capsule(ids), pooling, _capsule(offsets), _capsule(weights), training
            )
            for shard, training, ids, pooling, offsets, weights in inputs
        ]
        lookup = _native.sparse.lookup(features, compression)
        external = [shard for shard in shards if shard.is_external]
        rows = [shard.read(wanted) for shard, wanted in zip(external, lookup.wanted(), strict=True)]
        ctx.lookup, ctx.shards = lookup, shards
        ctx.weighted = {i: x.weights.device for i, x in enumerate(inputs) if x.weights is not None}
        ctx.set_materialize_grads(False)
        results = zip(lookup.finish(rows), inputs, strict=True)
        return tuple(from_dlpack(result).to(given.device) for result, given in results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        shards = ctx.shards
        wanted = [_accumulates(node) for node, _ in ctx.next_functions[: len(shards)]]
        options = list(map(TorchShard.gradient_options, shards, wanted))
        backward = ctx.lookup.backward(list(map(_capsule, gradients)), options)
        # Finish the exchange only after backward, so that dense gradients are sent meanwhile.
        _pending_exchanges.append(
            (backward, [s if w else None for s, w in zip(shards, wanted, strict=True)])
        )
        when_backward_ends(_end_backward)
        of_weights = backward.weight_gradients() if ctx.weighted else []
        placed = [from_dlpack(of_weights[i]).to(device) for i, device in ctx.weighted.items()]
        return *[None] * (3 + len(shards)), *placed


def _look_up(inputs: Sequence[Input], compression: int) -> tuple[Tensor, ...]:
    # This recomputes a forward inside backward, which must not count the keys again.
    if current_backward_pass() >= 0:
        inputs = [given._replace(training=False) for given in inputs]
    elif _pending_exchanges:
        _end_backward()  # The last backward pass raised before it had finished.
    shards = list({id(given.shard): given.shard for given in inputs}.values())
    for shard in shards:
        shard.require_usable()
    weights = [given.weights for given in inputs if given.weights is not None]
    outputs: tuple[Tensor, ...] = _Lookup.apply(
        inputs, shards, compression, *(shard.weight for shard in shards), *weights
    )
    return outputs


lookup: Callable[[Sequence[Input], int], tuple[Tensor, ...]] = torch.compiler.disable(_look_up)
