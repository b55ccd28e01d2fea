"""Names for the unions of TensorFlow's types that the adapter passes around.

TensorFlow ships no type information, so these guide the reader, and mypy cannot check them.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias, Union

import numpy as np
import tensorflow as tf

if TYPE_CHECKING:
    import keras

Tensor: TypeAlias = tf.Tensor

Variable: TypeAlias = Union[tf.Variable, "keras.Variable"]
"""Keras 3 wraps TensorFlow's variable in a class of its own."""

TensorLike: TypeAlias = Tensor | Variable | np.ndarray | Sequence[float] | float
"""What `tf.convert_to_tensor` takes."""

Gradient: TypeAlias = Tensor | tf.IndexedSlices
"""Dense or sparse. A variable that the loss does not depend on has None in its place."""

Gradients: TypeAlias = list[Gradient | None]
"""One for each variable."""

Optimizer: TypeAlias = Union[tf.compat.v1.train.Optimizer, "keras.Optimizer"]
