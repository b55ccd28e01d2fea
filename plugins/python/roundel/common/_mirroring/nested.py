"""Finds the state inside the objects that `mirror` is given, such as `trainer.progress`."""

import argparse
import collections
import dataclasses
import functools
import sys
import types
from collections.abc import Callable, Iterator, Mapping

from roundel.common._mirroring import attributes, per_rank
from roundel.common._mirroring.key_agreement import agree_on_keys
from roundel.common._mirroring.own_entries import shared_entries
from roundel.common._process_sets import Ranks

METHODS = (("state_dict", "load_state_dict"), ("get_state", "set_state"), ("getstate", "setstate"))

_CONTAINERS = (list, tuple, dict, collections.deque)
_NEUTRAL_MODULES = ("builtins", "abc", "typing")
_SOURCES_OF_DATA = ("__getitem__", "__iter__", "__next__")


def is_record(value: object) -> bool:
    kinds = types.SimpleNamespace | argparse.Namespace
    return isinstance(value, kinds) or dataclasses.is_dataclass(type(value))


@functools.lru_cache
def _bases_of(kind: type) -> tuple[bool, bool]:
    """Returns two flags about the class and its bases.

    The first says that one comes from Python's library or Roundel, and the second that one comes
    from an installed package.
    """
    modules = {base.__module__ for base in kind.__mro__} - {"__main__", *_NEUTRAL_MODULES}
    packages = {module.partition(".")[0] for module in modules}
    files = [getattr(sys.modules.get(module), "__file__", None) or "" for module in modules]
    is_handle = kind.__module__ == "builtins" or packages & {"roundel", *sys.stdlib_module_names}
    return bool(is_handle), any("site-packages" in f or "dist-packages" in f for f in files)


def _makes_up_attributes(value: object) -> bool:
    """Whether the object seems to have every attribute, like a logger that ignores all calls."""
    try:
        return hasattr(value, "roundel_has_no_such_attribute")
    except Exception:  # For example, KeyError from `__getattr__ = dict.__getitem__`.
        return True


def _saves_itself(value: object) -> bool:
    has_methods = any(all(hasattr(value, name) for name in pair) for pair in METHODS)
    return has_methods or bool(per_rank.generators_among({"": value}))


def _is_plain_object(value: object) -> bool:
    """Whether its attributes are state. Those of a dataset or a sampler are the rank's own."""
    kind: type = type(value)
    if any(hasattr(kind, name) for name in _SOURCES_OF_DATA):
        return False
    is_handle, is_installed = _bases_of(kind)
    if is_record(value) or hasattr(value, "set_model") or not (is_handle or is_installed):
        return True
    # A library object that holds a file or socket also holds numbers that are valid only in this
    # process.
    entries = attributes.entries_of(value)
    return not is_handle and 0 < len(entries) == len(attributes.fingerprints(entries))


def _inside(owner: object) -> Iterator[tuple[str, object]]:
    """Yields the entries that are not plain data, each with the end of its path."""
    # A callback refers to its model only on the ranks that have used it.
    if hasattr(owner, "load_state_dict") or hasattr(owner, "set_model"):
        return
    entries = shared_entries(owner)
    plain, is_container = attributes.fingerprints(entries), isinstance(owner, _CONTAINERS)
    for key, item in entries.items():
        is_code = isinstance(item, type | types.ModuleType)
        if not (key in plain or is_code or _makes_up_attributes(item)):
            yield f"[{key!r}]" if is_container else f".{key}", item


def nested_in(
    objects: Mapping[str, object], is_whole: Callable[[object], bool], ranks: Ranks
) -> dict[str, object]:
    """Returns, by their paths, what the objects hold at any depth. All ranks must call it.

    It does not look into what `is_whole` accepts, which the adapter copies. An object counts only
    if all ranks have one there, since one rank alone may have a logger or a moving average.
    """
    found: dict[str, object] = {}
    seen = set(map(id, objects.values()))
    owners = {
        name: value
        for name, value in objects.items()
        if not (is_whole(value) or isinstance(value, (*_CONTAINERS, types.ModuleType)))
    }
    while objects:
        held = {name + end: item for name, each in owners.items() for end, item in _inside(each)}
        whole = {path for path, item in held.items() if is_whole(item)}
        keys = {path: path for path in whole} | {
            f"{path} {type(item).__qualname__}": path
            for path, item in held.items()
            if path not in whole
            and (isinstance(item, _CONTAINERS) or _saves_itself(item) or _is_plain_object(item))
        }
        by_rank = agree_on_keys("roundel.nested", keys, ranks=ranks).keys_by_rank
        if not (common := sorted(set.intersection(*by_rank.values()) if by_rank else keys)):
            break
        owners = {}
        for path in map(keys.__getitem__, common):
            # Each object is entered once. It is listed under all its paths, since what is one
            # object here may be several on another rank.
            is_new = id(item := held[path]) not in seen
            seen.add(id(item))
            if is_new or path not in whole:
                found[path] = item
            if is_new and path not in whole:
                owners[path] = item
    return found
