"""Finds the variables that differ between ranks by design."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from roundel.common._keras.layers import layers_in
from roundel.common._keras.optimizer import hooks_of
from roundel.common._keras.variables import optimizers_of
from roundel.common._policy import Policy
from roundel.common._variables import key_of

if TYPE_CHECKING:
    from keras import Layer, Model, Optimizer, Variable

_STATISTICS = ("moving_mean", "moving_variance")


def ids_of(variables: Iterable[Variable]) -> set[int]:
    return {key_of(variable) for variable in variables}


def policy_of(optimizer: Optimizer) -> Policy | None:
    """Returns the optimizer's policy, or None if it does not reduce gradients."""
    hooks = hooks_of(optimizer)
    return hooks.step_backend.policy if hooks and hooks.step_backend.policy.reduces else None


def local_weights(layers: Sequence[Layer], optimizers: Sequence[Optimizer]) -> list[Variable]:
    """Returns the local variables, and all weights of layers that train only local variables."""
    policies = [policy for policy in map(policy_of, optimizers) if policy and policy._local]
    if not policies:
        return []
    found = {}
    for layer in layers:
        local = [any(p.is_local(v) for p in policies) for v in layer.trainable_weights]
        for weight in layer.weights:
            if (local and all(local)) or any(policy.is_local(weight) for policy in policies):
                found[id(weight)] = weight
    return list(found.values())


def batch_statistics(layers: Sequence[Layer]) -> list[Variable]:
    found = (getattr(each, name, None) for each in layers for name in _STATISTICS)
    return [variable for variable in found if hasattr(variable, "assign")]


def local_positions(model: Model) -> list[int]:
    """The positions of the local weights and the batch statistics among `model.weights`."""
    layers = layers_in(model)
    own = ids_of(batch_statistics(layers) + local_weights(layers, optimizers_of(model)))
    return [index for index, weight in enumerate(model.weights) if key_of(weight) in own]
