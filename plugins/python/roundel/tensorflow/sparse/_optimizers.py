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
    """Lets the optimizer update any table, and returns it. It reduces nothing."""
    if isinstance(optimizer, SGD) or hooks_of(optimizer) is not None:
        return optimizer
    return distribute(optimizer, StepBackend(Policy(op=Sum, scales_local=False, reduces=False)))


class SGD(sparse.SGD):
    """A table's fused optimizer, or else an optimizer for any tables."""

    @functools.cached_property
    def _optimizer(self) -> Optimizer:
        with tf.init_scope():
            return OptimizerWrapper(tf.keras.optimizers.SGD())

    def apply_gradients(
        self, grads_and_vars: Iterable[tuple[Gradient | None, Variable]]
    ) -> Variable | tf.Operation | None:
        if self.lr is None:
            raise ValueError("SGD needs a learning rate to apply gradients")
        optimizer = self._optimizer
        optimizer.learning_rate.assign(
            self.lr(optimizer.iterations) if callable(self.lr) else self.lr
        )
        return optimizer.apply_gradients(grads_and_vars)
