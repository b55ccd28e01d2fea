"""Batch normalisation over the batches of all ranks.

This module patches Keras's own layer to do it when `synchronized=True`. So the layer is saved and
copied as Keras's class, and loads without Roundel.
"""

from __future__ import annotations

import functools
import inspect
import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import tensorflow as tf

from roundel.common._keras._compat import MOMENTS, moments_take_axes, reduction_axes
from roundel.common._objects import broadcast_object
from roundel.common._ops import Request, Sum
from roundel.common._process_sets import ProcessSet
from roundel.common._variables import anchor_of, name_of
from roundel.tensorflow._compat import in_save_context
from roundel.tensorflow._graph.control_flow import require
from roundel.tensorflow._ops.dispatch import run
from roundel.tensorflow._types import Tensor, Variable

if TYPE_CHECKING:
    from keras import Layer

_DIFFERENT_LAYERS = (
    "Mismatched synchronized batch normalisations: this rank is in {!r}, and others are not. All "
    "ranks must run the same ones in the same order, if need be on empty batches: in a branch that "
    "only some take, use a plain BatchNormalization. If the ranks merely name the layer "
    "differently, call mirror() first"
)
_MODULUS = 65521
"""A layer's ids are taken modulo this prime, so that sums of their squares are exact."""

_Base: TypeAlias = tf.keras.layers.BatchNormalization
_IS_KERAS_2 = moments_take_axes(_Base)
_local_moments, _stock_config, _stock_init = (
    getattr(_Base, MOMENTS),
    _Base.get_config,
    _Base.__init__,
)
_made = 0
"""How many synchronized layers this process has made."""


def share_names(variables: Sequence[Variable], root_rank: int, process_set: ProcessSet) -> None:
    """Gives the layers the root's names, since Keras numbers layers separately in each process."""
    if means := [variable for variable in variables if "moving_mean" in name_of(variable)]:
        names = broadcast_object(list(map(_name_of_layer, means)), root_rank, None, process_set)
        for mean, name in zip(means, names, strict=False):
            anchor_of(mean)._roundel_layer = name


def _name_of_layer(moving_mean: Variable) -> str:
    return getattr(anchor_of(moving_mean), "_roundel_layer", None) or name_of(moving_mean)


def _layer_ids(layer: Layer) -> list[int]:
    """Returns two ids of the layer, of which at least one should match on all ranks.

    The first is a hash of its name. That differs if some ranks have made other layers before it, so
    the second is the number of layers made after it.
    """
    made_later = vars(layer).setdefault(
        "_roundel_made_later", _made - vars(layer).get("_roundel_made", 0)
    )
    return [
        zlib.crc32(_name_of_layer(layer.moving_mean).encode()) % _MODULUS,
        made_later % _MODULUS,
    ]


def _total(*tensors: Tensor) -> list[Tensor]:
    return run(Request("allreduce", None, (), Sum), tensors)


def _total_in(layer: Layer, *tensors: Tensor) -> list[Tensor]:
    """Sums the tensors over the ranks, and fails on all if they are in different layers."""
    powers = [[layer_id**power for layer_id in _layer_ids(layer)] for power in range(3)]
    sums, *totals = _total(tf.constant(powers, tf.int64), *tensors)
    count, ids, squares = tf.unstack(sums)
    agree = tf.reduce_any(tf.equal(count * squares, ids * ids))
    with tf.control_dependencies([require(agree, _DIFFERENT_LAYERS.format(layer.name))]):
        return list(map(tf.identity, totals))


def _moments(
    layer: Layer, inputs: Tensor, axes: list[int], mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns the mean and variance over all ranks, with the reduced dimensions kept.

    It takes two allreduces, since subtracting squares would lose precision.
    """
    values = tf.cast(inputs, tf.float64 if inputs.dtype == tf.float64 else tf.float32)
    weights = tf.ones_like(values)
    if mask is not None:
        weights *= tf.cast(mask, values.dtype)[..., None]

    def sum_of(terms: Tensor) -> Tensor:
        return tf.reduce_sum(tf.math.multiply_no_nan(terms, weights), axes, keepdims=True)

    total, count = _total_in(layer, sum_of(values), tf.reduce_sum(weights, axes, keepdims=True))
    mean = tf.math.divide_no_nan(total, count)
    # The variance does not change with the mean, to first order.
    [squares] = _total(sum_of(tf.square(values - tf.stop_gradient(mean))))
    variance = tf.math.divide_no_nan(squares, count)
    return tf.cast(mean, inputs.dtype), tf.cast(variance, inputs.dtype)


def _layer_moments(self: Layer, inputs: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    # A SavedModel must load without Roundel, so it gets the plain layer.
    if not self.synchronized or in_save_context() or tf.distribute.has_strategy():
        local: tuple[Tensor, ...] = _local_moments(self, inputs, *args, **kwargs)
        return local
    names = ("reduction_axes", "keep_dims", "mask") if _IS_KERAS_2 else ("mask",)
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    axes = given["reduction_axes"] if _IS_KERAS_2 else reduction_axes(self)
    moments = _moments(self, inputs, axes, given.get("mask"))
    return moments if given.get("keep_dims") else tuple(tf.squeeze(m, axes) for m in moments)


def _layer_config(self: Layer) -> dict[str, object]:
    """Adds `synchronized`, which Keras 2 leaves out of the config."""
    return {**_stock_config(self), **({"synchronized": True} if self.synchronized else {})}


@functools.wraps(_stock_init)
def _layer_init(self: Layer, *args: object, **kwargs: object) -> None:
    global _made
    _stock_init(self, *args, **kwargs)
    _made += bool(self.synchronized)
    vars(self)["_roundel_made"] = _made


vars(_layer_init)["__signature__"] = inspect.signature(_stock_init)  # Keras reads it.
setattr(_Base, MOMENTS, _layer_moments)
_Base.get_config, _Base.__init__ = _layer_config, _layer_init


def _options(fused: bool | None = False, **kwargs: object) -> dict[str, object]:
    if fused:
        raise ValueError("SyncBatchNormalization cannot be fused")
    return {**kwargs, "synchronized": True}


class SyncBatchNormalization(_Base):
    """Batch normalisation that, in training, treats all ranks' batches as one.

    Calling this class returns Keras's BatchNormalization with `synchronized=True`.

    Args:
        fused: Must be false.
        **kwargs: The arguments of BatchNormalization.

    Raises:
        ValueError: `fused` is true.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Layer:
        if cls is SyncBatchNormalization:
            return _Base(**_options(*args, **kwargs))
        return super().__new__(cls, *args, **kwargs)

    def __init__(self, fused: bool | None = False, **kwargs: object) -> None:
        super().__init__(**_options(fused, **kwargs))
