"""Tells which variables the guard can check, and which belong to a trained model."""

import tensorflow as tf

from roundel.common._keras._compat import WRAPPED_VARIABLE
from roundel.common._keras.layers import layers_behind
from roundel.common._keras.local import ids_of
from roundel.common._keras.variables import is_of_table
from roundel.common._variables import anchor_of, key_of
from roundel.tensorflow._types import Variable


def unwrapped(variable: Variable) -> tf.Variable:
    """TensorFlow's own variable, inside that of Keras 3 or of Keras 2's mixed precision."""
    held = [vars(variable).get(name) for name in WRAPPED_VARIABLE]
    return next((inner for inner in held if isinstance(inner, tf.Variable)), variable)


def is_guardable(variable: Variable) -> bool:
    """False for tables, empty variables, and the placeholder of a function's argument."""
    if not hasattr(variable, "assign") or is_of_table(variable) or 0 in variable.shape:
        return False
    handle = anchor_of(variable)
    return not (tf.is_symbolic_tensor(handle) and handle.graph.building_function)


def is_trained(variable: Variable) -> bool:
    """True for weights, statistics and step counts. Metrics and generators stay each rank's own."""
    is_of_metric = str(getattr(variable, "aggregation", "")).lower().endswith("sum")
    dtype = tf.as_dtype(variable.dtype)
    return not is_of_metric and (dtype.is_floating or (dtype.is_integer and variable.shape == ()))


def statistics_beside(trained: list[Variable]) -> list[Variable]:
    """Returns the state that is not trainable in the layers of the trained variables."""
    layers = [layer for layer in layers_behind(trained, only_trainable=True) if layer.built]
    # One rank may have put preprocessing around the model, as for export.
    fixed = ids_of(w for layer in layers if hasattr(layer, "adapt") for w in layer.weights)
    weights = {key_of(w): w for layer in layers for w in layer.weights if is_guardable(w)}
    state = [w for key, w in weights.items() if key not in fixed and not w.trainable]
    return [weight for weight in state if is_trained(weight)]
