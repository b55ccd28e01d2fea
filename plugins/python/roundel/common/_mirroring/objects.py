"""Mirrors the objects that `mirror` is given by keyword."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from roundel.common._mirroring import attributes
from roundel.common._objects import broadcast_object
from roundel.common._process_sets import ProcessSet

_ACCESSORS = (
    ("state_dict", "load_state_dict"),
    ("get_state", "set_state"),
    ("getstate", "setstate"),
)


class _Access(NamedTuple):
    get: Callable[[], object]
    set: Callable[[Any], object]


def _access(name: str, value: object) -> _Access:
    for getter, setter in _ACCESSORS:
        if hasattr(value, getter) and hasattr(value, setter):
            return _Access(getattr(value, getter), getattr(value, setter))
    if isinstance(value, list | dict):
        return _Access(value.copy, lambda saved: attributes.refill(value, saved))
    if (bits := getattr(value, "bit_generator", None)) is not None:
        return _Access(lambda: bits.state, lambda saved: setattr(bits, "state", saved))
    if hasattr(value, "__dict__") and not isinstance(value, type):
        return _Access(lambda: attributes.capture(value), lambda s: attributes.apply(value, s))
    raise ValueError(
        f"{name}={value!r} cannot be changed in place: use `{name} = broadcast_object({name})`"
    )


def mirror_objects(objects: Mapping[str, object], root_rank: int, process_set: ProcessSet) -> None:
    """Copies the state of objects that hold no variables from the root. All ranks must call it."""
    if not objects:
        return
    accesses = {name: _access(name, value) for name, value in objects.items()}
    own = {name: access.get() for name, access in accesses.items()}
    roots = broadcast_object(own, root_rank, "roundel.objects", process_set)
    if roots.keys() != own.keys():
        raise ValueError(
            f"mirror() was given {sorted(own)} here, and {sorted(roots)} on rank {root_rank}: give "
            "it the same objects on all ranks"
        )
    if roots is not own:
        for name, access in accesses.items():
            access.set(roots[name])
