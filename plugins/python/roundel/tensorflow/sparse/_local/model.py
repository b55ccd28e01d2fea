"""Copies a model layer by layer, and replaces its tables on the way."""

from __future__ import annotations

import functools
import types
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from roundel import _native
from roundel.common._keras._compat import (
    autocast_argument,
    graph_of,
    is_bookkeeping,
    is_for_training,
)
from roundel.common._keras.layers import PACKAGES, is_a, layers_in, package_of
from roundel.tensorflow._dlpack import to_capsule
from roundel.tensorflow._errors import as_op_errors
from roundel.tensorflow._tables.shard import TensorFlowShard, plain_of, shard_of
from roundel.tensorflow._types import Variable
from roundel.tensorflow.sparse._fit import tables_in
from roundel.tensorflow.sparse._keras_hooks import IS_KERAS_3, keras
from roundel.tensorflow.sparse._local.table import LocalEmbedding, LocalTable, refuse_keras_file
from roundel.tensorflow.sparse._stock_operators import is_symbolic

if TYPE_CHECKING:
    from keras import Layer

_SETTINGS = (bool, int, float, str, keras.layers.InputSpec)


def _variables(layer: Layer) -> list[Variable]:
    return [weight for weight in layer.weights if hasattr(weight, "assign")]


def _is_among(variable: Variable, layer: Layer) -> bool:
    return any(variable is weight for weight in layer.weights)


def _closes_over_weights(function: types.FunctionType) -> bool:
    values = [cell.cell_contents for cell in function.__closure__ or ()]
    return any(isinstance(value, keras.layers.Layer | tf.Module | tf.Variable) for value in values)


class _Copier:
    def __init__(self, tables: Mapping[TensorFlowShard, LocalTable]) -> None:
        self._tables = tables
        self._copies: dict[int, Any] = {}

    def copy(self, value: Any) -> Any:
        """Copies layers, variables and what holds them. Anything else is shared."""
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, keras.layers.Layer):
            return self._copies.setdefault(id(value), self._layer(value))
        if hasattr(value, "assign") and (shard := shard_of(value)):
            if shard not in self._tables:
                raise ValueError(
                    f"table {shard.name!r} is not among the model's weights: make it an attribute "
                    "of a layer"
                )
            return self._tables[shard]
        if isinstance(value, tf.Variable):
            return self._copies.setdefault(id(value), tf.Variable(value, value.trainable))
        if isinstance(value, types.MethodType) and id(value.__self__) in self._copies:
            return types.MethodType(value.__func__, self._copies[id(value.__self__)])
        if isinstance(value, types.FunctionType) and _closes_over_weights(value):
            return self._function(value)
        if isinstance(value, functools.partial):
            return functools.partial(
                self.copy(value.func), *self.copy(value.args), **self.copy(value.keywords)
            )
        if isinstance(value, tf.Module) and any(map(shard_of, value.variables)):
            new = self._copies[id(value)] = tf.Module.__new__(type(value))
            tf.Module.__init__(new)
            for name in [name for name in vars(value) if name not in vars(new)]:
                if not is_bookkeeping(name):
                    setattr(new, name, self.copy(vars(value)[name]))
            return new
        if isinstance(value, dict):
            return {key: self.copy(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            items = list(map(self.copy, value))
            if isinstance(value, list):
                return items
            return value._make(items) if hasattr(value, "_make") else tuple(items)
        return value

    def _function(self, old: types.FunctionType) -> types.FunctionType:
        """Copies a function with its closure, through which a lambda may refer to the model."""
        cells = tuple(types.CellType() for _ in old.__closure__ or ())
        new = types.FunctionType(old.__code__, old.__globals__, None, old.__defaults__, cells)
        self._copies[id(old)], new.__kwdefaults__ = new, old.__kwdefaults__
        for cell, source in zip(cells, old.__closure__ or (), strict=True):
            cell.cell_contents = self.copy(source.cell_contents)
        vars(new).update(vars(old))
        return new

    def _layer(self, layer: Layer) -> Layer:
        if not _variables(layer):
            return layer
        if package_of(layer.call) == "roundel" and hasattr(layer, "combiner"):
            return LocalEmbedding(layer, self.copy(layer.embeddings))
        if not (is_a(layer, "Functional") or is_a(layer, "Sequential")):
            return self._by_attributes(layer)
        if package_of(layer.call) not in PACKAGES:
            raise ValueError(
                f"to_local cannot copy {layer.name!r}, which is Functional or Sequential but has "
                "its own call: put its graph in an attribute of a subclassed model"
            )
        if (graph := graph_of(layer)) is None:
            return keras.Sequential(self.copy(layer.layers), name=layer.name)
        return self._by_calls(layer.name, *graph)

    def _by_calls(self, name: str, inputs: object, outputs: object, calls: list[Any]) -> Layer:
        tensors: dict[int, Any] = {}

        def renewed(nested: object) -> Any:
            return tf.nest.map_structure(lambda x: tensors[id(x)] if is_symbolic(x) else x, nested)

        for layer, args, kwargs, results in calls:
            if is_a(layer, "InputLayer"):
                new = type(layer).from_config(layer.get_config()).output
            else:
                copy = self.copy(layer)
                new = getattr(copy, "as_nodes", copy)(*renewed(args), **renewed(kwargs))
            old = map(id, tf.nest.flatten(results))
            tensors.update(zip(old, tf.nest.flatten(new), strict=False))
        return keras.Model(renewed(inputs), renewed(outputs), name=name)

    def _by_attributes(self, layer: Layer) -> Layer:
        """Copies without the class's `__init__`, which would make new tables."""
        base = keras.Model if isinstance(layer, keras.Model) else keras.layers.Layer
        new = self._copies[id(layer)] = base.__new__(type(layer))
        base.__init__(new, name=layer.name, dtype=layer.dtype_policy)
        blank = set(vars(new))
        self._add_weights(layer, new)
        for name, value in list(vars(layer).items()):
            if is_bookkeeping(name) or (base is keras.Model and is_for_training(name, value)):
                continue
            if not IS_KERAS_3 and isinstance(value, tf.Variable) and not _is_among(value, layer):
                vars(new)[name] = self.copy(value)  # It must not become a weight now.
            elif name not in blank:
                # Keras 2 reads some attributes while it starts to track them.
                setattr(new, name, vars(new).setdefault(name, self.copy(value)))
            elif isinstance(value, _SETTINGS) or vars(new)[name] is None:
                vars(new)[name] = value
        if tables_in(layer):  # Loading would run `__init__`, which makes a sharded table.
            vars(new)["get_config"] = functools.partial(refuse_keras_file, layer.name)
        return new

    def _add_weights(self, layer: Layer, new: Layer) -> None:
        inner = {id(weight) for each in layers_in(layer)[1:] for weight in each.weights}
        for weight in _variables(layer):
            if id(weight) not in inner and id(weight) not in self._copies and not shard_of(weight):
                self._copies[id(weight)] = new.add_weight(
                    name=weight.name.split("/")[-1].split(":")[0], shape=weight.shape,
                    dtype=weight.dtype, initializer="zeros", trainable=weight.trainable,
                    **autocast_argument(weight),
                )  # fmt: skip
                self._copies[id(weight)].assign(weight.numpy())


def _whole(shard: TensorFlowShard, root_rank: int | None, dtype: str) -> _native.sparse.WholeTable:
    own = to_capsule(plain_of(shard.variable).read_value_no_copy()) if shard.is_external else None
    with as_op_errors():
        return shard.gather_as(own, dtype, root_rank)


def local_copy(model: Layer, root_rank: int | None, dtype: str) -> Layer | None:
    if dtype not in ("float32", "float16", "int8"):
        raise ValueError(f"dtype must be 'float32', 'float16' or 'int8', not {dtype!r}")
    if root_rank is not None and not 0 <= root_rank < _native.size():
        raise ValueError(f"root_rank {root_rank} is not among ranks 0 to {_native.size() - 1}")
    if not model.built:
        raise ValueError(f"model {model.name!r} is not built: call it once before to_local")
    wholes = {shard: _whole(shard, root_rank, dtype) for shard in tables_in(model)}
    if root_rank not in (None, _native.rank()):
        return None
    return _Copier({shard: LocalTable(shard, each) for shard, each in wholes.items()}).copy(model)
