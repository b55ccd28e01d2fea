"""Mirrors models and optimizers.

Variables are matched across ranks by position, since Keras numbers names separately in each
process.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from roundel.common._exchange import exchange_json
from roundel.common._keras._types import Optimizers, VariableSource
from roundel.common._keras.adapted import mirroring
from roundel.common._keras.layers import layers_behind, layers_in
from roundel.common._keras.slots import finish_restoring, in_common_order, mirror_deferred
from roundel.common._keras.variables import (
    build_optimizer,
    chosen_optimizers,
    optimizer_variables,
    optimizers_of,
    trained_positions,
)
from roundel.common._mirroring.nested import nested_in
from roundel.common._mirroring.objects import mirror_objects
from roundel.common._mirroring.verification import verify
from roundel.common._process_sets import ProcessSet, Ranks, ranks_of
from roundel.common._variables import holds_variables, name_of, variables_of

if TYPE_CHECKING:
    from keras import Optimizer, Variable

Overwrite = Callable[[list["Variable"], int, ProcessSet], object]
"""A back end's broadcast of variables from a root."""


def _align_optimizer(optimizer: Optimizer, variables: Sequence[Variable], ranks: Ranks) -> None:
    """Builds the optimizer if it is built on another rank, such as one that loaded a checkpoint."""
    finish_restoring(optimizer, variables)
    count = len(optimizer_variables(optimizer))
    trainable = [index for index, variable in enumerate(variables) if variable.trainable]
    own = count, trained_positions(optimizer, variables) or trainable
    most, positions = max(exchange_json(own, "roundel.optimizer", ranks).values())
    if count == most or not positions or max(positions) >= len(variables):
        return
    build_optimizer(optimizer, [variables[index] for index in positions])


def state_of(
    model: VariableSource, optimizer: Optimizers, ranks: Ranks, may_communicate: bool = True
) -> list[Variable]:
    """Returns all the variables that `mirror` copies."""
    variables = variables_of(model)
    state = list(variables)
    for each in chosen_optimizers(model, optimizer):
        if may_communicate:
            _align_optimizer(each, variables, ranks)
        state += in_common_order(each, variables)
    return list({id(variable): variable for variable in state}.values())


def mirror_variables(
    overwrite: Overwrite, given: VariableSource, root_rank: int, process_set: ProcessSet
) -> None:
    """Implements `broadcast_variables` outside a graph. It mirrors the variables' layers too."""
    given = list(given) if isinstance(given, Iterator) else given
    variables = variables_of(given)
    with mirroring(layers_in(given) or layers_behind(variables), root_rank, ranks_of(process_set)):
        overwrite(variables, root_rank, process_set)


def _is_trained(value: object) -> bool:
    is_optimizer = hasattr(value, "apply_gradients")
    return not isinstance(value, type) and (is_optimizer or holds_variables(value))


class _PlainEntries:
    """The entries of a dict that are no variables, models or optimizers."""

    def __init__(self, entries: dict[object, object]) -> None:
        self._entries = entries

    def get_state(self) -> dict[object, object]:
        return {key: item for key, item in self._entries.items() if not _is_trained(item)}

    def set_state(self, state: dict[object, object]) -> None:
        self._entries.update(state)


def _sort_out(objects: Mapping[str, object]) -> tuple[list[Any], dict[str, object]]:
    """Returns the variables, models and optimizers, and then the other objects.

    It also finds the first kind among a dict's entries.
    """
    trained: list[Any] = []
    plain: dict[str, object] = {}
    for name, value in sorted(objects.items()):
        if isinstance(value, dict) and any(map(_is_trained, value.values())):
            trained += filter(_is_trained, value.values())
            plain[name] = _PlainEntries(value)
        elif _is_trained(value):
            trained.append(value)
        elif value is not None:
            plain[name] = value
    return trained, plain


def mirror_all(
    overwrite: Overwrite,
    model: VariableSource,
    optimizer: Optimizers,
    root_rank: int,
    process_set: ProcessSet,
    objects: Mapping[str, object],
) -> None:
    """Implements `mirror` outside a graph."""
    ranks, model = ranks_of(process_set), list(model) if isinstance(model, Iterator) else model
    trained, plain = _sort_out(objects)
    nested = nested_in(objects, _is_trained, ranks)
    trained += [nested.pop(path) for path in sorted(nested) if _is_trained(nested[path])]
    optimizers = [value for value in trained if hasattr(value, "apply_gradients")]
    models = list(filter(holds_variables, trained))
    mirror_objects(plain, nested, root_rank, process_set)
    if optimizer is None:
        optimizers = optimizers_of(model) + optimizers
    else:
        optimizers += optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    optimizers += [each for other in models for each in optimizers_of(other)]
    layers = layers_in([model, *models]) or layers_behind(variables_of([model, *models]))
    with mirroring(layers, root_rank, ranks):
        overwrite(state_of([model, *models], optimizers, ranks), root_rank, process_set)
    mirror_deferred(optimizers, root_rank, ranks)


def verify_variables(
    variables: Sequence[Variable],
    checksum: Callable[[Variable], object],
    ranks: Ranks,
    when: str = "",
) -> None:
    labels = {f"{i:06}": f"{name_of(v)} (#{i})" for i, v in enumerate(variables)}
    checksums = dict(zip(labels, map(checksum, variables), strict=True))
    verify(checksums, ranks, when, lambda key: labels.get(key, f"#{int(key)}"))
