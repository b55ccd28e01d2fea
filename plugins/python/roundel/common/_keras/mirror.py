"""Mirrors models and optimizers. Their variables pair across ranks by position, since Keras
numbers its names by how many layers a process has made."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from roundel import _native
from roundel.common._keras.variables import (
    build_optimizer,
    name_of,
    optimizer_variables,
    optimizers_of,
    trained_positions,
    variables_of,
)
from roundel.common._mirror import verify
from roundel.common._process_sets import Ranks, members_of


def _align_optimizer(optimizer: Any, variables: Sequence[Any], ranks: Ranks) -> None:
    """Builds it if another rank has, as one has that loaded a checkpoint."""
    count = len(optimizer_variables(optimizer))
    trainable = [index for index, variable in enumerate(variables) if variable.trainable]
    own = json.dumps([count, trained_positions(optimizer, variables) or trainable]).encode()
    by_rank = _native.exchange(own, "roundel.optimizer", members_of(ranks))
    most, positions = max(map(json.loads, by_rank.values()))
    if count == most or not positions or max(positions) >= len(variables):
        return
    build_optimizer(optimizer, [variables[index] for index in positions])


def state_of(model: Any, optimizer: Any, ranks: Ranks, may_communicate: bool = True) -> list[Any]:
    """All that mirror() copies. `optimizer` is one, a list, or None for the model's own."""
    variables = variables_of(model)
    given = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    state = list(variables)
    for each in optimizers_of(model) if optimizer is None else given:
        if may_communicate:
            _align_optimizer(each, variables, ranks)
        state += optimizer_variables(each)
    return state


def verify_variables(
    variables: Sequence[Any], checksum: Callable[[Any], object], ranks: Ranks, when: str = ""
) -> None:
    labels = {f"{i:06}": f"{name_of(v)} (#{i})" for i, v in enumerate(variables)}
    checksums = dict(zip(labels, map(checksum, variables), strict=True))
    verify(checksums, ranks, when, lambda key: labels.get(key, f"#{int(key)}"))
