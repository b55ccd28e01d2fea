"""Finds the state that an optimizer keeps for particular variables, or will get from a checkpoint.

`tf.train.Checkpoint` defers the restore of a variable that does not exist until it is made.
"""

import pickle
import sys
import types
from collections.abc import Iterable, Sequence
from typing import Any

from roundel import _native
from roundel.common._keras.variables import innermost, optimizer_variables, trained_positions
from roundel.common._objects import broadcast_bytes
from roundel.common._process_sets import Ranks


def slots_for(optimizer: Any, variables: Iterable[Any]) -> list[Any]:
    inner = innermost(optimizer)
    if hasattr(inner, "get_slot_names"):  # Those of TensorFlow 1, and Keras 2's legacy ones.
        slots = []
        for variable in variables:
            for name in sorted(inner.get_slot_names()):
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


def finish_restoring(optimizer: Any, variables: Sequence[Any]) -> None:
    """Legacy optimizers restore their slots at once, and defer only the rest."""
    inner = innermost(optimizer)
    if hasattr(inner, "get_slot_names") and getattr(inner, "_deferred_dependencies", None):
        trained = [variables[index] for index in trained_positions(optimizer, variables)]
        if hasattr(inner, "_create_all_weights"):
            inner._create_all_weights(trained)
        elif trained:
            inner._create_slots(trained)


def in_common_order(optimizer: Any, variables: Sequence[Any]) -> list[Any]:
    """Its variables. A legacy one lists them in the order in which a restore has made them."""
    is_legacy = hasattr(innermost(optimizer), "get_slot_names")
    slots = slots_for(optimizer, variables) if is_legacy else []
    places = {id(slot): index for index, slot in enumerate(slots)}
    return sorted(optimizer_variables(optimizer), key=lambda each: places.get(id(each), -1))


class _DeferredValue:
    """Stands in for TensorFlow's CheckpointPosition."""

    checkpoint = types.SimpleNamespace(restore_uid=-1)  # So it follows this rank's own restores.

    def __init__(self, value: Any, queue: list[Any]) -> None:
        self._value, self._queue = value, queue

    def restore(self, variable: Any) -> None:
        if self._queue[-1] is self:  # Or the program has restored again since.
            with sys.modules["tensorflow"].init_scope():
                variable.assign(self._value)


def _deferred_in(optimizer: Any) -> list[dict[str, list[Any]]]:
    """The restores that wait, by the names of its attributes and the places of its variables."""
    inner = innermost(optimizer)
    holders = [] if hasattr(inner, "get_slot_names") else [optimizer, inner]
    holders += [getattr(each, "_variables", None) for each in holders]
    return [getattr(holder, "_deferred_dependencies", {}) for holder in holders]


def _values_of(deferred: dict[str, list[Any]]) -> dict[str, Any]:
    values = {}
    for name, positions in deferred.items():
        if positions and isinstance(last := positions[-1], _DeferredValue):
            values[name] = last._value
        elif positions and last.is_simple_variable():
            values[name] = last.value_tensors()["VARIABLE_VALUE"].numpy()
    return values


def mirror_deferred(optimizers: Sequence[Any], root_rank: int, ranks: Ranks) -> None:
    """Defers the root's restores on all ranks. It cannot build the optimizers instead, since only
    their first step tells which variables they train."""
    own = [deferred for optimizer in optimizers for deferred in _deferred_in(optimizer)]
    saved = broadcast_bytes(
        lambda: pickle.dumps(list(map(_values_of, own))), root_rank, "roundel.deferred", ranks
    )
    if _native.rank() != root_rank:
        for deferred, values in zip(own, pickle.loads(saved), strict=False):
            for name, value in values.items():
                queue = deferred.setdefault(name, [])
                queue.append(_DeferredValue(value, queue))
