"""The optimizer for op=Adasum."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from roundel import _native
from roundel.common._ops import Adasum, Request
from roundel.common._process_sets import members_of
from roundel.torch._compat import eager, leave_overflows_to_step
from roundel.torch._mirroring.optimizer_state import parameters_of
from roundel.torch._ops.dispatch import run_reduction
from roundel.torch._optim.gradient import OptimizerPolicy
from roundel.torch._optim.optimizer_hooks import Arguments, GuardedHooks, require_unsharded


class AdasumHooks(GuardedHooks):
    """Lets each rank step on its own gradients, and combines the steps."""

    def __init__(self, original: Optimizer, names: dict[int, str], policy: OptimizerPolicy) -> None:
        super().__init__(original, names, policy)
        self._name = self._prefix + "steps"
        self._before: list[tuple[Tensor, Tensor]] = []
        # GradScaler then always calls step(), so that no rank skips one alone.
        leave_overflows_to_step(original)

    @eager
    @torch.no_grad()
    def before_step(
        self, _: Optimizer, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Arguments:
        trained = [p for p in parameters_of(self.original) if p.requires_grad or p.grad is not None]
        require_unsharded(trained)
        overflow, scale = self._take("found_inf"), self._take("grad_scale")
        settings = self._settings(None)  # Each rank unscales its own gradients, by its own scale.
        own_values = [settings.digest, -settings.digest, int(bool(overflow))]
        highest, negated, skip = _native.maxima(
            own_values, self._name, members_of(self.policy.ranks)
        )
        if highest != -negated:
            settings.reconcile(self.policy.ranks)
        for parameter in trained:
            if skip:
                parameter.grad = None
            elif scale is not None and parameter.grad is not None:
                parameter.grad /= scale
        # A subclass's step() may run the hooks twice. The outer after_step then has nothing to do.
        self._before = [] if skip else [(p, p.clone()) for p in trained]
        return args, kwargs

    @eager
    @torch.no_grad()
    def after_step(self, *_: object) -> None:
        before, self._before = self._before, []
        if not before:
            return
        request = Request("allreduce", self._name, self.policy.ranks, Adasum)
        steps = run_reduction(request, [p - old for p, old in before], self.policy.compression)
        for (parameter, old), step in zip(before, steps, strict=True):
            parameter.copy_(old + step)
        self._count_step()

    def _take(self, key: str) -> Tensor | None:
        """Removes and returns what GradScaler has left on the optimizer, so that only we act on
        it."""
        state = vars(self.original)
        value: Tensor | None = state.get(key)
        if value is not None:
            state[key] = None
        return value
