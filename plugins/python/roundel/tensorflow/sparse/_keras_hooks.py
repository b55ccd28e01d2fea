"""Patches Keras, so that its saves and its optimizers treat a table's variable as sharded."""

from __future__ import annotations

import functools
import warnings
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from roundel.common._types import Function
from roundel.tensorflow._shard import shard_of
from roundel.tensorflow._types import Optimizer, Variable

if TYPE_CHECKING:
    from keras import Layer

keras = tf.keras
IS_KERAS_3 = hasattr(keras, "ops")


def missing_rows(variable: Variable) -> str | None:
    """Returns an error message if the variable does not hold its whole table, or else None."""
    shard = shard_of(variable)
    if shard is None or (shard.is_external and shard.native.local_size() == shard.rows):
        return None
    return (
        f"this rank's variable does not hold all rows of the sharded table {shard.name!r}: use "
        "dump and load of roundel.tensorflow.sparse"
    )


def _refusing_shards(method: Function) -> Function:
    @functools.wraps(method)
    def guarded(layer: Layer, *args: object, **kwargs: object) -> object:
        for variable in layer.weights:
            if message := missing_rows(variable):
                raise ValueError(message)
        return method(layer, *args, **kwargs)

    return guarded


def _checking_optimizer(method: Function) -> Function:
    @functools.wraps(method)
    def checking(optimizer: Optimizer, *args: Any, **kwargs: Any) -> object:
        variables, *_ = *args, *kwargs.values()
        for shard in filter(None, map(shard_of, variables)):
            shard.require_support(optimizer)
        return method(optimizer, *args, **kwargs)

    return checking


def _warning_of_kept_rows(method: Function) -> Function:
    @functools.wraps(method)
    def warning(layer: Layer, *args: object, **kwargs: object) -> object:
        for shard in filter(None, map(shard_of, layer.weights)):
            if not shard.is_external:
                message = f"set_weights leaves the rows of table {shard.name!r} as they are"
                warnings.warn(f"{message}: use sparse.dump and load", RuntimeWarning, stacklevel=2)
        return method(layer, *args, **kwargs)

    return warning


def _noting_slots(method: Function) -> Function:
    @functools.wraps(method)
    def noting(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Variable:
        slot = method(optimizer, *args, **kwargs)
        # The parameters' names differ between versions of Keras, but their order does not.
        variable, name, *_ = *args, *kwargs.values(), None
        if (shard := shard_of(variable)) is not None:
            shard.adopt_slot(optimizer, str(name or slot.name), slot)
        return slot

    return noting


@functools.cache
def hook_keras() -> None:
    hooks = [
        (keras.layers.Layer, "save_own_variables", _refusing_shards),
        (keras.layers.Layer, "load_own_variables", _refusing_shards),
        (keras.layers.Layer, "set_weights", _warning_of_kept_rows),
        (keras.optimizers.Optimizer, "build", _checking_optimizer),
        (keras.optimizers.Optimizer, "add_variable_from_reference", _noting_slots),
    ]
    if not IS_KERAS_3:
        hooks.append((keras.optimizers.legacy.Optimizer, "add_slot", _noting_slots))
        # Keras 2 saves its older formats without calling any method of a layer.
        hooks += [(keras.Model, name, _refusing_shards) for name in ("save", "save_weights")]
    for kind, name, hook in hooks:
        setattr(kind, name, hook(getattr(kind, name)))
