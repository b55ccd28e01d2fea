"""Puts the reduction of gradients before an optimizer's update.

The instance is patched and keeps its class, so what it saves loads without Roundel.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
import threading
import types
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from roundel.common._keras._compat import COMPUTE_GRADIENTS, stored_learning_rate, trained_variables
from roundel.common._keras._types import Gradient, Tensor
from roundel.common._keras.layers import PACKAGES
from roundel.common._keras.variables import counter_of, innermost
from roundel.common._policy import WRAPPED_TWICE, Policy
from roundel.common._types import Function

if TYPE_CHECKING:
    import tensorflow as tf
    from keras import Optimizer, Variable

Update = Callable[[list[Any]], Any]
"""The optimizer's own step, on the gradients that it is given."""


class StepBackend(Protocol):
    """The part of a distributed optimizer's step that depends on the framework."""

    policy: Policy

    def expect_backward(self, variables: Sequence[Variable]) -> None:
        """Says that the next backward pass will probably give the gradients of the next step."""

    def reduce(
        self, gradients: Sequence[Gradient], variables: Sequence[Variable]
    ) -> list[Gradient]:
        """Reduces gradients that the program will see before it applies them."""

    def take_tables(
        self,
        gradients: Sequence[Gradient],
        variables: Sequence[Variable],
        update: Update,
        optimizer: Optimizer,
    ) -> tuple[Sequence[Gradient], Update]:
        """Returns the gradients and the update to pass to `step`, so that it steps tables too."""

    def step(
        self,
        gradients: Sequence[Gradient],
        variables: Sequence[Variable],
        update: Update,
        counter: Variable,
    ) -> object:
        """Reduces the gradients, and calls `update` with them.

        `counter` is the variable, if any, that counts all calls, including those without an update.
        In a stateless step it is that variable's value.
        """


class OptimizerHooks:
    """Each method replaces the optimizer's method of the same name, and gets that as `original`."""

    def __init__(self, optimizer: Optimizer, step_backend: StepBackend) -> None:
        self.step_backend = step_backend
        self.has_been_called = False
        self._optimizer = optimizer
        self._thread = threading.local()

    def intercept(
        self, name: str, original: Function, /, *args: object, **kwargs: object
    ) -> object:
        """Calls the hook. The methods call each other, so only the outermost call reduces."""
        if getattr(self._thread, "is_inside", False):
            return original(*args, **kwargs)
        self._thread.is_inside = self.has_been_called = True
        try:
            return getattr(self, name)(original, *args, **kwargs)
        finally:
            self._thread.is_inside = False

    def scale_loss(self, original: Function, loss: Tensor) -> object:
        self.step_backend.expect_backward(trained_variables(innermost(self._optimizer)))
        return original(loss)

    def apply(
        self,
        original: types.MethodType,
        grads: Sequence[Gradient],
        trainable_variables: Iterable[Variable] | None = None,
    ) -> None:
        given = None if trainable_variables is None else list(trainable_variables)
        variables = trained_variables(self._optimizer) if given is None else given
        if len(grads) != len(variables):
            if given:
                raise ValueError(f"there are {len(grads)} gradients for {len(given)} variables")
            original(grads, given)  # Keras raises, or has nothing to do.
            return
        counter = counter_of(self._optimizer)
        self._step(original, grads, variables, lambda totals: original(totals, given), counter)

    def apply_gradients(
        self,
        original: types.MethodType,
        grads_and_vars: Iterable[tuple[Gradient, Variable]],
        *args: object,
        **kwargs: object,
    ) -> object:
        aggregates = kwargs.get("experimental_aggregate_gradients", True)
        if not aggregates or kwargs.get("skip_gradients_aggregation"):
            return original(grads_and_vars, *args, **kwargs)
        gradients, variables = _unzip(grads_and_vars)
        counter = counter_of(self._optimizer)
        if counter is None:  # An optimizer of TensorFlow 1.
            counter = kwargs.get("global_step", args[0] if args else None)

        def update(totals: list[Gradient]) -> object:
            return original(list(zip(totals, variables, strict=True)), *args, **kwargs)

        return self._step(original, gradients, variables, update, counter)

    def stateless_apply(
        self,
        original: Any,
        optimizer_variables: Sequence[Tensor],
        grads: Sequence[Gradient],
        trainable_variables: Sequence[Tensor],
    ) -> object:
        if self.step_backend.policy.passes > 1:
            raise ValueError(
                "stateless_apply cannot keep the sums of backward_passes_per_step: use the "
                "optimizer's gradient_accumulation_steps"
            )
        variables = trained_variables(self._optimizer)
        if len(grads) != len(variables):
            return original(optimizer_variables, grads, trainable_variables)
        values = dict(zip(map(id, original.__self__.variables), optimizer_variables, strict=False))

        def update(totals: list[Gradient]) -> object:
            return original(optimizer_variables, totals, trainable_variables)

        # On JAX the guard reads its hyperparameters here.
        if hasattr(self.step_backend, "note_state"):
            self.step_backend.note_state(original.__self__, values)
        count = values.get(id(counter_of(self._optimizer)), 0)
        return self.step_backend.step(grads, variables, update, count)

    def compute_gradients(self, original: Function, *args: object, **kwargs: object) -> object:
        gradients, variables = _unzip(original(*args, **kwargs))
        return list(zip(self.step_backend.reduce(gradients, variables), variables, strict=True))

    _compute_gradients = compute_gradients

    def aggregate_gradients(
        self, original: Function, grads_and_vars: Iterable[tuple[Gradient, Variable]]
    ) -> object:
        if self.step_backend.policy.passes > 1:
            raise ValueError("aggregate_gradients cannot be used with backward_passes_per_step")
        return self.compute_gradients(original, grads_and_vars)

    def get_gradients(
        self, original: Function, loss: Tensor, params: Iterable[Variable]
    ) -> list[Gradient]:
        return self.step_backend.reduce(original(loss, params), list(params))

    def _step(
        self,
        original: types.MethodType,
        gradients: Sequence[Gradient],
        variables: Sequence[Variable],
        update: Update,
        counter: Variable,
    ) -> object:
        # The method's owner may be a LossScaleOptimizer around this one.
        gradients, update = self.step_backend.take_tables(
            gradients, variables, update, original.__self__
        )
        passes = self.step_backend.policy.passes
        if passes == 1 or not hasattr(self._optimizer, "stateless_apply"):
            return self.step_backend.step(gradients, variables, update, counter)

        # Keras 3 starts its EMA when the counter is zero, so let it count only updates.
        def counting_updates(totals: list[Gradient]) -> object:
            counter.assign(counter // passes)
            result = update(totals)
            counter.assign(counter * passes)
            return result

        return self.step_backend.step(gradients, variables, counting_updates, counter)

    def stepping_alone(self, variable: Variable) -> Callable[[tf.IndexedSlices, float], None]:
        """Returns a function that applies a gradient to a shard after this rank has joined."""
        inner, counter = innermost(self._optimizer), counter_of(self._optimizer)
        passes = self.step_backend.policy.passes
        # Each table is stepped by itself, so each keeps its own count.
        updates = itertools.count(int(counter.numpy()) // passes)

        def step(gradient: tf.IndexedSlices, rate: float) -> None:
            count = next(updates)
            counter.assign(count)
            if hasattr(own := stored_learning_rate(inner), "assign"):
                own.assign(rate)
            self._thread.is_inside = True
            try:
                inner.apply_gradients([(gradient, variable)])
            finally:
                self._thread.is_inside = False
            counter.assign((count + 1) * passes)

        return step


_HOOKS = (
    "scale_loss",
    "apply",
    "apply_gradients",
    "stateless_apply",
    "compute_gradients",
    COMPUTE_GRADIENTS,
    "aggregate_gradients",
    "get_gradients",
)


def _unzip(pairs: Iterable[tuple[Gradient, Variable]]) -> tuple[list[Gradient], list[Variable]]:
    pairs = list(pairs)
    return [gradient for gradient, _ in pairs], [variable for _, variable in pairs]


def hooks_of(optimizer: Optimizer) -> OptimizerHooks | None:
    own: OptimizerHooks | None = getattr(optimizer, "__dict__", {}).get("_roundel")
    if own is None and hasattr(optimizer, "inner_optimizer"):
        return hooks_of(optimizer.inner_optimizer)
    return own


def _outermost(name: str, method: Function) -> Function:
    @functools.wraps(method)
    def intercepted(self: Optimizer, *args: object, **kwargs: object) -> object:
        hooks = hooks_of(self)
        if hooks is None:
            return method(self, *args, **kwargs)
        return hooks.intercept(name, types.MethodType(method, self), *args, **kwargs)

    return intercepted


@functools.cache
def _hook_loss_scaling(keras_name: str) -> None:
    """Patches LossScaleOptimizer, which `compile()` may put around a distributed optimizer.

    It must see the reduced gradients. Otherwise a rank that overflows would skip its reduction,
    while the others wait in theirs.
    """
    precision = getattr(sys.modules.get(keras_name), "mixed_precision", None)
    if precision is None:
        return
    # In Keras 2 the public class only chooses among its subclasses.
    base = precision.LossScaleOptimizer
    for kind in [base, *base.__subclasses__()]:
        for name in _HOOKS:
            if inspect.isfunction(method := vars(kind).get(name)):
                setattr(kind, name, _outermost(name, method))


def distribute(optimizer: Optimizer, step_backend: StepBackend) -> Optimizer:
    """Patches the optimizer to reduce its gradients, and returns it."""
    if isinstance(optimizer, type) or not hasattr(optimizer, "apply_gradients"):
        raise ValueError(f"optimizer must be a Keras or TensorFlow optimizer, not {optimizer!r}")
    if (hooks := hooks_of(optimizer)) is not None:
        if hooks.step_backend.policy.reduces:
            raise ValueError(WRAPPED_TWICE)
        hooks.step_backend = step_backend
        vars(optimizer).update(register_local_var=step_backend.policy.keep_local)
        return optimizer
    hooks = OptimizerHooks(optimizer, step_backend)
    patches: dict[str, Function] = {
        name: functools.partial(hooks.intercept, name, getattr(optimizer, name))
        for name in _HOOKS
        if hasattr(type(optimizer), name)
    }
    # Bypass __setattr__, which would track these as state.
    vars(optimizer).update(
        patches, _roundel=hooks, register_local_var=step_backend.policy.keep_local
    )
    for package in {kind.__module__.partition(".")[0] for kind in type(optimizer).__mro__}:
        if package in PACKAGES:
            _hook_loss_scaling(package)
    return optimizer
