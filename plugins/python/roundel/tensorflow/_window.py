"""Adds up the gradients of several backward passes."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from roundel.common._policy import CHANGED_VARIABLES
from roundel.tensorflow._flow import after, in_v1_graph, require
from roundel.tensorflow._library import Tensor


class Tally:
    """A variable of this rank's own, which starts at zero. No checkpoint holds it, and in a v1
    graph it needs no initialiser."""

    def __init__(self, shape: Any = (), dtype: Any = tf.int64) -> None:
        self._zeros: Callable[[], Tensor] = lambda: tf.zeros(shape, dtype)
        # Not tf.Variable, which a tf.function allows only in its first trace.
        with tf.init_scope():
            self._variable = ResourceVariable(
                self._zeros,
                trainable=False,
                collections=[tf.compat.v1.GraphKeys.LOCAL_VARIABLES],
                name="roundel_tally",
            )

    def add(self, value: Any) -> Any:
        variable, ready = self._variable, None
        if in_v1_graph():
            ready = tf.cond(variable.is_initialized(), tf.no_op, lambda: tf.group(self.clear()))
        with after(ready):
            if isinstance(value, tf.IndexedSlices):
                return variable.scatter_add(value)
            return variable.assign_add(value)

    def read(self) -> Tensor:
        return self._variable.read_value()

    def set(self, value: Tensor) -> Any:
        return self._variable.assign(value)

    def clear(self) -> Any:
        return self.set(self._zeros())


class Window:
    """For one list of variables."""

    def __init__(self, variables: Sequence[Any], passes: int) -> None:
        self.variables, self._passes = variables, passes
        self._count = Tally()
        self._sums: dict[int, Tally] = {}
        self._used: set[int] = set()
        """The variables that have had a gradient in this window, or in any graph."""
        self._is_traced = False

    def add(self, gradients: Sequence[Any]) -> Tensor:
        """Gives whether this was the window's last pass."""
        given = {index: g for index, g in enumerate(gradients) if g is not None}
        for index in sorted(given.keys() - self._used):
            self._begin_sum(index)
        self._is_traced |= not tf.executing_eagerly()
        with after([self._sums[index].add(gradient) for index, gradient in given.items()]):
            return tf.equal(self._count.add(1) % self._passes, 0)

    def take_sums(self, divisor: int) -> list[Any]:
        """And starts them again."""
        sums = {index: self._sums[index].read() / divisor for index in sorted(self._used)}
        with after(sums):
            cleared = [self._sums[index].clear() for index in sums]
        if not self._is_traced:
            self._used.clear()
        with after(cleared):
            return [tf.identity(sums[i]) if i in sums else None for i in range(len(self.variables))]

    def require_closed(self) -> Any:
        is_closed = tf.equal(self._count.add(0) % self._passes, 0)
        return require(is_closed, CHANGED_VARIABLES)

    def _begin_sum(self, index: int) -> None:
        variable = self.variables[index]
        if self._is_traced:
            raise ValueError(
                f"{variable.name!r} has a gradient now, but had none in a graph that ends the same "
                "backward_passes_per_step: pass unconnected_gradients='zero' to the tape"
            )
        if index not in self._sums:
            self._sums[index] = Tally(variable.shape, tf.as_dtype(variable.dtype).base_dtype)
        self._used.add(index)
