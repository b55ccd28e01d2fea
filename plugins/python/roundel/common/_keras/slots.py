"""Finds the state that an optimizer keeps for particular variables."""

from collections.abc import Iterable
from typing import Any

from roundel.common._keras.variables import innermost


def slots_for(optimizer: Any, variables: Iterable[Any]) -> list[Any]:
    inner = innermost(optimizer)
    if hasattr(inner, "get_slot_names"):  # Those of TensorFlow 1, and Keras 2's legacy ones.
        slots = []
        for variable in variables:
            for name in inner.get_slot_names():
                try:
                    slots.append(inner.get_slot(variable, name))
                except KeyError:
                    break
        return [slot for slot in slots if slot is not None]
    # The others keep each kind of slot in a list, in the order of the variables.
    indices = getattr(inner, "_trainable_variables_indices", getattr(inner, "_index_dict", {}))
    keys = [key for key in map(inner._var_key, variables) if key in indices]
    kinds = [
        held
        for name, held in vars(inner).items()
        if isinstance(held, list) and len(held) == len(indices) and name != "_variables"
    ]
    return [s for held in kinds for key in keys if hasattr(s := held[indices[key]], "assign")]
