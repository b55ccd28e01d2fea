"""Batch normalisation over the batches of all ranks."""

from typing import Any

import tensorflow as tf
from tensorflow.python.saved_model.save_context import in_save_context

from roundel.common._keras.state import layers_of
from roundel.common._ops import Request, Sum
from roundel.tensorflow._library import Tensor, run

_Base: Any = tf.keras.layers.BatchNormalization
_IS_KERAS_2 = hasattr(_Base, "_calculate_mean_and_var")


def _total(*tensors: Tensor) -> list[Tensor]:
    return run(Request("allreduce", None, (), Sum), tensors)


def _moments(inputs: Tensor, axes: list[int], mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """In two rounds, since one would subtract squares. They keep the reduced dimensions."""
    values = tf.cast(inputs, tf.float64 if inputs.dtype == tf.float64 else tf.float32)
    weights = tf.ones_like(values)
    if mask is not None:
        weights *= tf.cast(mask, values.dtype)[..., None]

    def sum_of(terms: Tensor) -> Tensor:
        return tf.reduce_sum(tf.math.multiply_no_nan(terms, weights), axes, keepdims=True)

    total, count = _total(sum_of(values), tf.reduce_sum(weights, axes, keepdims=True))
    mean = tf.math.divide_no_nan(total, count)
    # The variance does not change with the mean, to first order.
    [squares] = _total(sum_of(tf.square(values - tf.stop_gradient(mean))))
    variance = tf.math.divide_no_nan(squares, count)
    return tf.cast(mean, inputs.dtype), tf.cast(variance, inputs.dtype)


class SyncBatchNormalization(_Base):
    """While training, it normalises as one process would on all ranks' batches together."""

    def __init__(self, fused: bool | None = False, **kwargs: Any) -> None:
        if fused:
            raise ValueError("SyncBatchNormalization cannot be fused")
        kwargs.pop("synchronized", None)
        super().__init__(**({"fused": False} if _IS_KERAS_2 else {}), **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "synchronized": True}

    def _moments(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Any:
        if in_save_context():  # So that a SavedModel loads without Roundel.
            return super()._moments(inputs, *args, **kwargs)
        names = ("reduction_axes", "keep_dims", "mask") if _IS_KERAS_2 else ("mask",)
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        axes = given["reduction_axes"] if _IS_KERAS_2 else self._reduction_axes
        moments = _moments(inputs, axes, given.get("mask"))
        return moments if given.get("keep_dims") else tuple(tf.squeeze(m, axes) for m in moments)


# Keras saves a layer under these names. With its own layer's, the file loads without Roundel.
SyncBatchNormalization.__module__, SyncBatchNormalization.__name__ = "keras.layers", _Base.__name__


def synchronize_layers(model: Any) -> None:
    """Has Keras's own layers with synchronized=True work across the ranks."""
    for layer in layers_of(model):
        if type(layer) is _Base and layer.synchronized:
            layer.synchronized = False
            layer.__class__ = SyncBatchNormalization
