"""Looks rows up in several tables at once, with autograd."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from roundel import _native
from roundel.common._lifecycle import before_shutdown
from roundel.common._types import Capsule
from roundel.torch._compat import (
    as_ordinary_tensors,
    current_backward_pass,
    eager,
    is_exporting,
    is_jit_tracing,
    when_backward_ends,
    will_backward_run,
)
from roundel.torch._ops.dlpack import from_dlpack, to_dlpack
from roundel.torch._ops.tensors import to_host_capsule
from roundel.torch._shard_tensor.stepping import cover_shards
from roundel.torch._tables.gpu_exchange import Gradient, explaining_devices
from roundel.torch._tables.shard import TorchShard, no_rows, set_gauges
from roundel.torch.sparse._gpu_lookup import GpuExchange, GpuLookup
from roundel.torch.sparse._input import Input

_Targets = list[TorchShard | None]
"""The tables of a lookup, with None for those that get no gradient."""

_pending_exchanges: list[tuple[_native.sparse.Backward, _Targets]] = []
"""The running backward pass's exchanges that have not finished."""
_reached: dict[TorchShard, None] = {}
"""The tables whose gauges the running backward pass must set, in order."""


def _capsule(tensor: Tensor | None) -> Capsule | None:
    return None if tensor is None else to_host_capsule(tensor)


def _feature(given: Input, is_routed: bool) -> _native.sparse.Feature:
    """Converts an input for the engine. If a GPU has routed it, the engine gets no ids."""
    shard, training, ids, pooling, offsets, weights = given
    if is_routed:
        no_ids = to_dlpack(torch.empty(0, dtype=torch.int64, device="cpu"))
        unpooled = _native.sparse.Pooling.none
        return _native.sparse.Feature(shard.native, no_ids, unpooled, None, None, training)
    return _native.sparse.Feature(
        shard.native, _capsule(ids), pooling, _capsule(offsets), _capsule(weights), training
    )


def _finish(
    backward: _native.sparse.Backward,
    targets: _Targets,
    from_gpu: Callable[[], Mapping[int, Gradient]] = dict,
) -> None:
    """Waits for an exchange. `from_gpu` runs once the engine has seen that the ranks agree."""
    gradients, arrived = backward.finish(), from_gpu()
    for shard, gradient, is_reached in zip(targets, gradients, backward.reached(), strict=True):
        if shard is None:
            continue
        if is_reached and shard.is_on_gpu:
            shard.accumulate(arrived[shard.native.id].values)
        elif is_reached and gradient is not None:
            shard.add_gradient(gradient, 1.0)
        if is_reached or shard.awaits_step:
            _reached[shard] = None
        elif shard not in _reached:
            shard.forget_gradient()


@torch.no_grad()
def _end_backward() -> None:
    exchanges, _pending_exchanges[:] = list(_pending_exchanges), []
    try:
        with as_ordinary_tensors():
            for backward, targets in exchanges:
                _finish(backward, targets)
            if _reached:
                set_gauges(list(_reached))
    finally:
        _reached.clear()


@before_shutdown
def _forget_backward() -> None:
    """Drops what a backward pass that raised has left, which the next job must not finish."""
    _pending_exchanges.clear()
    _reached.clear()


def watch_penalties(shard: TorchShard) -> None:
    """Handles gradients that reach a table's parameters without a lookup, as from an L2 penalty."""
    shard.gauge.register_hook(functools.partial(_see_penalty, weakref.ref(shard), False))
    if shard.is_external:
        with as_ordinary_tensors():
            shard.weight.register_hook(functools.partial(_see_penalty, weakref.ref(shard), True))


def _see_penalty(
    reference: Callable[[], TorchShard | None], is_weight: bool, gradient: Tensor | None
) -> Tensor | None:
    if gradient is None or (shard := reference()) is None:
        return None
    if not shard.is_external:
        raise RuntimeError(
            f"the loss uses the parameters of table {shard.name!r}, but its rows are not among "
            "them, since it has a fused optimizer. Leave the table out of the penalty, and "
            "give it sparse.AdamW(weight_decay=...) or sparse.Ftrl(l1=..., l2=...)"
        )
    if not is_weight:
        return torch.zeros_like(gradient)
    if not shard.is_covered:  # Under Sum, each rank's loss adds it, as for a dense parameter.
        return None if shard.averages else gradient * _native.size()
    _reached[shard] = None
    when_backward_ends(_end_backward)
    # A ShardTensor's reduction has added up the gradients of all ranks' losses.
    return gradient / _native.size() if shard.averages else None


def _accumulates(node: torch.autograd.graph.Node | None) -> bool:
    try:
        return node is not None and bool(will_backward_run(node))
    except RuntimeError:
        raise RuntimeError(
            "torch.autograd.grad cannot give the gradient of a sharded table: use backward()"
        ) from None


class _Lookup(torch.autograd.Function):
    """Gives the outputs of the tables on the host, and then the rows that `gpu` fetches."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: list[Input],
        shards: list[TorchShard],
        compression: int,
        gpu: GpuExchange | None,
        *_: Tensor,
    ) -> tuple[Tensor, ...]:
        # Invalid input on a GPU has no exchange. The engine gets it, and raises on all ranks.
        routed = [gpu is not None and given.shard.is_on_gpu for given in inputs]
        lookup = _native.sparse.lookup(list(map(_feature, inputs, routed)), compression)
        external = [shard for shard in shards if shard.is_external]
        with explaining_devices(shard.name for shard in external):
            fetched = [] if gpu is None else gpu.fetch_rows(compression)
            rows = [
                no_rows() if shard.is_on_gpu else shard.read(wanted)
                for shard, wanted in zip(external, lookup.wanted(), strict=True)
            ]
            results = lookup.finish(rows)
        on_host = {i: given for i, given in enumerate(inputs) if not routed[i]}
        ctx.lookup, ctx.shards, ctx.gpu = lookup, shards, gpu
        ctx.routed = [x.shard if r else None for x, r in zip(inputs, routed, strict=True)]
        ctx.weighted = {i: x.weights.device for i, x in on_host.items() if x.weights is not None}
        ctx.set_materialize_grads(False)
        return *(from_dlpack(results[i]).to(x.device) for i, x in on_host.items()), *fetched

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        with as_ordinary_tensors():
            return _Lookup._send(ctx, gradients)

    @staticmethod
    def _send(ctx: Any, gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        shards, gpu, remaining = ctx.shards, ctx.gpu, iter(gradients)
        wanted = [_accumulates(node) for node, _ in ctx.next_functions[: len(shards)]]
        options = list(map(TorchShard.gradient_options, shards, wanted))
        given = [
            _capsule(next(remaining)) if s is None else no_rows() if gpu.has_gradient(s) else None
            for s in ctx.routed
        ]
        backward = ctx.lookup.backward(given, options)
        targets = [s if w else None for s, w in zip(shards, wanted, strict=True)]
        if on_gpu := [shard for shard in targets if shard is not None and shard.is_on_gpu]:
            # Finish now: a joined rank runs no later command until it has these gradients.
            _finish(backward, targets, lambda: gpu.send_gradients(list(remaining), on_gpu))
        else:
            # Finish the exchange only after backward, so that dense gradients are sent meanwhile.
            _pending_exchanges.append((backward, targets))
        when_backward_ends(_end_backward)
        of_weights = backward.weight_gradients() if ctx.weighted else []
        placed = [from_dlpack(of_weights[i]).to(device) for i, device in ctx.weighted.items()]
        return *[None] * (4 + len(shards)), *placed


def _look_up(inputs: Sequence[Input], compression: int) -> tuple[Tensor, ...]:
    if is_jit_tracing() or is_exporting():
        raise RuntimeError(
            "a sharded table cannot be exported or traced: export the result of "
            "roundel.torch.sparse.to_local(model)"
        )
    # This recomputes a forward inside backward, which must not count the keys again.
    if current_backward_pass() >= 0:
        inputs = [given._replace(training=False) for given in inputs]
    elif _pending_exchanges or _reached:
        _end_backward()  # The last backward pass raised before it had finished.
    if torch.cuda.is_initialized():
        # Autograd's threads for the host and the GPU would race, and ranks would run backward
        # through their lookups in different orders.
        torch.autograd.set_multithreading_enabled(False)
    cover_shards()  # A step that raised has left them exposed.
    with as_ordinary_tensors():
        return _exchange(inputs, compression)


def _exchange(inputs: Sequence[Input], compression: int) -> tuple[Tensor, ...]:
    inputs = [x if x.shard.weight.requires_grad else x._replace(training=False) for x in inputs]
    shards = list(dict.fromkeys(given.shard for given in inputs))
    for shard in shards:
        shard.require_usable()
    on_host = [given for given in inputs if not given.shard.is_on_gpu]
    on_gpu = [given for given in inputs if given.shard.is_on_gpu]
    gpu = GpuLookup(on_gpu) if on_gpu else None
    weights = [given.weights for given in on_host if given.weights is not None]
    outputs: tuple[Tensor, ...] = _Lookup.apply(
        inputs, shards, compression, gpu and gpu.exchange, *(s.weight for s in shards), *weights
    )
    if gpu is None:
        return outputs
    from_host, from_gpu = iter(outputs), iter(gpu.pool(outputs[len(on_host) :]))
    return tuple(next(from_gpu if given.shard.is_on_gpu else from_host) for given in inputs)


lookup = eager(_look_up)
