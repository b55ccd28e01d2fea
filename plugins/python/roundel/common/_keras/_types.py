"""Names for the unions of types that Keras's back ends and versions bring.

Keras 2 and TensorFlow have classes of their own with the same roles. `Layer`, `Model`, `Optimizer`
and `Variable` stand for those too, throughout this package.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias, Union

if TYPE_CHECKING:
    import jax
    import numpy as np
    import tensorflow as tf
    import torch
    from keras import Layer, Metric, Model, Optimizer, Variable

Tensor: TypeAlias = Union["tf.Tensor", "torch.Tensor", "jax.Array"]
"""A tensor of the active back end."""

Gradient: TypeAlias = Union[Tensor, "tf.IndexedSlices", None]

Value: TypeAlias = Union[Tensor, "Variable", "np.ndarray", Sequence[float], float]
"""What a back end can convert to a tensor."""

VariableSource: TypeAlias = Union["Layer", "tf.Module", "Variable", Iterable["VariableSource"]]
"""A model, a layer, a module or a variable, or a collection of those."""

Optimizers: TypeAlias = Union["Optimizer", Sequence["Optimizer"], None]
"""One or several. None stands for those of the model."""

Metrics: TypeAlias = Union["Metric", "Model", Sequence["Metric"], Mapping[str, "Metric"]]
