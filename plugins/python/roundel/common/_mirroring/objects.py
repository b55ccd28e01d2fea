"""Mirrors the objects that `mirror` is given by keyword."""

import collections
from collections.abc import Mapping
from functools import partial
from typing import Any

from roundel.common._mirroring import attributes, per_rank
from roundel.common._mirroring.nested import METHODS, is_record
from roundel.common._mirroring.own_entries import (
    RankNumbers,
    keeping_own,
    own_place,
    shared_entries,
)
from roundel.common._mirroring.per_rank import Accessors, RankPart
from roundel.common._objects import broadcast_object
from roundel.common._process_sets import ProcessSet

_Saved = tuple[dict[Any, object], dict[Any, Any], RankNumbers]


def _places(collection: object) -> object:
    return attributes.entries_of(collection).keys()


def _lacks(own: object, records: object) -> bool:
    return own is None or (not is_record(records) and _places(own) != _places(records))


class _Entries:
    """The plain data that an object or a collection holds. `nested_in` finds the rest."""

    def __init__(self, owner: object, tensors: tuple[type, ...] = ()) -> None:
        self._owner, self._tensors = owner, tensors

    def _plain(self, entries: Mapping[Any, object]) -> dict[Any, object]:
        return {key: entries[key] for key in attributes.fingerprints(entries, self._tensors)}

    def _holds_records(self, value: object) -> bool:
        """Whether it is a record of plain data, or a collection of such records.

        Only the root may have these yet, as after it has loaded a checkpoint.
        """
        is_history = isinstance(value, list | dict | collections.deque)
        items = attributes.entries_of(value).values() if is_history else [value]
        return bool(items) and all(
            is_record(item) and self._plain(attributes.entries_of(item)).keys() == _places(item)
            for item in items
        )

    def capture(self) -> _Saved:
        entries = shared_entries(self._owner)
        records = {key: value for key, value in entries.items() if self._holds_records(value)}
        return self._plain(entries), records, own_place()

    def apply(self, saved: _Saved) -> None:
        (plain, records, root), own = saved, attributes.entries_of(self._owner)
        # Records that this rank has too are changed in place, since the program may refer to them.
        plain |= {k: v for k, v in records.items() if _lacks(own.get(k), v)}
        # The root's None must not replace an object that only this rank has, such as a logger.
        held = {key: own[key] for key in own.keys() & plain.keys() if plain[key] is None}
        for key in held.keys() - self._plain(held).keys():
            if not self._holds_records(held[key]):
                del plain[key]
        attributes.apply(self._owner, keeping_own(own, plain, root))


def accessors_of(
    name: str, value: object, is_nested: bool = False, tensors: tuple[type, ...] = ()
) -> RankPart:
    """How to read the object's state, and how to change it in place.

    `tensors` count as plain data. A nested collection keeps the objects in it.
    """
    if generator := per_rank.generators_among({name: value}).get(name):
        return generator
    for getter, setter in METHODS:
        if hasattr(value, getter) and hasattr(value, setter):
            return Accessors(getattr(value, getter), getattr(value, setter))
    if isinstance(value, list | dict) and not is_nested:
        return Accessors(value.copy, partial(attributes.refill, value))
    has_attributes = hasattr(value, "__dict__") or bool(getattr(value, "__slots__", None))
    if is_nested or (has_attributes and not isinstance(value, type)):
        return _Entries(value, tensors)
    raise TypeError(
        f"mirror cannot change {name}, a {type(value).__name__}, in place: put it in a dict, "
        f"or use {name} = broadcast_object({name})"
    )


def mirror_objects(
    objects: Mapping[str, object],
    nested: Mapping[str, object],
    root_rank: int,
    process_set: ProcessSet,
) -> None:
    """Copies the state of objects that hold no variables from the root. All ranks must call it."""
    if not objects:
        return
    parts = {name: accessors_of(name, value) for name, value in objects.items()}
    parts |= {path: accessors_of(path, value, True) for path, value in nested.items()}
    own = {name: part.capture() for name, part in parts.items()}
    roots = broadcast_object(own, root_rank, "roundel.objects", process_set)
    if roots.keys() != own.keys():
        raise ValueError(
            f"mirror() was given {sorted(own)} here, and {sorted(roots)} on rank {root_rank}: give "
            "it the same objects on all ranks"
        )
    if roots is not own:
        for name, part in parts.items():
            part.apply(roots[name])
