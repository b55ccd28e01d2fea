"""Saves and restores the plain data in an object's attributes, such as a callback's counters."""

import collections
import copy
import numbers
import sys
from collections.abc import Mapping

_Types = tuple[type, ...]

_MOST_COMPARED = 4096


def _fingerprint(value: object, tensors: _Types) -> object:
    """Returns something that changes when the value does. Raises TypeError unless it is plain."""
    if value is None or isinstance(value, numbers.Number | str | bytes):
        return repr(value)
    np = sys.modules.get("numpy")  # PyTorch runs without it.
    if np and isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return value.tobytes() if value.size <= _MOST_COMPARED else id(value)
    if isinstance(value, tensors):
        return id(value)
    if isinstance(value, dict):
        return _fingerprint(list(value.items()), tensors)
    if isinstance(value, list | tuple | set | collections.deque):
        return tuple(_fingerprint(item, tensors) for item in value)
    raise TypeError


def fingerprints(entries: Mapping[str, object], tensors: _Types = ()) -> dict[str, object]:
    """Fingerprints the entries that hold numbers, text, arrays, `tensors`, or containers of
    those."""
    found = {}
    for name, value in entries.items():
        try:
            found[name] = _fingerprint(value, tensors)
        except (TypeError, RecursionError):
            continue
    return found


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


def apply(owner: object, saved: Mapping[str, object]) -> None:
    """Sets the attributes. Lists and dicts are refilled, since the program may refer to them."""
    for name, value in saved.items():
        own = vars(owner).get(name)
        if name not in vars(owner) or not (own is value or refill(own, value)):
            vars(owner)[name] = copy.copy(value)
