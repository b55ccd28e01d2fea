"""Finds the variables of models and optimizers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from roundel.common._keras._compat import (
    BUILDERS,
    call_counter,
    legacy_loss_scale,
    legacy_slots,
    trained_positions_in_keras_2,
    trained_variables,
)
from roundel.common._keras._types import Optimizers, VariableSource

if TYPE_CHECKING:
    from keras import Optimizer, Variable


def _is_variable(value: object) -> bool:
    return hasattr(value, "assign")


def holds_variables(value: object) -> bool:
    """Whether it is a variable, a layer, a module or a metric, or a collection of those."""
    if isinstance(value, list | tuple | dict):
        first = next(iter(value.values() if isinstance(value, dict) else value), None)
        return holds_variables(first)
    is_variable = _is_variable(value) and hasattr(value, "shape")
    return is_variable or hasattr(value, "trainable_variables") or _state_of(value) is not None


def _state_of(value: Any) -> list[Variable] | None:
    """Returns the variables of a Keras 3 metric or a random generator, and otherwise None."""
    if hasattr(value, "update_state") and not hasattr(value, "trainable_variables"):
        return list(value.variables)
    return [value.state] if _is_variable(getattr(value, "state", None)) else None


def anchor_of(variable: Variable) -> Any:
    """Returns one object that identifies a TensorFlow variable and all its wrappers."""
    if type(variable).__name__ == "RefVariable":  # TensorFlow 1's kind has no handle.
        return variable.op.outputs[0]
    return getattr(variable, "handle", variable)


def key_of(variable: Variable) -> int:
    """Returns a number that is the same for a variable and its wrappers, while it is alive."""
    return id(anchor_of(variable))


def is_of_table(variable: Variable) -> bool:
    """Whether it is a sharded table's variable, or an optimizer's slot for one."""
    return hasattr(anchor_of(variable), "_roundel_mirrored")


def is_mirrored(variable: Variable) -> bool:
    return bool(getattr(anchor_of(variable), "_roundel_mirrored", True))


def name_of(variable: Variable) -> str:
    return str(getattr(variable, "path", None) or variable.name)


def variables_of(model: Any, buffers: bool = True) -> list[Variable]:
    """Lists the variables, leaving out a Keras model's metrics and seeds, which differ by rank.

    Without `buffers`, it lists only the trainable ones.
    """
    # This comes first, since a table's variable is also a module.
    if _is_variable(model) and hasattr(model, "shape"):
        return [model]
    if not hasattr(model, "trainable_variables") and (state := _state_of(model)) is not None:
        return state
    if not (getattr(model, "built", True) or hasattr(model, "adapt") or model.weights):
        raise ValueError(f"model {model.name!r} has no variables yet: build it, or call it once")
    if hasattr(model, "trainable_variables"):
        every = model.weights if hasattr(model, "weights") else model.variables
        return list(filter(_is_variable, every if buffers else model.trainable_variables))
    if hasattr(model, "get_tensors"):  # Keras 2 lists a vocabulary among the weights.
        return []
    if isinstance(model, str) or hasattr(model, "dtype") or not isinstance(model, Iterable):
        raise ValueError(f"a model, a module or variables are needed, not {model!r}")
    items = model.values() if isinstance(model, Mapping) else model
    return [variable for item in items for variable in variables_of(item, buffers)]


def innermost(optimizer: Optimizer) -> Optimizer:
    """Returns the optimizer inside a LossScaleOptimizer, or else the argument."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def counter_of(optimizer: Optimizer) -> Any:
    """Returns the variable that counts the calls, or None for a TensorFlow 1 optimizer."""
    counter = call_counter(innermost(optimizer))
    return getattr(innermost(optimizer), "iterations", None) if counter is None else counter


def optimizer_variables(optimizer: Optimizer) -> list[Variable]:
    slots = optimizer.variables() if callable(optimizer.variables) else optimizer.variables
    # Keras 2 does not list these.
    scale = legacy_loss_scale(optimizer)
    others = [
        getattr(optimizer, "learning_rate", None),
        getattr(scale, "current_loss_scale", None),
        getattr(scale, "counter", None),
    ]
    return list({id(v): v for v in [*slots, *others] if _is_variable(v)}.values())


def trained_positions(optimizer: Optimizer, variables: Sequence[Variable]) -> list[int]:
    """Returns the positions in `variables` of those that the optimizer was built on."""
    inner = innermost(optimizer)
    if not hasattr(inner, "stateless_apply"):
        return trained_positions_in_keras_2(inner, variables)
    positions = {id(variable): index for index, variable in enumerate(variables)}
    return [positions[key] for key in map(id, trained_variables(inner)) if key in positions]


def build_optimizer(optimizer: Optimizer, variables: list[Variable]) -> None:
    """Creates the optimizer's slots, unless it is built already."""
    if getattr(optimizer, "built", False) or legacy_slots(innermost(optimizer)):
        return
    if not hasattr(type(optimizer), "build"):
        optimizer = innermost(optimizer)
    for builder in BUILDERS:
        if hasattr(optimizer, builder):
            getattr(optimizer, builder)(variables)
            return


def optimizers_of(model: object) -> list[Optimizer]:
    """Returns a compiled model's optimizer, and any others in its attributes, as in a GAN."""
    held = [getattr(model, "optimizer", None), *getattr(model, "__dict__", {}).values()]
    return list({id(item): item for item in held if hasattr(item, "apply_gradients")}.values())


def chosen_optimizers(model: VariableSource, given: Optimizers) -> list[Optimizer]:
    """Returns the given optimizers as a list, or else the model's."""
    if given is None:
        return optimizers_of(model)
    return list(given) if isinstance(given, list | tuple) else [given]


def mirrored_variables(model: VariableSource, buffers: bool = True) -> list[Variable]:
    return list(filter(is_mirrored, variables_of(model, buffers)))
