"""Finds an optimizer's hyperparameters, cheaply enough to do so in each step."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from roundel.common._keras._compat import (
    LEGACY_LOSS_SCALE,
    V1_LEARNING_RATE,
    legacy_hyperparameters,
)
from roundel.common._keras.variables import innermost

if TYPE_CHECKING:
    from keras import Optimizer


@functools.cache
def _attributes_of(kind: type) -> dict[str, str]:
    """Maps the attributes that may hold the constructor's arguments to those arguments' names.

    Other attributes may differ between ranks.
    """
    constructors = [vars(base).get("__init__") for base in kind.__mro__]
    signatures = map(inspect.signature, filter(inspect.isfunction, constructors))
    names = sorted({name for signature in signatures for name in signature.parameters})
    return {
        V1_LEARNING_RATE: "learning_rate",
        **{f"{p}{name}": name for name in names for p in ("", "_")},
    }


def _arguments_of(thing: Any) -> dict[str, Any]:
    held, kind = vars(thing), thing.__class__
    return {name: held[key] for key, name in _attributes_of(kind).items() if key in held}


def hyperparameters_of(optimizer: Optimizer) -> dict[str, Any]:
    """Returns the numbers and variables, by name."""
    inner = innermost(optimizer)
    given = {**_arguments_of(inner), **legacy_hyperparameters(inner)}
    if inner is not optimizer:
        scale = vars(optimizer).get("dynamic_scale", vars(optimizer).get(LEGACY_LOSS_SCALE))
        given["the loss scale"] = getattr(scale, "current_loss_scale", scale)
    found = {n: v for n, v in given.items() if type(v) is float or hasattr(v, "assign")}
    if type(rate := given.get("learning_rate")).__module__.startswith(("keras.", "tf_keras.")):
        schedule = {} if hasattr(rate, "assign") else _arguments_of(rate)
        found |= {f"the schedule's {n}": v for n, v in schedule.items() if type(v) in (int, float)}
    return found


def holders_of(optimizer: Optimizer) -> list[Mapping[str, object]]:
    """Returns the dicts whose entries decide what `hyperparameters_of` finds."""
    inner = innermost(optimizer)
    legacy = legacy_hyperparameters(inner)
    rate = {**_arguments_of(inner), **legacy}.get("learning_rate")
    schedule = {} if hasattr(rate, "assign") else getattr(rate, "__dict__", {})
    return [vars(inner), legacy, schedule, {} if inner is optimizer else vars(optimizer)]
