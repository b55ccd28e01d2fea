"""Finds the state that an optimizer keeps for particular variables, or will get from a checkpoint.

`tf.train.Checkpoint` defers the restore of a variable that does not exist until it is made.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from roundel import _native
from roundel.common._keras._compat import (
    DeferredValue,
    build_legacy_optimizer,
    deferred_restores,
    deferred_values,
    listed_slots,
    variable_list,
)
from roundel.common._keras.variables import innermost, optimizer_variables, trained_positions
from roundel.common._objects import broadcast_bytes
from roundel.common._process_sets import Ranks

if TYPE_CHECKING:
    from keras import Optimizer, Variable


def slots_for(optimizer: Optimizer, variables: Iterable[Variable]) -> list[Variable]:
    inner = innermost(optimizer)
    if hasattr(inner, "get_slot_names"):  # A TensorFlow 1 or legacy Keras 2 optimizer.
        slots = []
        for variable in variables:
            for name in sorted(inner.get_slot_names()):
                try:
                    slots.append(inner.get_slot(variable, name))
                except KeyError:
                    break
        return [slot for slot in slots if slot is not None]
    return listed_slots(inner, variables)


def finish_restoring(optimizer: Optimizer, variables: Sequence[Variable]) -> None:
    """Builds a legacy optimizer that has waiting restores, so that they are applied."""
    inner = innermost(optimizer)
    if hasattr(inner, "get_slot_names") and deferred_restores(inner):
        trained = [variables[index] for index in trained_positions(optimizer, variables)]
        build_legacy_optimizer(inner, trained)


def in_common_order(optimizer: Optimizer, variables: Sequence[Variable]) -> list[Variable]:
    """Returns the optimizer's variables in the same order on all ranks.

    A legacy optimizer lists them in the order in which they were made, which a restore changes.
    """
    is_legacy = hasattr(innermost(optimizer), "get_slot_names")
    slots = slots_for(optimizer, variables) if is_legacy else []
    places = {id(slot): index for index, slot in enumerate(slots)}
    return sorted(optimizer_variables(optimizer), key=lambda each: places.get(id(each), -1))


def _deferred_in(optimizer: Optimizer) -> list[dict[str, list[object]]]:
    """Returns the restores that wait for the optimizer's attributes and variables."""
    inner = innermost(optimizer)
    holders = [] if hasattr(inner, "get_slot_names") else [optimizer, inner]
    holders += [variable_list(each) for each in holders]
    return [deferred_restores(holder) for holder in holders]


def mirror_deferred(optimizers: Sequence[Optimizer], root_rank: int, ranks: Ranks) -> None:
    """Copies the root's waiting restores to all ranks.

    We cannot build the optimizers instead: only the first step shows which variables they train.
    """
    own = [deferred for optimizer in optimizers for deferred in _deferred_in(optimizer)]
    saved = broadcast_bytes(
        lambda: pickle.dumps(list(map(deferred_values, own))), root_rank, "roundel.deferred", ranks
    )
    if _native.rank() != root_rank:
        for deferred, values in zip(own, pickle.loads(saved), strict=False):
            for name, value in values.items():
                queue = deferred.setdefault(name, [])
                queue.append(DeferredValue(value, queue))
