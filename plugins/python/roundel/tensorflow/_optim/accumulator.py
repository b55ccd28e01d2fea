"""Keeps the sums of several backward passes in variables, which graphs can add to."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from roundel.common._gradients.accumulator import GradientAccumulator
from roundel.tensorflow._graph.control_flow import after, hidden_variable, in_v1_graph, require
from roundel.tensorflow._types import Gradient, Tensor, Variable


class VariableSum:
    """A running sum in a hidden variable. In a v1 graph it initialises itself."""

    def __init__(self, shape: Sequence[int] = (), dtype: tf.DType = tf.int64) -> None:
        self._zeros: Callable[[], Tensor] = lambda: tf.zeros(shape, dtype)
        self._variable = hidden_variable(self._zeros)

    def add(self, value: Gradient | int) -> Tensor:
        variable, ready = self._variable, None
        if in_v1_graph():
            ready = tf.cond(variable.is_initialized(), tf.no_op, lambda: tf.group(self._clear()))
        with after(ready):
            if isinstance(value, tf.IndexedSlices):
                return variable.scatter_add(value)
            return variable.assign_add(value)

    def take(self) -> Tensor:
        total = self._variable.read_value()
        with after(total):
            cleared = self._clear()
        with after(cleared):
            return tf.identity(total)

    def _clear(self) -> Tensor:
        return self._variable.assign(self._zeros())


class TensorFlowAccumulator(GradientAccumulator):
    after = staticmethod(after)

    def require(self, condition: Tensor | bool, message: str) -> tf.Operation:
        return require(condition, message)

    def new_sum(self, variable: Variable | None) -> VariableSum:
        if variable is None:
            return VariableSum()
        return VariableSum(variable.shape, tf.as_dtype(variable.dtype).base_dtype)

    def is_tracing(self) -> bool:
        return not tf.executing_eagerly()
