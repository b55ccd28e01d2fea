"""What roundel.keras needs of a back end, on TensorFlow."""

from typing import Any

import tensorflow as tf

import roundel.tensorflow as adapter
from roundel.tensorflow._errors import as_op_errors as errors
from roundel.tensorflow._stepper import Stepper
from roundel.tensorflow.sparse._layer import create_table, look_up

__all__ = [
    "Stepper",
    "adapter",
    "cast",
    "create_table",
    "errors",
    "evaluate",
    "look_up",
    "to_tensor",
]

cast, to_tensor = tf.cast, tf.convert_to_tensor


def evaluate(result: Any) -> Any:
    """Keras 2 can run in a v1 graph, where it has a session."""
    if result is None or tf.compat.v1.executing_eagerly_outside_functions():
        return result
    return tf.compat.v1.keras.backend.get_session().run(result)
