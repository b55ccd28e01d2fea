"""Optimizers for programs that reduce their dense gradients themselves."""

import functools
from collections.abc import Iterable

import tensorflow as tf

from roundel import sparse
from roundel.common._keras.optimizer import distribute, hooks_of
from roundel.common._ops import Sum
from roundel.common._policy import Policy
from roundel.tensorflow._optim.step_backend import StepBackend
from roundel.tensorflow._types import Gradient, Optimizer, Variable


def OptimizerWrapper(optimizer: Optimizer) -> Optimizer:
    """Lets an optimizer update any table. It does not reduce the dense gradients.

    Args:
        optimizer: A Keras optimizer.

    Returns:
        The same optimizer, patched in place.
    """
    if isinstance(optimizer, SGD) or hooks_of(optimizer) is not None:
        return optimizer
    return distribute(optimizer, StepBackend(Policy(op=Sum, scales_local=False, reduces=False)))


class SGD(sparse.SGD):
    """Plain SGD. Pass it to a table as its fused optimizer, or call `apply_gradients`.

    Args:
        lr: The learning rate, or a function of the step count. A fused optimizer may leave it out,
            to follow the program's optimizer.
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
            ValueError: There is no learning rate.
        """
        if self.lr is None:
            raise ValueError("SGD needs a learning rate to apply gradients")
        optimizer = self._optimizer
        optimizer.learning_rate.assign(
            self.lr(optimizer.iterations) if callable(self.lr) else self.lr
        )
        return optimizer.apply_gradients(grads_and_vars)
