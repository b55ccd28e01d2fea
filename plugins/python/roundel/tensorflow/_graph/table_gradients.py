"""The gradients of tables, and arithmetic that keeps their type and their marks."""

from typing import NoReturn

import tensorflow as tf

from roundel.tensorflow._types import Gradient, Tensor


class KeyedSlices(tf.IndexedSlices):
    """The gradient of a table in the engine. It has no dense form, since its indices are keys."""

    def __init__(self, values: Tensor, keys: Tensor, shape: Tensor, table: str) -> None:
        super().__init__(values, keys, shape)
        self.table = table


def dense_gradient_message(table: str) -> str:
    return (
        f"the gradient of table {table!r} must stay IndexedSlices, since the engine holds its "
        "rows. So a loss can use it only through lookups: leave it out of a penalty over variables "
        "(see filter_variables), and penalise the rows that lookups give, or use AdamW or Ftrl. "
        "Its optimizer needs DistributedOptimizer or OptimizerWrapper"
    )


def _refuse_dense(gradient: KeyedSlices, *_args: object, **_kwargs: object) -> NoReturn:
    raise ValueError(dense_gradient_message(gradient.table))


tf.register_tensor_conversion_function(KeyedSlices, _refuse_dense, priority=0)


def scaled(gradient: Gradient, factor: Tensor | float) -> Gradient:
    if isinstance(gradient, tf.IndexedSlices):
        values = scaled(gradient.values, factor)
        if isinstance(gradient, KeyedSlices):
            return KeyedSlices(values, gradient.indices, gradient.dense_shape, gradient.table)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return gradient * tf.cast(factor, gradient.dtype)


def squared_norm(gradient: Gradient) -> Tensor:
    values = gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient
    return tf.reduce_sum(tf.square(tf.cast(values, tf.float64)))
