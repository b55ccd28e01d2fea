"""Passes tensors to the native module and back, in host memory."""

import tensorflow as tf

from roundel.common._types import Capsule
from roundel.tensorflow._types import Tensor, Variable


def to_capsule(value: Tensor | Variable) -> Capsule:
    with tf.device("/device:CPU:0"):
        return tf.experimental.dlpack.to_dlpack(tf.identity(value))


from_capsule = tf.experimental.dlpack.from_dlpack
