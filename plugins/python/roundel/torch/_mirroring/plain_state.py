"""The part of a scheduler's state that means the same in another process."""

from collections.abc import Mapping
from typing import Any

import torch

from roundel.common._mirroring.attributes import fingerprints


class PlainState:
    """Wraps a scheduler, so that only the plain data in its `state_dict` is copied.

    That dict has all its attributes, which may include an open log or an inner scheduler. Each rank
    keeps its own of those. Inner schedulers are copied separately.
    """

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def state_dict(self) -> object:
        state = self._scheduler.state_dict()
        if not isinstance(state, Mapping):
            return state
        return {key: state[key] for key in fingerprints(state, (torch.Tensor,))}

    def load_state_dict(self, state: Any) -> None:
        own = self._scheduler.state_dict()
        self._scheduler.load_state_dict({**own, **state} if isinstance(own, Mapping) else state)
