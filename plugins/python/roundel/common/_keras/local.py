"""Finds the variables that are each rank's own by design."""

from collections.abc import Iterable, Sequence
from typing import Any

from roundel.common._keras.layers import layers_in
from roundel.common._keras.optimizer import hooks_of
from roundel.common._keras.variables import anchor_of, optimizers_of
from roundel.common._policy import Policy

_STATISTICS = ("moving_mean", "moving_variance")


def ids_of(variables: Iterable[Any]) -> set[int]:
    return {id(anchor_of(variable)) for variable in variables}


def policy_of(optimizer: Any) -> Policy | None:
    """None unless it reduces gradients."""
    hooks = hooks_of(optimizer)
    return hooks.step_backend.policy if hooks and hooks.step_backend.policy.reduces else None


def local_weights(layers: Sequence[Any], optimizers: Sequence[Any]) -> list[Any]:
    """The optimizers' local variables, and all weights of the layers that train only such."""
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


def batch_statistics(layers: Sequence[Any]) -> list[Any]:
    found = (getattr(each, name, None) for each in layers for name in _STATISTICS)
    return [variable for variable in found if hasattr(variable, "assign")]


def own_places(model: Any) -> list[int]:
    """The positions of the local weights and the batch statistics among `model.weights`."""
    layers = layers_in(model)
    own = ids_of(batch_statistics(layers) + local_weights(layers, optimizers_of(model)))
    return [index for index, weight in enumerate(model.weights) if id(anchor_of(weight)) in own]
