"""Mirrors the objects that `mirror` is given by keyword."""

from collections.abc import Callable, Mapping
from functools import partial

from roundel.common._mirroring import attributes, per_rank
from roundel.common._mirroring.per_rank import Accessors, RankPart
from roundel.common._objects import broadcast_object
from roundel.common._process_sets import ProcessSet

_METHODS = (("state_dict", "load_state_dict"), ("get_state", "set_state"), ("getstate", "setstate"))


class _Attributes:
    """The plain data and the random generators that an object holds."""

    def __init__(self, owner: object, capture: Callable[[object], object]) -> None:
        self._owner, self._capture = owner, capture
        self._generators = per_rank.generators_among(vars(owner))

    def capture(self) -> object:
        return self._capture(self._owner), per_rank.capture(self._generators)

    def apply(self, saved: tuple[Mapping[str, object], per_rank.Saved]) -> None:
        attributes.apply(self._owner, saved[0])
        per_rank.apply(self._generators, saved[1])


def accessors_of(
    name: str, value: object, capture: Callable[[object], object] = attributes.capture
) -> RankPart:
    """How to read the object's state, and how to change it in place.

    `capture` reads the attributes of an object that offers no other way.
    """
    if generator := per_rank.generators_among({name: value}).get(name):
        return generator
    for getter, setter in _METHODS:
        if hasattr(value, getter) and hasattr(value, setter):
            return Accessors(getattr(value, getter), getattr(value, setter))
    if isinstance(value, list | dict):
        return Accessors(value.copy, partial(attributes.refill, value))
    if hasattr(value, "__dict__") and not isinstance(value, type):
        return _Attributes(value, capture)
    raise TypeError(
        f"mirror cannot change {name}, a {type(value).__name__}, in place: put it in a dict, "
        f"or use {name} = broadcast_object({name})"
    )


def mirror_objects(objects: Mapping[str, object], root_rank: int, process_set: ProcessSet) -> None:
    """Copies the state of objects that hold no variables from the root. All ranks must call it."""
    if not objects:
        return
    parts = {name: accessors_of(name, value) for name, value in objects.items()}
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
