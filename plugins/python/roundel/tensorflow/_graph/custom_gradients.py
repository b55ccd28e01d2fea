"""Attaches a gradient function to tensors.

tf.custom_gradient would register each such function for good, and so keep its graph and variables.
"""

from collections.abc import Callable, Sequence

import tensorflow as tf

from roundel.tensorflow._compat import record_operation, stop_recording, variable_accessed
from roundel.tensorflow._types import Gradient, Gradients, Tensor


@tf.RegisterGradient("RoundelCustom")
def _custom_gradient(op: tf.Operation, *gradients: Gradient) -> Gradients:
    results: Gradients = op._roundel_backward(*gradients)
    return results


@tf.RegisterGradient("RoundelProxy")
def _proxy_gradient(_op: tf.Operation, gradient: Gradient) -> Gradients:
    return [gradient, None]


def with_gradient(tensors: Sequence[Tensor], backward: Callable[..., Gradients]) -> list[Tensor]:
    """Returns the same values. `backward` maps all their gradients to those of `tensors`."""
    graph = tf.compat.v1.get_default_graph()
    with stop_recording(), graph.gradient_override_map({"IdentityN": "RoundelCustom"}):
        results: list[Tensor] = tf.identity_n(list(tensors))
    if not tf.executing_eagerly():
        results[0].op._roundel_backward = backward
    record_operation("RoundelCustom", results, list(tensors), backward)
    return results


def proxy_for(variable: tf.Variable) -> Tensor:
    """Returns an empty tensor whose gradient becomes the variable's, for `with_gradient`.

    There the variable's value could be copied, and its handle would fail in a loop.
    """
    variable_accessed(variable)
    handle, nowhere = tf.convert_to_tensor(variable.handle), tf.zeros([0], tf.int64)
    graph = tf.compat.v1.get_default_graph()
    with stop_recording(), graph.gradient_override_map({"ResourceGather": "RoundelProxy"}):
        empty = tf.raw_ops.ResourceGather(resource=handle, indices=nowhere, dtype=variable.dtype)
    record_operation("RoundelProxy", [empty], [handle], lambda gradient: [gradient])
    return empty
