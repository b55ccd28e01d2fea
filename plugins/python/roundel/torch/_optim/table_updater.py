"""Steps the tables among one optimizer's parameters."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from roundel import _native
from roundel.common._ops import Average
from roundel.torch._compat import as_ordinary_tensors, has_own_update
from roundel.torch._optim.gradient import OptimizerPolicy
from roundel.torch._shard_tensor.stepping import expose_shards, watch_step
from roundel.torch._tables.gpu_exchange import some_have_joined
from roundel.torch._tables.shard import TorchShard, shard_of


class TableUpdater:
    def __init__(
        self, optimizer: Optimizer, policy: OptimizerPolicy, step: Callable[[], object]
    ) -> None:
        """`step` is the optimizer's own, without what Roundel adds."""
        self._optimizer, self._policy, self._step = optimizer, policy, step
        self._shards: dict[int, TorchShard] = {}
        # PyTorch's own optimizers are known by name. The steps of others are watched.
        self._is_unknown = has_own_update(optimizer)

    def track(self, parameter: Tensor) -> None:
        shard = shard_of(parameter)
        if shard is None or parameter is not shard.weight or id(parameter) in self._shards:
            return
        self._policy.require_fit_for_tables(shard.name)
        shard.require_elementwise(self._optimizer)
        shard.averages, shard.updater = self._policy.op == Average, weakref.ref(self)
        self._shards[id(parameter)] = shard

    def step(self) -> None:
        """Runs the fused optimizers. Call it just before the optimizer's own step.

        It exposes the shards to that step. Call `cover_shards` after it.
        """
        if not self._shards:
            return
        expose_shards(self._optimizer)
        with as_ordinary_tensors():
            self._step_tables()

    def _step_tables(self) -> None:
        due = [
            (shard, group)
            for group in self._optimizer.param_groups
            for parameter in group["params"]
            if (shard := self._shards.get(id(parameter))) is not None and shard.awaits_step
        ]
        if not due:
            return
        # GradScaler leaves these to an optimizer that unscales and skips by itself.
        overflow = getattr(self._optimizer, "found_inf", None)
        loss_scale = getattr(self._optimizer, "grad_scale", None)
        divisor = 1.0 if loss_scale is None else float(loss_scale)
        # PyTorch has scaled a shard's gradient itself. The factor is for ranks that have joined,
        # and for comparing the ranks. So it is read from a GPU only when one of those is due.
        has_gpu = any(shard.is_on_gpu for shard, _ in due)
        may_wait = has_gpu and (some_have_joined() or self._policy.is_checked)
        _native.sparse.step(
            [
                _native.sparse.Step(
                    shard.native,
                    _rate_of(shard, group),
                    shard.scale(may_wait) / divisor,
                    bool(overflow),
                )
                for shard, group in due
            ]
        )
        for shard, _ in due:
            shard.forget_gradient()
            self._densify(shard.weight)
            if self._is_unknown and shard.is_covered:
                watch_step(shard.weight)

    def step_alone(self, weight: Tensor, rate: float) -> None:
        """Steps the optimizer on this shard only. It is for a rank that has joined."""
        groups = self._optimizer.param_groups
        [group] = [group for group in groups if any(p is weight for p in group["params"])]
        expose_shards(self._optimizer)
        self._densify(weight)
        self._optimizer.param_groups = [{**group, "params": [weight], "lr": rate}]
        try:
            self._step()
        finally:
            self._optimizer.param_groups = groups

    def _densify(self, weight: Tensor) -> None:
        if self._policy.sparse_as_dense and weight.grad is not None:
            weight.grad = weight.grad.to_dense()


def _rate_of(shard: TorchShard, group: dict[str, Any]) -> float:
    rate = None if shard.optimizer is None else shard.optimizer.lr
    if rate is None:
        # Some optimizers have no rate, and only a fused one needs it.
        rate = group.get("lr") or 0.0 if shard.is_external else group["lr"]
    return float(rate(shard.native.steps()) if callable(rate) else rate)
