"""What Roundel adds to one optimizer, through its step hooks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from roundel import _native
from roundel.common._lifecycle import settings
from roundel.common._mirror import verify
from roundel.common._ops import Adasum, Request
from roundel.common._process_sets import members_of
from roundel.torch._calls import run, run_reduction
from roundel.torch._gradient import Policy
from roundel.torch._ledger import Tracked
from roundel.torch._reducer import reducer
from roundel.torch._tensors import checksum

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Attachment:
    """This one leaves the optimizer alone, as on a rank outside its process set."""

    def __init__(self, original: Optimizer, names: dict[int, str], policy: Policy) -> None:
        self.original = original  # A scheduler made before wrapping refers to it only weakly.
        self.policy = policy
        self.skip_synchronize = False
        self._names = names

    def track_new_parameters(self) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def forget_gradients(self) -> None:
        pass

    def before_step(self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        return args, kwargs

    def after_step(self, *_: Any) -> None:
        pass

    def _count_step(self) -> None:
        self.policy.steps += 1
        if settings.verify_every and self.policy.steps % settings.verify_every == 0:
            checksums = {
                self._names.get(id(parameter), f"#{index}"): checksum(parameter)
                for index, parameter in enumerate(parameters_of(self.original))
            }
            verify(checksums, self.policy.ranks, f" by step {self.policy.steps}")


class GradientAttachment(Attachment):
    """Has the optimizer step on reduced gradients."""

    def __init__(self, original: Optimizer, names: dict[int, str], policy: Policy) -> None:
        super().__init__(original, names, policy)
        self._closure: Callable[[], Any] | None = None
        self._prefix = reducer.prefix_for(policy.ranks)
        self._tracked: dict[int, Tracked] = {}
        self.track_new_parameters()

    def track_new_parameters(self) -> None:
        for parameter in parameters_of(self.original):
            if id(parameter) not in self._tracked:
                name = self._prefix + self._names.get(id(parameter), f"#{len(self._tracked)}")
                gradient = reducer.track(parameter, name, self.policy)
                self._tracked[id(parameter)] = (parameter, gradient)

    def synchronize(self) -> None:
        self.track_new_parameters()
        reducer.synchronize(self.policy, self._tracked.values())

    def forget_gradients(self) -> None:
        for parameter, gradient in self._tracked.values():
            gradient.expire(parameter)

    def before_step(self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        # args[0] is the optimizer.
        if kwargs.get("closure") is not None:
            kwargs = {**kwargs, "closure": self._distributed(kwargs["closure"])}
        elif len(args) > 1 and callable(args[1]):
            args = (args[0], self._distributed(args[1]), *args[2:])
        elif not self.skip_synchronize:
            self.synchronize()
        elif any(g.news and p.grad is not None for p, g in self._tracked.values()):
            raise RuntimeError(
                "step() inside skip_synchronize() would use gradients that have not been reduced: "
                "call optimizer.synchronize() after the last backward pass"
            )
        return args, kwargs

    def after_step(self, *_: Any) -> None:
        self.policy.passes = 0
        self._closure = None
        self.forget_gradients()
        self._count_step()

    def _distributed(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """The loss is reduced too: optimizers such as LBFGS branch on it."""

        if closure is self._closure:
            return closure  # A subclass has passed it on to its base's step().

        def distributed() -> Any:
            self.forget_gradients()
            self.policy.passes = 0
            loss = closure()
            self.synchronize()
            if loss is None:
                return None
            is_tensor = isinstance(loss, Tensor)
            local = loss.detach() if is_tensor else torch.tensor(loss, dtype=torch.float64)
            request = Request("allreduce", "roundel.loss", self.policy.ranks, self.policy.op)
            [total] = run(request, [local])
            return total if is_tensor else total.item()

        self._closure = distributed
        return distributed


class AdasumAttachment(Attachment):
    """Lets each rank step on its own gradients, and combines the steps."""

    def __init__(self, original: Optimizer, names: dict[int, str], policy: Policy) -> None:
        super().__init__(original, names, policy)
        self._name = reducer.prefix_for(policy.ranks) + "steps"
        self._before: list[tuple[Tensor, Tensor]] = []

    def before_step(self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        trained = [p for p in parameters_of(self.original) if p.requires_grad or p.grad is not None]
        # A subclass's step() may run the hooks twice. The outer after_step then has nothing to do.
        self._before = [(p, p.detach().clone()) for p in trained]
        return args, kwargs

    @torch.no_grad()
    def after_step(self, *_: Any) -> None:
        before, self._before = self._before, []
        if not before:
            return
        request = Request("allreduce", self._name, self.policy.ranks, Adasum)
        steps = run_reduction(request, [p - old for p, old in before], self.policy.compression)
        for (parameter, old), step in zip(before, steps, strict=True):
            parameter.copy_(old + step)
        [self.policy.steps] = _native.maxima(
            [self.policy.steps], self._name, members_of(request.ranks)
        )
        self._count_step()
