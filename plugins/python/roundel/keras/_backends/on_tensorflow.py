"""What roundel.keras needs of a back end, on TensorFlow."""

import numpy as np
import tensorflow as tf

import roundel.tensorflow as adapter
from roundel.tensorflow._errors import as_op_errors as errors
from roundel.tensorflow._optim.fit import BACKEND as FIT
from roundel.tensorflow._optim.fit import session
from roundel.tensorflow._optim.step_backend import StepBackend
from roundel.tensorflow.sparse._checkpoint import resume, save
from roundel.tensorflow.sparse._elastic import tables_of
from roundel.tensorflow.sparse._keras_hooks import hook_keras
from roundel.tensorflow.sparse._layer import create_table, look_up
from roundel.tensorflow.sparse._local.model import local_copy
from roundel.tensorflow.sparse._stock_operators import mask_of

__all__ = [
    "FIT",
    "StepBackend",
    "adapter",
    "cast",
    "create_table",
    "errors",
    "evaluate",
    "hook_keras",
    "local_copy",
    "look_up",
    "mask_of",
    "resume",
    "save",
    "session",
    "tables_of",
    "to_tensor",
]

cast, to_tensor = tf.cast, tf.convert_to_tensor


def evaluate(result: tf.Tensor | tf.Operation | None) -> tf.Tensor | np.ndarray | None:
    """In a v1 graph, runs the op and returns its value."""
    return result if result is None or (current := session()) is None else current.run(result)
