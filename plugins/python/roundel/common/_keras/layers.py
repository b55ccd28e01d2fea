"""Finds the layers and models behind what a program has given, in any version of Keras."""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING

from roundel.common._keras._compat import FLATTEN_LAYERS, jax_state_sync_of, layers_in_module
from roundel.common._variables import anchor_of, key_of, name_of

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
    """Returns the top-level package of a class or a function."""
    return str(getattr(definition, "__module__", "")).partition(".")[0]


def is_a(value: object, name: str) -> bool:
    """`isinstance` for the class of this name in Keras 2 or 3."""
    return any(k.__name__ == name and package_of(k) in PACKAGES for k in type(value).__mro__)


def layers_in(given: object) -> list[Layer]:
    """Returns all layers, at any depth, in a layer, a module or a collection of those."""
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
    """Returns the weights, or none if it is not built: Keras 2 would raise then."""
    return list(layer.weights) if getattr(layer, "built", False) else []


def _search_for_layers(variables: Iterable[Variable]) -> None:
    """Searches the heap for layers, since a variable does not know its layer.

    That is slow, so it runs only for variables that it has not seen before.
    """
    anchors = [anchor_of(variable) for variable in variables if "/" in name_of(variable)]
    if all(id(anchor) in _known_variables for anchor in anchors):
        return
    bases = tuple(package.layers.Layer for package in loaded_packages())
    _known_layers.update(item for item in gc.get_objects() if issubclass(type(item), bases))
    anchors += [anchor_of(weight) for layer in _known_layers for weight in _weights_of(layer)]
    _known_variables.update({id(anchor): anchor for anchor in anchors})


def layers_behind(variables: list[Variable], only_trainable: bool = False) -> list[Layer]:
    """Returns the layers whose weights are all among these variables, with their sublayers."""
    _search_for_layers(variables)
    positions = {key_of(variable): index for index, variable in enumerate(variables)}
    owners = []
    for layer in list(_known_layers):
        weights = _weights_of(layer)
        weights = layer.trainable_weights if weights and only_trainable else weights
        own = [key_of(weight) for weight in weights if hasattr(weight, "assign")]
        if own and all(key in positions for key in own):
            order = -len(own), positions[own[0]], -len(layers_in(layer))
            owners.append((order, layer))
    return layers_in([layer for _, layer in sorted(owners, key=lambda pair: pair[0])])


def attach_variables(model: object) -> None:
    """Writes JAX's current values to the variables. During an epoch, only `fit` has them."""
    if sync := jax_state_sync_of(model):
        sync()


def retrace(model: object) -> None:
    """Rebuilds the model's compiled steps, so that they drop the values they have captured."""
    for kind in ("train", "test", "predict"):
        if getattr(model, f"{kind}_function", None) is not None:
            getattr(model, f"make_{kind}_function")(force=True)
