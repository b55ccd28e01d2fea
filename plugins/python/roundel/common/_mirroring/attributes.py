"""Saves and restores the plain data in an object's attributes, such as a callback's counters."""

import collections
import copy
import datetime
import enum
import numbers
import sys
import types
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

_Types = tuple[type, ...]

_MOST_COMPARED = 4096
_SIMPLE = numbers.Number | str | bytes | enum.Enum | PurePath | datetime.date | datetime.timedelta


def _fingerprint(value: object, tensors: _Types) -> object:
    """Returns something that changes when the value does. Raises TypeError unless it is plain."""
    if value is None or isinstance(value, _SIMPLE):
        return repr(value)
    np = sys.modules.get("numpy")  # NumPy is optional for a PyTorch program.
    if np and isinstance(value, np.ndarray | np.generic):
        # A memory-mapped file is data, not training state.
        if value.dtype.hasobject or isinstance(value, np.memmap):
            raise TypeError
        return value.tobytes() if value.size <= _MOST_COMPARED else id(value)
    if isinstance(value, tensors):
        return id(value)
    if isinstance(value, dict):
        return _fingerprint(list(value.items()), tensors)
    if isinstance(value, list | tuple | set | collections.deque):
        return tuple(_fingerprint(item, tensors) for item in value)
    raise TypeError


def fingerprints(entries: Mapping[Any, object], tensors: _Types = ()) -> dict[Any, object]:
    """Fingerprints the entries that hold numbers, text, arrays, `tensors`, or containers of
    those."""
    found = {}
    for name, value in entries.items():
        try:
            found[name] = _fingerprint(value, tensors)
        except (TypeError, RecursionError):
            continue
    return found


def entries_of(owner: object) -> dict[Any, object]:
    """Returns a collection's items by key or position, or an object's attributes, also in slots."""
    if isinstance(owner, dict):
        return dict(owner)
    if isinstance(owner, list | tuple | collections.deque):
        return dict(enumerate(owner))
    slots = [
        name
        for kind in type(owner).__mro__
        for name, member in (vars(kind) if "__slots__" in vars(kind) else {}).items()
        if isinstance(member, types.MemberDescriptorType) and hasattr(owner, name)
    ]
    return {**getattr(owner, "__dict__", {}), **{name: getattr(owner, name) for name in slots}}


def _put(owner: object, key: Any, value: object) -> None:
    if isinstance(owner, dict | list | collections.deque):
        owner[key] = value
    elif isinstance(getattr(type(owner), key, None), types.MemberDescriptorType):
        object.__setattr__(owner, key, value)
    else:
        vars(owner)[key] = value


def capture(owner: object, unchanged: Mapping[str, object] | None = None) -> dict[str, object]:
    """Copies the plain attributes, except those that still match `unchanged`."""
    return {
        name: copy.copy(vars(owner)[name])
        for name, fingerprint in fingerprints(vars(owner)).items()
        if (unchanged or {}).get(name) != fingerprint
    }


def refill(collection: object, saved: object) -> bool:
    """Gives a list or a dict the saved items, in place. False for any other value."""
    if isinstance(collection, list) and isinstance(saved, list):
        collection[:] = saved
    elif isinstance(collection, dict) and isinstance(saved, dict):
        items = dict(saved)
        collection.clear()
        collection.update(items)
    else:
        return False
    return True


def apply(owner: object, saved: Mapping[Any, Any]) -> None:
    """Sets the entries. Lists and dicts are refilled, since the program may refer to them."""
    entries = entries_of(owner)
    for key, value in saved.items():
        own = entries.get(key)
        if isinstance(own, enum.Enum) and type(own).__name__ == type(value).__name__:
            value = type(own)(value.value)  # cloudpickle makes a copy of the script's class.
        is_done = key in entries and (own is value or refill(own, value))
        is_fixed = isinstance(owner, list | tuple | collections.deque) and (
            key not in entries or isinstance(owner, tuple)
        )
        if not (is_done or is_fixed):
            _put(owner, key, copy.copy(value))
