"""Optimizers for programs that reduce their dense gradients themselves."""

import functools
from collections.abc import Iterable

import tensorflow as tf

from roundel import sparse
from roundel.common._keras._compat import fresh_copy, lend_slots, settings_of, take_settings
from roundel.common._keras.layers import package_of
from roundel.common._keras.optimizer import distribute, hooks_of
from roundel.common._keras.variables import counter_of, innermost
from roundel.common._ops import Sum
from roundel.common._policy import Policy
from roundel.common._types import Function
from roundel.common._variables import key_of
from roundel.tensorflow._ops.table_ops import number, require_no_session
from roundel.tensorflow._optim.rates import current_rates
from roundel.tensorflow._optim.step_backend import StepBackend
from roundel.tensorflow._optim.table_updater import WRAPPER_OF
from roundel.tensorflow._tables.shard import plain_of
from roundel.tensorflow._types import Gradient, Optimizer, Variable
from roundel.tensorflow.sparse._keras_hooks import IS_KERAS_3, KERAS_PACKAGE, hook_keras_2

_WRAPPERS = "_roundel_wrappers"


def is_of_keras_2(optimizer: Optimizer) -> bool:
    """Whether it comes from tf_keras, while tables are variables of Keras 3."""
    return IS_KERAS_3 and "tf_keras" in map(package_of, type(optimizer).__mro__)


def _on_plain_variables(
    apply: Function,
    grads_and_vars: Iterable[tuple[Gradient | None, Variable]],
    *args: object,
    **kwargs: object,
) -> object:
    return apply([(g, plain_of(variable)) for g, variable in grads_and_vars], *args, **kwargs)


def _stepping_tables(optimizer: Optimizer, policy: Policy | None = None) -> Optimizer:
    """Patches the optimizer in place. Without a policy, it reduces nothing."""
    distribute(optimizer, StepBackend(policy or Policy(op=Sum, scales_local=False, reduces=False)))
    if is_of_keras_2(optimizer):
        hook_keras_2()
        apply = functools.partial(_on_plain_variables, optimizer.apply_gradients)
        vars(optimizer)["apply_gradients"] = apply
    return optimizer


class _Wrappers:
    """The wrappers of one optimizer. Each is a copy, which follows that optimizer's settings."""

    def __init__(self, original: Optimizer) -> None:
        self.made: list[Optimizer] = []
        self.original, self._settings = original, settings_of(original)
        lend_slots(original, self.made)

    def make(self) -> Optimizer:
        hooks = hooks_of(self.original)
        policy = None if hooks is None else hooks.step_backend.policy
        wrapper = _stepping_tables(fresh_copy(self.original), policy)
        for name in {"apply", "apply_gradients"} & vars(wrapper).keys():
            vars(wrapper)[name] = functools.partial(self._apply, vars(wrapper)[name])
        vars(wrapper)[WRAPPER_OF] = self
        self.made.append(wrapper)
        return wrapper

    def _apply(self, apply: Function, /, *args: object, **kwargs: object) -> object:
        before, self._settings = self._settings, settings_of(self.original)
        changes = {k: v for k, v in self._settings.items() if k not in before or before[k] is not v}
        for each in self.made if changes else ():
            take_settings(each, changes)
        return apply(*args, **kwargs)


def with_wrappers(optimizer: Optimizer) -> list[Optimizer]:
    """Given an optimizer or one of its wrappers, returns the optimizer and then all those."""
    wrappers = vars(optimizer).get(_WRAPPERS) or vars(optimizer).get(WRAPPER_OF)
    return [wrappers.original, *wrappers.made] if wrappers else [optimizer]


def OptimizerWrapper(optimizer: Optimizer) -> Optimizer:
    """Makes an optimizer that can update any table. It does not reduce the dense gradients.

    Args:
        optimizer: An optimizer of Keras 3 or Keras 2, which may be a legacy one.

    Returns:
        A copy that shares the optimizer's learning rate and follows its other settings. It has its
        own state and count of steps, so a step may call both. A LossScaleOptimizer, or one of
        TensorFlow 1, is patched and returned itself.

    Raises:
        ValueError: The optimizer has already been stepped or loaded.
    """
    require_no_session()
    if isinstance(optimizer, type) or not hasattr(optimizer, "apply_gradients"):
        raise ValueError(f"optimizer must be a Keras or TensorFlow optimizer, not {optimizer!r}")
    if isinstance(optimizer, SGD) or WRAPPER_OF in vars(optimizer):
        return optimizer
    if innermost(optimizer) is not optimizer or not hasattr(optimizer, "get_config"):
        return optimizer if hooks_of(optimizer) else _stepping_tables(optimizer)
    with tf.init_scope():
        if counter_of(optimizer).numpy():
            raise ValueError(
                "a wrapper starts with state of its own, and would lose what this optimizer has: "
                "call OptimizerWrapper before the optimizer's first step or load"
            )
        if _WRAPPERS not in vars(optimizer):
            vars(optimizer)[_WRAPPERS] = _Wrappers(optimizer)
        return vars(optimizer)[_WRAPPERS].make()


class SGD(sparse.SGD):
    """SGD. Pass it to a table as its fused optimizer, or call `apply_gradients`.

    Args:
        lr: The learning rate, or a function of the step count. A fused optimizer may leave it out,
            to follow the program's optimizer.
        momentum: For a fused optimizer, as in Keras.
        nesterov: Whether that is Nesterov's.
    """

    @functools.cached_property
    def _optimizers(self) -> dict[frozenset[int], Optimizer]:
        """The Keras optimizers, by the keys of their variables.

        There are several, since each accepts only the variables that it was built on.
        """
        return {}

    def _optimizer_for(self, variables: list[Variable]) -> Optimizer:
        keys = frozenset(map(key_of, variables))
        if (known := next(filter(keys.issubset, self._optimizers), keys)) not in self._optimizers:
            with tf.init_scope():
                self._optimizers[known] = _stepping_tables(KERAS_PACKAGE.optimizers.SGD())
                self._optimizers[known].build(variables)
        return self._optimizers[known]

    def apply_gradients(
        self, grads_and_vars: Iterable[tuple[Gradient | None, Variable]]
    ) -> Variable | tf.Operation | None:
        """Updates the variables, without reducing their gradients.

        Args:
            grads_and_vars: Pairs of a gradient and its variable.

        Returns:
            What Keras's `apply_gradients` returns.

        Raises:
            ValueError: There is no learning rate, or there is a momentum.
        """
        if self.lr is None:
            raise ValueError("SGD needs a learning rate to apply gradients")
        if self.momentum:
            raise ValueError("this SGD keeps no state: give Keras's SGD to OptimizerWrapper")
        pairs = list(grads_and_vars)
        optimizer = self._optimizer_for([variable for _, variable in pairs])
        is_function = callable(self.lr) and not tf.is_tensor(self.lr)
        rate = self.lr(optimizer.iterations) if is_function else self.lr  # type: ignore[operator]
        [rate] = current_rates([self], [number(rate)])
        optimizer.learning_rate.assign(tf.cast(rate, tf.float32))
        return optimizer.apply_gradients(pairs)
