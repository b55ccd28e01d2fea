"""What the program has done to its pytrees, which cannot be changed or tagged in place."""

import collections
import json

import jax
import numpy as np

from roundel import _native
from roundel.common._gradients.totals import may_be_total
from roundel.common._lifecycle import before_shutdown
from roundel.common._process_sets import Ranks, place_in, registry
from roundel.jax._primitives import counter

_STALE = "the parameters after join(); write params = hvd.join(params)"


def _sizes(tree: object) -> set[int]:
    return set(map(np.size, jax.tree.leaves(tree)))


class History:
    def __init__(self) -> None:
        self.mirrors = 0
        """How often the program has broadcast."""
        self._counted: dict[int, int] = {}
        """For each optimizer of the whole job, its counter at the last join."""
        self._missed_steps = 0
        self._summed: dict[Ranks, set[int]] = collections.defaultdict(set)
        """The sizes of what the program's own allreduces have summed since the last update."""

    def note_sum(self, tree: object, ranks: Ranks) -> None:
        self._summed[ranks] |= _sizes(tree)

    def forget_sums(self, ranks: Ranks) -> None:
        self._summed.pop(ranks, None)

    def may_hold_totals(self, gradients: object, ranks: Ranks) -> bool:
        summed, sizes = self._summed.pop(ranks, set()), _sizes(gradients)
        return place_in(ranks)[1] > 1 and any(may_be_total(n, max(sizes), summed) for n in sizes)

    def follow(self, number: int) -> None:
        self._counted[number] = 0

    def note_mirror(self) -> None:
        self.mirrors += 1
        self._missed_steps = 0

    def note_join(self, last: int) -> int:
        """Gives the rank that has taken the most steps, and on a tie `last`, the last to join."""
        before, self._counted = self._counted, {n: counter(n).value for n in self._counted}
        own = sum(self._counted.values()) - sum(before.values())
        texts = _native.exchange(json.dumps(own).encode(), "roundel.steps", None)
        steps = {rank: int(text) for rank, text in texts.items()}
        self._missed_steps += max(steps.values()) - own
        return max(steps, key=lambda rank: (steps[rank], rank == last))

    def keep_for_exit(self) -> None:
        if _native.is_initialized():
            missed = np.full(1, self._missed_steps, np.float64).__dlpack__()
            values = [(f"{registry.job} jax", _STALE, missed)] if self._counted else []
            _native.keep_for_exit("jax", _native.rank(), values)


history = History()
before_shutdown(history.keep_for_exit)
