"""Mirrors the objects that `mirror` is given by keyword."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from roundel import _native
from roundel.common._mirroring import attributes, per_rank
from roundel.common._mirroring.nested import METHODS, is_record
from roundel.common._mirroring.per_rank import Accessors, RankPart
from roundel.common._objects import broadcast_object
from roundel.common._process_sets import ProcessSet

_RANK = re.compile(r"(.*_)?rank")

_Saved = tuple[dict[Any, object], dict[Any, Any]]


def _is_own_rank(key: object, value: object) -> bool:
    """A rank's number, such as `args.local_rank`, is no state."""
    is_named = isinstance(key, str) and _RANK.fullmatch(key) and type(value) is int
    return bool(is_named) and value in (_native.rank(), _native.local_rank(), _native.cross_rank())


def _places(collection: object) -> object:
    return attributes.entries_of(collection).keys()


class _Entries:
    """The plain data that an object or a collection holds. `nested_in` finds the rest."""

    def __init__(self, owner: object, tensors: tuple[type, ...] = ()) -> None:
        self._owner, self._tensors = owner, tensors

    def _plain(self, owner: object) -> dict[Any, object]:
        entries = attributes.entries_of(owner)
        return {key: entries[key] for key in attributes.fingerprints(entries, self._tensors)}

    def _holds_records(self, value: object) -> bool:
        """Whether it is a collection such as a history, whose length is state too."""
        items = attributes.entries_of(value).values() if isinstance(value, list | dict) else ()
        return bool(items) and all(
            is_record(item) and self._plain(item).keys() == _places(item) for item in items
        )

    def capture(self) -> _Saved:
        entries = attributes.entries_of(self._owner)
        records = {key: value for key, value in entries.items() if self._holds_records(value)}
        return self._plain(self._owner), records

    def apply(self, saved: _Saved) -> None:
        (plain, records), own = saved, attributes.entries_of(self._owner)
        # Records that this rank has too are changed in place, since the program may refer to them.
        plain |= {k: v for k, v in records.items() if _places(own.get(k)) != _places(v)}
        shared = {key: value for key, value in plain.items() if not _is_own_rank(key, own.get(key))}
        attributes.apply(self._owner, shared)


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
