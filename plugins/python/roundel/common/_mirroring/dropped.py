"""Lets a join copy a model even if some ranks have freed its optimizer and guard.

A model must not keep its optimizer alive, or `del optimizer` would not free the optimizer's state.
"""

import gc
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

from roundel.common._exchange import exchange_json
from roundel.common._process_sets import Ranks
from roundel.common.exceptions import HorovodInternalError

T = TypeVar("T")
Reference = Callable[[], T | None]

PARTS_ARE_GONE = (
    "join() cannot copy the trained model, since some ranks have freed parts of it: call join() "
    "before the optimizer goes out of scope, and while all ranks have the model"
)


def ranks_ahead(steps: Mapping[int, int]) -> list[int]:
    """Returns the ranks that took the most steps, in order. A join copies from the first."""
    most = max(steps.values())
    return sorted(rank for rank, count in steps.items() if count == most)


class TrainedParts(Generic[T]):
    """Weak references to what an optimizer has trained, by names that all ranks share.

    `copy` takes the parts that are left, the root and the ranks. It must not refer to the guard.
    """

    def __init__(
        self, parts: Mapping[str, Reference[T]], copy: Callable[[dict[str, T], int, Ranks], None]
    ) -> None:
        self._parts, self._copy = parts, copy

    def catch_up(self, steps: Mapping[int, int], ranks: Ranks) -> None:
        """Copies the parts that the program still has, given each rank's steps. All call it."""
        gc.collect()  # The outcome must not depend on when the collector last ran on each rank.
        parts = {name: part for name, weak in self._parts.items() if (part := weak()) is not None}
        # A rank that has taken no step may not have learnt what is trained.
        names = exchange_json(list(parts) if self._parts else None, "roundel.guard", ranks)
        ahead = ranks_ahead(steps)
        wanted = {name for rank in names.keys() - ahead for name in names[rank] or ()}
        if any(kept is None or not wanted.issubset(kept) for kept in names.values()):
            raise HorovodInternalError(PARTS_ARE_GONE)
        self._copy({name: parts[name] for name in sorted(wanted)}, ahead[0], ranks)
