"""Identifies and lists the variables of Keras and TensorFlow, without importing either."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from keras import Variable


def is_variable(value: object) -> bool:
    return hasattr(value, "assign")


def holds_variables(value: object) -> bool:
    """Whether it is a variable, a layer, a module or a metric, or a collection of those."""
    if isinstance(value, list | tuple | dict):
        first = next(iter(value.values() if isinstance(value, dict) else value), None)
        return holds_variables(first)
    is_one = is_variable(value) and hasattr(value, "shape")
    return is_one or hasattr(value, "trainable_variables") or _state_of(value) is not None


def _state_of(value: Any) -> list[Variable] | None:
    """Returns the variables of a Keras 3 metric or a random generator, and otherwise None."""
    if hasattr(value, "update_state") and not hasattr(value, "trainable_variables"):
        return list(value.variables)
    return [value.state] if is_variable(getattr(value, "state", None)) else None


def anchor_of(variable: Variable) -> Any:
    """Returns one object that identifies a TensorFlow variable and all its wrappers."""
    if type(variable).__name__ == "RefVariable":  # TensorFlow 1's kind has no handle.
        return variable.op.outputs[0]
    try:
        return getattr(variable, "handle", variable)
    except ValueError:  # Under TensorFlow's own strategies, only a replica gets a handle.
        return variable


def key_of(variable: Variable) -> int:
    """Returns a number that is the same for a variable and its wrappers, while it is alive."""
    return id(anchor_of(variable))


def name_of(variable: Variable) -> str:
    return str(getattr(variable, "path", None) or variable.name)


def variables_of(model: Any, buffers: bool = True) -> list[Variable]:
    """Lists the variables, leaving out a Keras model's metrics and seeds, which differ by rank.

    Without `buffers`, it lists only the trainable ones.
    """
    # This comes first, since a table's variable is also a module.
    if is_variable(model) and hasattr(model, "shape"):
        return [model]
    if not hasattr(model, "trainable_variables") and (state := _state_of(model)) is not None:
        return state
    if not (getattr(model, "built", True) or hasattr(model, "adapt") or model.weights):
        raise ValueError(f"model {model.name!r} has no variables yet: build it, or call it once")
    if hasattr(model, "trainable_variables"):
        every = model.weights if hasattr(model, "weights") else model.variables
        return list(filter(is_variable, every if buffers else model.trainable_variables))
    if hasattr(model, "get_tensors"):  # Keras 2 lists a vocabulary among the weights.
        return []
    if isinstance(model, str) or hasattr(model, "dtype") or not isinstance(model, Iterable):
        raise ValueError(f"a model, a module or variables are needed, not {model!r}")
    items = model.values() if isinstance(model, Mapping) else model
    return [variable for item in items for variable in variables_of(item, buffers)]
