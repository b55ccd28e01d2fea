"""The part of a scheduler's state that means the same in another process."""

import numbers
from collections.abc import Mapping
from typing import Any


def _is_plain(value: object) -> bool:
    if isinstance(value, Mapping):
        return all(map(_is_plain, value.values()))
    if isinstance(value, list | tuple | set):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, numbers.Number | str) or hasattr(value, "dtype")


def plain_entries(state: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in state.items() if _is_plain(value)}


class PlainState:
    """A scheduler's `state_dict` has all its attributes, and those may be an inner scheduler or an
    open log. Each rank keeps its own of those. Inner schedulers are copied by themselves."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def state_dict(self) -> object:
        state = self._scheduler.state_dict()
        return plain_entries(state) if isinstance(state, Mapping) else state

    def load_state_dict(self, state: Any) -> None:
        own = self._scheduler.state_dict()
        self._scheduler.load_state_dict({**own, **state} if isinstance(own, Mapping) else state)
