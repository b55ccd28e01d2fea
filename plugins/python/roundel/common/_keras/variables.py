"""Finds the variables of models and optimizers."""

from __future__ import annotations

from collections.abc import Sequence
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
from roundel.common._variables import anchor_of, is_variable, variables_of

if TYPE_CHECKING:
    from keras import Optimizer, Variable


def is_of_table(variable: Variable) -> bool:
    """Whether it is a sharded table's variable, or an optimizer's slot for one."""
    return hasattr(anchor_of(variable), "_roundel_mirrored")


def is_mirrored(variable: Variable) -> bool:
    return bool(getattr(anchor_of(variable), "_roundel_mirrored", True))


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
    return list({id(v): v for v in [*slots, *others] if is_variable(v)}.values())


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
