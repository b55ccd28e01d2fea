"""Patches Keras, so that its saves and its optimizers treat a table's variable as sharded."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from roundel.common._keras.layers import is_keras_2, package_of
from roundel.common._types import Function
from roundel.tensorflow._compat import refuse_saving
from roundel.tensorflow._tables.edits import keep_unedited
from roundel.tensorflow._tables.shard import plain_of, require_all_rows, shard_of, updating_all
from roundel.tensorflow._types import Gradient, Optimizer, Variable
from roundel.tensorflow.sparse._fit import checking_fit, serving_to_the_end, tables_in
from roundel.tensorflow.sparse._weights import OwnRows, set_tables, weight_of

if TYPE_CHECKING:
    from keras import Layer
    from keras.callbacks import Callback
    from numpy.typing import ArrayLike

keras = tf.keras
KERAS_PACKAGE = sys.modules[package_of(keras.Model)]
"""Unlike `tf.keras`, this package keeps its `optimizers` when a script for SOK replaces them."""
IS_KERAS_3 = not is_keras_2(keras)


def _checking_saver(init: Function) -> Function:
    @functools.wraps(init)
    def checking(saver: object, var_list: object = None, *args: object, **kwargs: object) -> None:
        require_all_rows(tf.nest.flatten(var_list))
        init(saver, var_list, *args, **kwargs)

    return checking


def _refusing_shards(method: Function) -> Function:
    @functools.wraps(method)
    def guarded(layer: Layer, *args: object, **kwargs: object) -> object:
        require_all_rows(layer.weights)
        return method(layer, *args, **kwargs)

    return guarded


def _checking_optimizer(method: Function) -> Function:
    @functools.wraps(method)
    def checking(optimizer: Optimizer, *args: Any, **kwargs: Any) -> object:
        variables, *_ = *args, *kwargs.values()
        shards = list(filter(None, map(shard_of, variables)))
        for shard in shards:
            shard.require_support(optimizer)
        with updating_all(shards):
            return method(optimizer, *args, **kwargs)

    return checking


def _requiring_wrapper(method: Function) -> Function:
    """Wraps `apply_gradients` to raise a clear error if a table needs a wrapped optimizer.

    Keras 2 writes to a slot first, and would fail there without saying why.
    """

    @functools.wraps(method)
    def apply_gradients(
        optimizer: Optimizer,
        grads_and_vars: Iterable[tuple[Gradient | None, Variable]],
        *args: object,
        **kwargs: object,
    ) -> object:
        # A table's variable may be one of Keras 3, which Keras 2 does not take.
        pairs = [(gradient, plain_of(v) if shard_of(v) else v) for gradient, v in grads_and_vars]
        for shard in filter(None, (shard_of(v) for gradient, v in pairs if gradient is not None)):
            shard.require_writable()
        return method(optimizer, pairs, *args, **kwargs)

    return apply_gradients


class _WithoutTables:
    """Stands for a layer in Keras's own `get_weights` and `set_weights`."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self.weights = [variable for variable in layer.weights if not shard_of(variable)]

    def __getattr__(self, name: str) -> object:
        return getattr(self._layer, name)


def _per_value(variables: list[Variable]) -> list[Variable]:
    """Repeats each variable once for each of its values. A Keras 2 vocabulary may have several."""
    return [each for each in variables for _ in range(getattr(each, "num_tensors", 1))]


def _getting_rows(method: Function) -> Function:
    @functools.wraps(method)
    def get_weights(layer: Layer) -> object:
        if not any(map(shard_of, variables := layer.weights)):
            return method(layer)
        others = iter(method(_WithoutTables(layer)))
        return [
            weight_of(variable) if shard_of(variable) else next(others)
            for variable in _per_value(variables)
        ]

    return get_weights


def _setting_rows(method: Function) -> Function:
    @functools.wraps(method)
    def set_weights(layer: Layer, weights: Sequence[OwnRows | ArrayLike]) -> object:
        if not any(map(shard_of, variables := layer.weights)):
            return method(layer, weights)
        if len(each := _per_value(variables)) != len(weights):
            raise ValueError(f"{layer.name!r} needs {len(each)} weights, not {len(weights)}")
        set_tables(each, weights)
        others = [given for v, given in zip(each, weights, strict=True) if not shard_of(v)]
        return method(_WithoutTables(layer), others)

    return set_weights


def _refusing_tables(apply: Function) -> Function:
    @functools.wraps(apply)
    def averaging(average: object, var_list: Iterable[Variable] | None = None) -> object:
        variables = None if var_list is None else list(var_list)
        for shard in filter(None, map(shard_of, variables or ())):
            shard.require_averageable()
            if shard.is_partial:
                raise ValueError(
                    f"saves and broadcasts would lose rows of this average of table {shard.name!r}"
                    ": give its optimizer use_ema=True instead"
                )
        return apply(average, variables)

    return averaging


def _showing_own_rows(method: Function) -> Function:
    """Lets TensorBoard plot the tables' variables as they are on this rank."""

    @functools.wraps(method)
    def showing(callback: Callback, *args: object, **kwargs: object) -> object:
        with updating_all(tables_in(callback.model)):
            return method(callback, *args, **kwargs)

    return showing


def _noting_slots(method: Function) -> Function:
    @functools.wraps(method)
    def noting(optimizer: Optimizer, *args: object, **kwargs: object) -> Variable:
        slot = method(optimizer, *args, **kwargs)
        # The parameters' names differ between versions of Keras, but their order does not.
        variable, name, *_ = *args, *kwargs.values(), None
        if (shard := shard_of(variable)) is not None:
            shard.adopt_slot(optimizer, str(name or slot.name), slot)
            if message := shard.missing_rows():
                for each in (slot, plain_of(slot)):
                    refuse_saving(each, message)
        return slot

    return noting


def _keeping_unedited(unscale: Function) -> Function:
    @functools.wraps(unscale)
    def keeping(optimizer: Optimizer, grads: Iterable[Gradient | None]) -> list[Gradient | None]:
        given = list(grads)
        return list(map(keep_unedited, given, unscale(optimizer, given)))

    return keeping


def _patch(kind: type, name: str, hook: Function) -> None:
    setattr(kind, name, hook(getattr(kind, name)))


@functools.cache
def hook_optimizers(package: ModuleType) -> None:
    _patch(package.optimizers.Optimizer, "build", _checking_optimizer)
    _patch(package.optimizers.Optimizer, "add_variable_from_reference", _noting_slots)
    if not hasattr(package, "ops"):
        _patch(package.optimizers.legacy.Optimizer, "add_slot", _noting_slots)
        for kind in (package.optimizers.Optimizer, package.optimizers.legacy.Optimizer):
            _patch(kind, "apply_gradients", _requiring_wrapper)
        for kind in package.mixed_precision.LossScaleOptimizer.__subclasses__():
            _patch(kind, "get_unscaled_gradients", _keeping_unedited)


def hook_keras_2() -> None:
    """Patches tf_keras, if the program has imported it beside Keras 3."""
    if IS_KERAS_3 and "tf_keras" in sys.modules:
        hook_optimizers(sys.modules["tf_keras"])


@functools.cache
def hook_keras() -> None:
    hook_optimizers(KERAS_PACKAGE)
    _patch(keras.layers.Layer, "save_own_variables", _refusing_shards)
    _patch(keras.layers.Layer, "load_own_variables", _refusing_shards)
    _patch(keras.layers.Layer, "get_weights", _getting_rows)
    _patch(keras.layers.Layer, "set_weights", _setting_rows)
    _patch(keras.Model, "fit", checking_fit)
    _patch(keras.Model, "evaluate", functools.partial(serving_to_the_end, phase="test"))
    _patch(keras.Model, "predict", functools.partial(serving_to_the_end, phase="predict"))
    _patch(keras.callbacks.TensorBoard, "on_epoch_end", _showing_own_rows)
    _patch(tf.compat.v1.train.Saver, "__init__", _checking_saver)
    _patch(tf.train.ExponentialMovingAverage, "apply", _refusing_tables)
    if not IS_KERAS_3:  # It saves and loads its older formats without any method of a layer.
        for name in ("save", "save_weights", "load_weights"):
            _patch(keras.Model, name, _refusing_shards)
