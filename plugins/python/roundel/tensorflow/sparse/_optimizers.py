"""Optimizers for programs that reduce their dense gradients themselves."""

import functools
from collections.abc import Iterable

import tensorflow as tf

from roundel import sparse
from roundel.common._keras.layers import package_of
from roundel.common._keras.optimizer import distribute, hooks_of
from roundel.common._ops import Sum
from roundel.common._policy import Policy
from roundel.common._types import Function
from roundel.tensorflow._ops.table_ops import number
from roundel.tensorflow._optim.rates import current_rates
from roundel.tensorflow._optim.step_backend import StepBackend
from roundel.tensorflow._shard import plain_of
from roundel.tensorflow._types import Gradient, Optimizer, Variable
from roundel.tensorflow.sparse._keras_hooks import IS_KERAS_3, hook_keras_2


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


def OptimizerWrapper(optimizer: Optimizer) -> Optimizer:
    """Lets an optimizer update any table. It does not reduce the dense gradients.

    Args:
        optimizer: An optimizer of Keras 3 or Keras 2, which may be a legacy one.

    Returns:
        The same optimizer, patched in place.
    """
    if isinstance(optimizer, SGD) or hooks_of(optimizer) is not None:
        return optimizer
    distribute(optimizer, StepBackend(Policy(op=Sum, scales_local=False, reduces=False)))
    if is_of_keras_2(optimizer):
        hook_keras_2()
        apply = functools.partial(_on_plain_variables, optimizer.apply_gradients)
        vars(optimizer)["apply_gradients"] = apply
    return optimizer


class SGD(sparse.SGD):
    """SGD. Pass it to a table as its fused optimizer, or call `apply_gradients`.

    Args:
        lr: The learning rate, or a function of the step count. A fused optimizer may leave it out,
            to follow the program's optimizer.
        momentum: For a fused optimizer, as in Keras.
        nesterov: Whether that is Nesterov's.
    """

    @functools.cached_property
    def _optimizer(self) -> Optimizer:
        with tf.init_scope():
            return OptimizerWrapper(tf.keras.optimizers.SGD())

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
        optimizer = self._optimizer
        is_function = callable(self.lr) and not tf.is_tensor(self.lr)
        rate = self.lr(optimizer.iterations) if is_function else self.lr  # type: ignore[operator]
        [rate] = current_rates([self], [number(rate)])
        optimizer.learning_rate.assign(tf.cast(rate, tf.float32))
        return optimizer.apply_gradients(grads_and_vars)
