"""What the program has done to its pytrees, which cannot be changed or tagged in place."""

import weakref
from collections.abc import Sequence

import jax
import numpy as np

from roundel import _native
from roundel.common._exchange import exchange_json
from roundel.common._lifecycle import before_shutdown
from roundel.common._process_sets import Ranks, registry
from roundel.common._totals import ReducedSizes
from roundel.jax._compat import is_differentiated
from roundel.jax._order import is_staging
from roundel.jax._primitives import counter
from roundel.jax._types import PyTree

_STALE = "the parameters after join(); write params = hvd.join(params)"

_own_sums: "weakref.WeakSet[OwnSums]" = weakref.WeakSet()


class OwnSums:
    """What the program has summed itself since one optimizer's last update."""

    def __init__(self, ranks: Ranks, number: int) -> None:
        self._ranks, self._number = ranks, number
        self._steps, self._sizes = 0, ReducedSizes()
        _own_sums.add(self)

    def note(self, leaves: Sequence[PyTree], ranks: Ranks) -> None:
        # Compiled updates run without Python. An eager collective has waited for them.
        if not is_staging() and (steps := counter(self._number).value) != self._steps:
            self._steps, self._sizes = steps, ReducedSizes()
        for leaf in leaves if ranks == self._ranks else ():
            self._sizes.note(np.size(leaf))

    def may_hold(self, gradients: PyTree) -> bool:
        """Whether any gradient may have been summed already. Also resets the record of sums."""
        summed, self._sizes = self._sizes, ReducedSizes()
        sizes = [size for size in map(np.size, jax.tree.leaves(gradients)) if size]
        largest = max(sizes, default=0)
        return any(summed.may_hold(size, largest) for size in sizes)


def note_sums(leaves: Sequence[PyTree], ranks: Ranks) -> None:
    """Records leaves that the program has summed. Call it after the collective.

    Values that are being differentiated are skipped, since they are not gradients.
    """
    for own in _own_sums:
        own.note([leaf for leaf in leaves if not is_differentiated(leaf)], ranks)


class History:
    def __init__(self) -> None:
        self.mirrors = 0
        """How often the program has broadcast."""
        self._counted: dict[int, int] = {}
        """For each optimizer of the whole job, its counter at the last join."""
        self._missed_steps = 0

    def follow(self, number: int) -> None:
        self._counted[number] = 0

    def note_mirror(self) -> None:
        self.mirrors += 1
        self._missed_steps = 0

    def note_join(self, last: int) -> int:
        """Returns the rank with the most steps. A tie goes to `last`, the last rank to join."""
        before, self._counted = self._counted, {n: counter(n).value for n in self._counted}
        own = sum(self._counted.values()) - sum(before.values())
        steps = exchange_json(own, "roundel.steps")
        self._missed_steps += max(steps.values()) - own
        return max(steps, key=lambda rank: (steps[rank], rank == last))

    def keep_for_exit(self) -> None:
        if _native.is_initialized():
            missed = np.full(1, self._missed_steps, np.float64).__dlpack__()
            values = [(f"{registry.job} jax", _STALE, missed)] if self._counted else []
            _native.keep_for_exit("jax", _native.rank(), values)


history = History()
before_shutdown(history.keep_for_exit)
