"""Turns any PyTorch optimizer into one that steps on the gradients of all ranks."""

import collections
import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from roundel import _native
from roundel.common._ops import (
    Average,
    Max,
    Min,
    ProcessSet,
    Product,
    Sum,
    check_process_set,
    global_process_set,
)
from roundel.torch._blocking import allreduce
from roundel.torch._compression import Compression, Compressor, check_compressor
from roundel.torch._gradient import Gradient, Policy
from roundel.torch._reducer import reducer

_serials = itertools.count()


class _Attachment:
    """What Roundel adds to one optimizer."""

    def __init__(self, original: Optimizer, names: dict[int, str], policy: Policy) -> None:
        self.original = original  # A scheduler made before wrapping refers to it only weakly.
        self.policy = policy
        self.skip_synchronize = False
        self._names = names
        self._closure: Callable[[], Any] | None = None
        serial = next(_serials)
        self._prefix = "gradient." if serial == 0 else f"gradient{serial}."
        self._gradients: dict[int, tuple[Tensor, Gradient]] = {}
        self.track_new_parameters()

    def track_new_parameters(self) -> None:
        for parameter in _parameters_of(self.original):
            if id(parameter) not in self._gradients:
                name = self._prefix + self._names.get(id(parameter), f"#{len(self._gradients)}")
                gradient = reducer.track(parameter, name, self.policy)
                self._gradients[id(parameter)] = (parameter, gradient)

    def synchronize(self) -> None:
        self.track_new_parameters()
        reducer.synchronize(self._gradients.values())

    def before_step(
        self, _optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        # args[0] is the optimizer.
        if kwargs.get("closure") is not None:
            kwargs = {**kwargs, "closure": self._distributed(kwargs["closure"])}
        elif len(args) > 1 and callable(args[1]):
            args = (args[0], self._distributed(args[1]), *args[2:])
        elif not self.skip_synchronize:
            self.synchronize()
        elif any(g.news and p.grad is not None for p, g in self._gradients.values()):
            raise RuntimeError(
                "step() inside skip_synchronize() would use gradients that have not been reduced: "
                "call optimizer.synchronize() after the last backward pass"
            )
        return args, kwargs

    def after_step(self, *_: Any) -> None:
        self.policy.passes = 0
        self._closure = None
        self.expire_gradients()

    def expire_gradients(self) -> None:
        for parameter, gradient in self._gradients.values():
            gradient.expire(parameter)

    def _distributed(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """The loss is reduced too: optimizers such as LBFGS branch on it."""

        if closure is self._closure:
            return closure  # A subclass has passed it on to its base's step().

        def run() -> Any:
            self.expire_gradients()
            loss = closure()
            self.synchronize()
            if loss is None:
                return None
            is_tensor = isinstance(loss, Tensor)
            local = loss.detach() if is_tensor else torch.tensor(loss, dtype=torch.float64)
            total = allreduce(local, name="roundel.loss", op=self.policy.op)
            return total if is_tensor else total.item()

        self._closure = run
        return run


class _Distributed:
    """The methods that a wrapped optimizer gains."""

    _roundel: _Attachment

    def synchronize(self) -> None:
        """Reduces any gradient that backward has not reduced. `step()` does this by itself."""
        self._roundel.synchronize()

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Inside it, `step()` relies on an earlier `synchronize()`."""
        before, self._roundel.skip_synchronize = self._roundel.skip_synchronize, True
        try:
            yield
        finally:
            self._roundel.skip_synchronize = before

    def set_backward_passes_per_step(self, passes: int) -> None:
        self._roundel.policy.passes_per_step = _checked_passes(passes)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        reducer.end_backward()
        super().zero_grad(*args, **kwargs)  # type: ignore[misc]
        self._roundel.expire_gradients()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)  # type: ignore[misc]
        self._roundel.track_new_parameters()

    def __reduce_ex__(self, protocol: object) -> Any:
        raise TypeError(
            "a DistributedOptimizer cannot be copied or pickled, since the copy would not be "
            "distributed: save its state_dict()"
        )


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _checked_passes(passes: int) -> int:
    if not isinstance(passes, int) or passes < 1:
        raise ValueError(f"backward_passes_per_step must be an integer from 1 up, not {passes!r}")
    return passes


def _checked_names(
    optimizer: Optimizer, named_parameters: Iterable[tuple[str, Tensor]] | None
) -> dict[int, str]:
    pairs = list(named_parameters or [])
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError("named_parameters must give (name, parameter) pairs")
    counts = collections.Counter(name for name, _ in pairs)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise ValueError(f"names in named_parameters must be unique, but these repeat: {repeated}")
    names = {id(parameter): str(name) for name, parameter in pairs}
    if pairs and (unnamed := [p for p in _parameters_of(optimizer) if id(p) not in names]):
        raise ValueError(
            f"named_parameters lacks {len(unnamed)} of the optimizer's parameters, "
            f"the first of shape {list(unnamed[0].shape)}"
        )
    return names


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Compressor = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: object = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns an optimizer of a same-named subclass that shares all state with `optimizer`.

    Gradients are reduced while backward runs, and are the same on all ranks when it returns. All
    ranks must wrap the same optimizers in the same order. `num_groups` and `groups` have no effect,
    since fusion needs no hints and cannot change a result.
    """
    _native.size()  # Raises before init().
    check_process_set(process_set)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}"
        )
    if hasattr(optimizer, "_roundel"):
        raise ValueError("this optimizer has been wrapped by DistributedOptimizer already")
    if op not in (Average, Sum, Min, Max, Product):
        raise ValueError(f"{op!r} is not an op: use Average, Sum, Min, Max or Product")
    if not 0 < gradient_predivide_factor < math.inf:
        raise ValueError(f"gradient_predivide_factor {gradient_predivide_factor} is not positive")
    if gradient_predivide_factor != 1.0 and op != Average:
        raise ValueError("gradient_predivide_factor needs op=Average")
    check_compressor(compression)
    passes = _checked_passes(backward_passes_per_step)
    policy = Policy(op, gradient_predivide_factor, compression, sparse_as_dense, passes)
    attachment = _Attachment(optimizer, _checked_names(optimizer, named_parameters), policy)

    base = type(optimizer)
    subclass = type(base.__name__, (_Distributed, base), {"__module__": base.__module__})
    wrapped: Any = object.__new__(subclass)
    # With one dict and step hooks, whatever still holds the original is distributed as well.
    wrapped.__dict__ = optimizer.__dict__
    wrapped._roundel = attachment
    wrapped.register_step_pre_hook(attachment.before_step)
    wrapped.register_step_post_hook(attachment.after_step)
    return wrapped
