"""Turns any PyTorch optimizer into one that steps on the gradients of all ranks."""

import collections
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from torch import Tensor
from torch.optim import Optimizer

from roundel import _native
from roundel.common._compression import Compressor
from roundel.common._ops import Adasum, Average
from roundel.common._policy import WRAPPED_TWICE, checked_passes
from roundel.common._process_sets import ProcessSet, global_process_set, place_in, ranks_of
from roundel.torch._compat import takes_step_hooks
from roundel.torch._compression import Compression
from roundel.torch._mirroring.optimizer_state import parameters_of, require_optimizer
from roundel.torch._mirroring.sharded_state import ShardedState, require_elementwise
from roundel.torch._optim import clipping
from roundel.torch._optim.adasum import AdasumHooks
from roundel.torch._optim.backward_hooks import backward_hooks
from roundel.torch._optim.ddp import watch_for_ddp
from roundel.torch._optim.gradient import OptimizerPolicy
from roundel.torch._optim.optimizer_hooks import GradientHooks, OptimizerHooks


class _Distributed:
    """The methods that a wrapped optimizer gains."""

    _roundel: OptimizerHooks

    # Step hooks are not enough: wrappers such as Lookahead do not run them, and on PyTorch 2.1 no
    # optimizer does once torch.compile has been used.
    def step(self, *args: object, **kwargs: object) -> object:
        """Reduces any gradient that backward has not reduced, and takes the optimizer's step.

        Args:
            *args: As for the optimizer. A closure's gradients and loss are reduced too.
            **kwargs: The same.

        Returns:
            What the optimizer returns.

        Raises:
            HorovodInternalError: The ranks' hyperparameters or parameters have drifted apart.
        """
        hooks = self._roundel
        args, kwargs = hooks.before_step(hooks.original, (self, *args), kwargs)
        hooks.are_suspended = True
        try:
            result = super().step(*args[1:], **kwargs)  # type: ignore[misc]
        finally:
            hooks.are_suspended = False
        hooks.after_step()
        return result

    step.hooked = True  # type: ignore[attr-defined]  # Or PyTorch would run all hooks twice.

    def synchronize(self) -> None:
        """Reduces any gradient that backward has not reduced. `step()` does this by itself."""
        self._roundel.synchronize()

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Lets a script for Horovod say that it has called `synchronize()`.

        Returns:
            A context in which `step()` raises if backward has left a gradient to be reduced.
        """
        before, self._roundel.skip_synchronize = self._roundel.skip_synchronize, True
        try:
            yield
        finally:
            self._roundel.skip_synchronize = before

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulates gradients without communication.

        Returns:
            A context in which backward passes add up locally. The next pass outside it reduces all.
        """
        policy = self._roundel.policy
        before, policy.paused = policy.paused, True
        try:
            yield
        finally:
            policy.paused = before

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Changes `backward_passes_per_step`.

        Args:
            passes: How many backward passes a step has. All but the last stay local.

        Raises:
            ValueError: `passes` is not an integer from 1 up.
        """
        self._roundel.policy.passes = checked_passes(passes)

    def zero_grad(self, *args: object, **kwargs: object) -> None:
        """Waits for any reduction in flight, and clears the gradients.

        Args:
            *args: As for the optimizer.
            **kwargs: The same.
        """
        backward_hooks.end_backward()
        super().zero_grad(*args, **kwargs)  # type: ignore[misc]
        self._roundel.forget_gradients(zeroed=True)

    def add_param_group(self, param_group: dict[str, object]) -> None:
        """Adds parameters, whose gradients are then reduced too. All ranks must add the same.

        Args:
            param_group: As for the optimizer.

        Raises:
            ValueError: The optimizer refuses the group, or FSDP has sharded one of its parameters.
        """
        super().add_param_group(param_group)  # type: ignore[misc]
        self._roundel.track_new_parameters()

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(
            "a DistributedOptimizer cannot be copied or pickled, since the copy would not be "
            "distributed: save its state_dict()"
        )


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
    if pairs and (unnamed := [p for p in parameters_of(optimizer) if id(p) not in names]):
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
    *,
    shard_state: bool = False,
) -> Any:
    """Makes an optimizer step on the gradients of all ranks.

    Gradients are reduced while backward runs, and are the same on all ranks when it returns. All
    ranks must wrap the same optimizers in the same order.

    Args:
        optimizer: Any PyTorch optimizer.
        named_parameters: Names the gradients in errors and in the timeline.
        compression: How to compress the data in transit, such as `Compression.fp16`.
        backward_passes_per_step: How many backward passes a step has. All but the last stay local.
        op: Average (the default), Sum, Min, Max or Product. With Adasum, each rank steps on its own
            gradients, and the steps are combined.
        gradient_predivide_factor: Gradients are divided by it before the sum and multiplied by it
            after, which can avoid overflow. It needs `op=Average`.
        num_groups: Has no effect.
        groups: Has no effect.
        sparse_as_dense: Whether to convert sparse gradients to dense ones first.
        process_set: The ranks that take part.
        shard_state: Whether each of N ranks keeps 1/N of the state, and updates 1/N of each
            parameter. All ranks must then call `state_dict()` together.

    Returns:
        An optimizer of a subclass with the same name, which shares all state with `optimizer`.

    Raises:
        TypeError: `optimizer` is no PyTorch optimizer.
        ValueError: An argument is invalid, or the optimizer is distributed already.
    """
    _native.size()  # Raises before init().
    ranks = ranks_of(process_set)
    require_optimizer(optimizer)
    if hasattr(optimizer, "_roundel"):
        raise ValueError(WRAPPED_TWICE)
    policy = OptimizerPolicy(
        ranks, op, gradient_predivide_factor, compression, sparse_as_dense,
        passes=backward_passes_per_step,
    )  # fmt: skip
    if shard_state:
        require_elementwise(optimizer)
        if op == Adasum:
            raise ValueError("shard_state cannot work with Adasum, for which each rank steps alone")
    kind = AdasumHooks if op == Adasum else GradientHooks
    hooks = (kind if process_set.included() else OptimizerHooks)(
        optimizer, _checked_names(optimizer, named_parameters), policy
    )
    if shard_state and isinstance(hooks, GradientHooks) and place_in(ranks)[1] > 1:
        hooks.sharded_state = ShardedState(optimizer, ranks)

    clipping.install()
    watch_for_ddp(hooks)
    base = type(optimizer)
    subclass = type(base.__name__, (_Distributed, base), {"__module__": base.__module__})
    wrapped: Any = object.__new__(subclass)
    # With one dict and step hooks, whatever still holds the original is distributed as well.
    wrapped.__dict__ = optimizer.__dict__
    wrapped._roundel = hooks
    if takes_step_hooks(wrapped):
        wrapped.register_step_pre_hook(
            lambda *call: None if hooks.are_suspended else hooks.before_step(*call)
        )
        wrapped.register_step_post_hook(
            lambda *_: None if hooks.are_suspended else hooks.after_step()
        )
    return wrapped
