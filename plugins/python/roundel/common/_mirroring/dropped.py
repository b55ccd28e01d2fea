"""Lets a join copy a model whose optimizer, and so its guard, is gone on some ranks.

A model must not keep its optimizer alive, or `del optimizer` would not free the optimizer's state.
"""

import gc
import json
import weakref
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

from roundel import _native
from roundel.common._process_sets import Ranks, members_of
from roundel.common.exceptions import HorovodInternalError

T = TypeVar("T")


def ranks_ahead(steps: Mapping[int, int]) -> list[int]:
    """Returns the ranks that took the most steps, in order. A join copies from the first."""
    most = max(steps.values())
    return sorted(rank for rank, count in steps.items() if count == most)


class TrainedParts(Generic[T]):
    """Weak references to what an optimizer has trained, by names that all ranks share.

    `copy` takes the parts that are left, the root and the ranks. It must not refer to the guard.
    """

    def __init__(
        self, parts: Mapping[str, T], copy: Callable[[dict[str, T], int, Ranks], None]
    ) -> None:
        self._parts, self._copy = weakref.WeakValueDictionary(parts), copy
        self._is_known = bool(parts)
        """False if this rank has taken no step, and so has not learnt what is trained."""

    def catch_up(self, steps: Mapping[int, int], ranks: Ranks) -> None:
        """Copies the parts that the program still has, given each rank's steps. All call it."""
        gc.collect()  # The outcome must not depend on when the collector last ran on each rank.
        parts = dict(self._parts.items())
        own = json.dumps(sorted(parts)).encode() if parts or not self._is_known else b""
        names = _native.exchange(own, "roundel.guard", members_of(ranks))
        ahead = ranks_ahead(steps)
        if not any(names[rank] for rank in names.keys() - ahead):
            return  # No rank that is behind has kept anything.
        if len(set(names.values())) > 1:
            raise HorovodInternalError(
                "join() cannot copy the trained model, since the optimizer is gone and some ranks "
                "lack parts of the model: call join() before the optimizer goes out of scope"
            )
        self._copy(parts, ahead[0], ranks)
