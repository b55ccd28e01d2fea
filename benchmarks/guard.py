"""What the guard against drift adds to a transformer's step, between two checks.

usage: [KERAS_BACKEND=...] roundelrun -np 2 python benchmarks/guard.py {torch,tape,optax,fit}

That is far below the noise of a whole step. But it depends on the number of tensors and not on
their sizes, so a narrow model takes turns with and without the guard. The caches are emptied before
each of its steps, as the kernels of the wide model would empty them.
"""

import argparse
import contextlib
import statistics
import time
from unittest import mock

import numpy as np

from guard_loops import LOOPS, Loop
from roundel.common import _basics as hvd
from roundel.common._ops import barrier_among

NARROW, WIDE = 8, 256
ROUNDS, STEPS = 12, 8
LARGER_THAN_CACHES = np.zeros(64 << 20, np.uint8)


class Contender:
    def __init__(self, kind: type[Loop], width: int, is_guarded: bool) -> None:
        self._stubs = {} if is_guarded else kind.guard_stubs()
        with self._stubbed():
            self._loop = kind(width)

    def _stubbed(self) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        for name, stub in self._stubs.items():
            stack.enter_context(mock.patch(name, stub))
        return stack

    def median_step(self, steps: int) -> float:
        """In seconds."""
        starts, ends = [], []

        def between_steps() -> None:
            ends.append(time.perf_counter())
            np.add(LARGER_THAN_CACHES, 1, out=LARGER_THAN_CACHES)
            barrier_among(())
            starts.append(time.perf_counter())

        with self._stubbed():
            self._loop.train(steps, between_steps)
        return float(np.median(np.subtract(ends[1:], starts[:-1])))


def added_time(kind: type[Loop]) -> float:
    guarded, bare = Contender(kind, NARROW, True), Contender(kind, NARROW, False)
    rounds = [guarded.median_step(STEPS) - bare.median_step(STEPS) for _ in range(ROUNDS)]
    return statistics.median(rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loop", choices=LOOPS)
    parser.add_argument("--pairs", type=int, default=5, help="how many pairs of narrow models")
    arguments = parser.parse_args()
    name = arguments.loop
    hvd.init()
    whole = Contender(LOOPS[name], WIDE, True).median_step(4 * STEPS)
    # Two copies of one model differ a little in speed, so one pair is not enough.
    added = [added_time(LOOPS[name]) for _ in range(arguments.pairs)]
    median = statistics.median(added)
    if hvd.rank() == 0:
        print(
            f"{name}: the guard adds {median * 1e3:.2f} ms ({min(added) * 1e3:.2f} to "
            f"{max(added) * 1e3:.2f}) to a step of {whole * 1e3:.0f} ms: {median / whole:.2%}"
        )


if __name__ == "__main__":
    main()
