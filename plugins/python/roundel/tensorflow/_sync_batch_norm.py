"""Batch normalisation over the batches of all ranks.

Keras's own layer does it, when it has synchronized=True. So it is saved and copied as that, and
loads without Roundel.
"""

from typing import Any

import tensorflow as tf
from tensorflow.python.saved_model.save_context import in_save_context

from roundel.common._ops import Request, Sum
from roundel.tensorflow._library import Tensor, run

_Base: Any = tf.keras.layers.BatchNormalization
_IS_KERAS_2 = hasattr(_Base, "_calculate_mean_and_var")
_local_moments, _stock_config = _Base._moments, _Base.get_config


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


def _layer_moments(self: Any, inputs: Tensor, *args: Any, **kwargs: Any) -> Any:
    # A SavedModel is to load without Roundel too.
    if not self.synchronized or in_save_context() or tf.distribute.has_strategy():
        return _local_moments(self, inputs, *args, **kwargs)
    names = ("reduction_axes", "keep_dims", "mask") if _IS_KERAS_2 else ("mask",)
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    axes = given["reduction_axes"] if _IS_KERAS_2 else self._reduction_axes
    moments = _moments(inputs, axes, given.get("mask"))
    return moments if given.get("keep_dims") else tuple(tf.squeeze(m, axes) for m in moments)


def _layer_config(self: Any) -> dict[str, Any]:
    """Keras 2 leaves the argument out."""
    return {**_stock_config(self), **({"synchronized": True} if self.synchronized else {})}


_Base._moments, _Base.get_config = _layer_moments, _layer_config


def _options(fused: bool | None = False, **kwargs: Any) -> dict[str, Any]:
    if fused:
        raise ValueError("SyncBatchNormalization cannot be fused")
    return {**kwargs, "synchronized": True}


class SyncBatchNormalization(_Base):
    """While training, it normalises as one process would on all ranks' batches together.

    Calling this class gives a BatchNormalization with synchronized=True.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is SyncBatchNormalization:
            return _Base(**_options(*args, **kwargs))
        return super().__new__(cls, *args, **kwargs)

    def __init__(self, fused: bool | None = False, **kwargs: Any) -> None:
        super().__init__(**_options(fused, **kwargs))
