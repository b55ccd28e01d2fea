"""Finds the layers and models behind what a program has given, in any version of Keras."""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING

from roundel.common._keras._compat import FLATTEN_LAYERS, layers_in_module
from roundel.common._keras.variables import anchor_of, name_of

if TYPE_CHECKING:
    from keras import Layer, Variable

PACKAGES = ("keras", "tf_keras")

_known_layers: weakref.WeakSet[Layer] = weakref.WeakSet()
_known_variables: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()


def loaded_packages() -> list[ModuleType]:
    return [sys.modules[name] for name in PACKAGES if hasattr(sys.modules.get(name), "Model")]


def is_keras_2(package: ModuleType) -> bool:
    return hasattr(package.Model, "fit_generator")


def package_of(definition: object) -> str:
    """Of a class or a function."""
    return str(getattr(definition, "__module__", "")).partition(".")[0]


def is_a(value: object, name: str) -> bool:
    """`isinstance` for the class of this name in Keras 2 or 3."""
    return any(k.__name__ == name and package_of(k) in PACKAGES for k in type(value).__mro__)


def layers_in(given: object) -> list[Layer]:
    """Of layers, models and modules, or collections of them, with the layers inside."""
    if hasattr(given, FLATTEN_LAYERS):
        return list(getattr(given, FLATTEN_LAYERS)())
    if hasattr(given, "submodules"):
        inside = layers_in_module(given)
    elif isinstance(given, Mapping | list | tuple):
        inside = list(given.values() if isinstance(given, Mapping) else given)
    else:
        return []
    return list({id(layer): layer for item in inside for layer in layers_in(item)}.values())


def _weights_of(layer: Layer) -> list[Variable]:
    """Keras 2 raises when asked for those of a model that is not built."""
    return list(layer.weights) if getattr(layer, "built", False) else []


def _search_for_layers(variables: Iterable[Variable]) -> None:
    """A variable does not know its layer. The search is slow, so it runs once for each model."""
    anchors = [anchor_of(variable) for variable in variables if "/" in name_of(variable)]
    if all(id(anchor) in _known_variables for anchor in anchors):
        return
    bases = tuple(package.layers.Layer for package in loaded_packages())
    _known_layers.update(item for item in gc.get_objects() if issubclass(type(item), bases))
    anchors += [anchor_of(weight) for layer in _known_layers for weight in _weights_of(layer)]
    _known_variables.update({id(anchor): anchor for anchor in anchors})


def layers_behind(variables: list[Variable], only_trainable: bool = False) -> list[Layer]:
    """The layers whose weights, or trainable ones, are all among these, with the layers inside."""
    _search_for_layers(variables)
    positions = {id(anchor_of(variable)): index for index, variable in enumerate(variables)}
    owners = []
    for layer in list(_known_layers):
        weights = _weights_of(layer)
        weights = layer.trainable_weights if weights and only_trainable else weights
        own = [id(anchor_of(weight)) for weight in weights if hasattr(weight, "assign")]
        if own and all(key in positions for key in own):
            order = -len(own), positions[own[0]], -len(layers_in(layer))
            owners.append((order, layer))
    return layers_in([layer for _, layer in sorted(owners, key=lambda pair: pair[0])])


def attach_variables(model: object) -> None:
    """During an epoch on JAX, the values are in `fit`'s hands and not in the variables."""
    if sync := getattr(model, "state_sync", None) or getattr(model, "jax_state_sync", None):
        sync()


def retrace(model: object) -> None:
    """Drops what the model's compiled steps have captured."""
    for kind in ("train", "test", "predict"):
        if getattr(model, f"{kind}_function", None) is not None:
            getattr(model, f"make_{kind}_function")(force=True)
