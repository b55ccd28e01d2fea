"""Scales a gradient, for the `horovod.*` modules; see common/_horovod.py."""

from collections.abc import Callable

import tensorflow as tf

from roundel.tensorflow._types import Gradient, Tensor


def scale_gradient(value: object, factor: float) -> object:
    if not (tf.is_tensor(value) or hasattr(value, "assign")):
        return value

    @tf.custom_gradient
    def identity(tensor: Tensor) -> tuple[Tensor, Callable[[Gradient], Tensor]]:
        return tf.identity(tensor), lambda gradient: tf.convert_to_tensor(gradient) * factor

    tensor = tf.convert_to_tensor(value)
    return identity(tensor) if tensor.dtype.is_floating or tensor.dtype.is_complex else tensor
