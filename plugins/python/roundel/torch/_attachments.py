"""What Roundel adds to one optimizer."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from roundel import _native
from roundel.common._lifecycle import settings
from roundel.common._mirror import verify
from roundel.common._ops import Request
from roundel.torch._calls import run
from roundel.torch._gradient import Policy, is_zero
from roundel.torch._ledger import Tracked
from roundel.torch._reducer import reducer
from roundel.torch._shard import is_mirrored, is_of_table, shard_of
from roundel.torch._table_stepper import TableStepper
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
        self.hooks_are_off = False
        self._names = names
        self._check_tables()

    def track_new_parameters(self) -> None:
        self._check_tables()

    def _check_tables(self) -> None:
        for parameter in parameters_of(self.original):
            if (shard := shard_of(parameter)) is not None:
                self.policy.require_fit_for_tables(shard.name)

    def synchronize(self) -> None:
        pass

    def forget_gradients(self, zeroed: bool = False) -> None:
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
                if is_mirrored(parameter)
            }
            verify(checksums, self.policy.ranks, f" by step {self.policy.steps}")


class GradientAttachment(Attachment):
    """Has the optimizer step on reduced gradients."""

    def __init__(self, original: Optimizer, names: dict[int, str], policy: Policy) -> None:
        super().__init__(original, names, policy)
        self._closure: Callable[[], Any] | None = None
        self._has_warned = False
        self._prefix = reducer.prefix_for(policy.ranks)
        self._tracked: dict[int, Tracked] = {}
        self._tables = TableStepper(original, policy, self._step_without_hooks)
        self.track_new_parameters()

    def track_new_parameters(self) -> None:
        for parameter in parameters_of(self.original):
            if id(parameter) in self._tracked:
                continue
            if is_of_table(parameter):
                self._tables.track(parameter)
            else:
                name = self._prefix + self._names.get(id(parameter), f"#{len(self._tracked)}")
                gradient = reducer.track(parameter, name, self.policy)
                self._tracked[id(parameter)] = (parameter, gradient)

    def synchronize(self) -> None:
        self.track_new_parameters()
        reducer.synchronize(self.policy, self._tracked.values())

    def forget_gradients(self, zeroed: bool = False) -> None:
        self.policy.passes_run = 0
        for parameter, gradient in self._tracked.values():
            gradient.expire(parameter, zeroed)

    def before_step(self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        # args[0] is the optimizer.
        if kwargs.get("closure") is not None:
            kwargs = {**kwargs, "closure": self._distributed(kwargs["closure"])}
        elif len(args) > 1 and callable(args[1]):
            args = (args[0], self._distributed(args[1]), *args[2:])
        else:
            self._require_reduced()
            self._tables.step()
        return args, kwargs

    def _require_reduced(self) -> None:
        if not self.skip_synchronize:
            self.track_new_parameters()
            self._warn_of_written_gradients()
            self.synchronize()
        elif any(g.news and p.grad is not None for p, g in self._tracked.values()):
            raise RuntimeError(
                "step() inside skip_synchronize() would use gradients that have not been reduced: "
                "call optimizer.synchronize() after the last backward pass"
            )

    def _step_without_hooks(self) -> None:
        self.hooks_are_off = True
        try:
            type(self.original).step(self.original)
        finally:
            self.hooks_are_off = False

    def after_step(self, *_: Any) -> None:
        self._closure = None
        self.forget_gradients()
        self._count_step()

    def _warn_of_written_gradients(self) -> None:
        """No hook sees them, so nothing can tell whether they have been clipped since."""
        if self._has_warned or len(self.policy.ranks or range(_native.size())) == 1:
            return
        reducer.end_backward()
        for parameter, gradient in self._tracked.values():
            if gradient.is_current or gradient.news or (grad := parameter.grad) is None:
                continue
            if gradient.was_written(grad) and not is_zero(grad):
                self._has_warned = True
                warnings.warn(
                    f"{gradient.name!r} did not come from backward(), so it is reduced only now. "
                    "Clipping or unscaling it earlier has used this rank's part alone: call "
                    "optimizer.synchronize() right after writing it.",
                    RuntimeWarning,
                    stacklevel=4,
                )
                return

    def _distributed(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """The loss is reduced too: optimizers such as LBFGS branch on it."""

        if closure is self._closure:
            return closure  # A subclass has passed it on to its base's step().

        def distributed() -> Any:
            self.forget_gradients()
            loss = closure()
            self.synchronize()
            self._tables.step()
            if not isinstance(loss, Tensor | float | int):
                return loss
            local = (
                loss.detach()
                if isinstance(loss, Tensor)
                else torch.tensor(loss, dtype=torch.float64)
            )
            request = Request("allreduce", "roundel.loss", self.policy.ranks, self.policy.op)
            [total] = run(request, [local])
            return total if isinstance(loss, Tensor) else total.item()

        self._closure = distributed
        return distributed
