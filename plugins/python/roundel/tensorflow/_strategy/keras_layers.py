"""Keras's layers whose state would otherwise be wrong on some ranks."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import TYPE_CHECKING

import tensorflow as tf

from roundel import _native
from roundel.common._keras._compat import wrap_legacy_seed, wrap_moments
from roundel.common._keras.layers import is_keras_2
from roundel.common._types import Function
from roundel.tensorflow._mirroring.variables import mirror
from roundel.tensorflow._optim.guard_hooks import is_in_replica
from roundel.tensorflow._strategy.seeds import seed_of_replica
from roundel.tensorflow._types import Tensor

if TYPE_CHECKING:
    from keras import Layer

_ADAPTED = ("Discretization", "IntegerLookup", "Normalization", "StringLookup", "TextVectorization")


def _mirrored_after(adapt: Function) -> Function:
    """Wraps `adapt` to mirror the layer afterwards, since ranks may adapt to different data."""

    @functools.wraps(adapt)
    def adapting(layer: Layer, *args: object, **kwargs: object) -> object:
        result = adapt(layer, *args, **kwargs)
        if _native.is_initialized():
            mirror(layer)
        return result

    return adapting


def _moving_if_empty(moments: Function) -> Function:
    """Wraps `moments` to return the moving statistics for an empty batch.

    Keras 3 would compute NaN, and keep it in the moving statistics.
    """

    def of_any_batch(layer: Layer, inputs: Tensor, *args: object) -> tuple[Tensor, ...]:
        own: tuple[Tensor, ...] = moments(layer, inputs, *args)
        if layer.synchronized or not is_in_replica():
            return own
        pairs = zip(own, (layer.moving_mean, layer.moving_variance), strict=True)
        return tuple(tf.where(tf.size(inputs) > 0, a, tf.cast(b, a.dtype)) for a, b in pairs)

    return of_any_batch


def hook_layers(keras: ModuleType) -> None:
    for name in _ADAPTED:
        kind = getattr(keras.layers, name)
        kind.adapt = _mirrored_after(kind.adapt)
    if is_keras_2(keras):
        wrap_legacy_seed(keras, lambda make: lambda generator: seed_of_replica(make(generator)))
    else:
        wrap_moments(keras.layers.BatchNormalization, _moving_if_empty)
