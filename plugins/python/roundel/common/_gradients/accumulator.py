"""Adds up the gradients of the backward passes of one step, for backward_passes_per_step."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from roundel.common._policy import Policy
from roundel.common._variables import key_of, name_of

if TYPE_CHECKING:
    from keras import Variable

    from roundel.common._keras._types import Gradient, Tensor

_CHANGED = (
    "the variables have changed between the passes of one backward_passes_per_step: give the same "
    "ones each time, with None for those that have no gradient"
)


class RunningSum(Protocol):
    """A sum that starts at zero."""

    def add(self, value: Any) -> Any:
        """Gives the new sum."""

    def take(self) -> Any:
        """Gives the sum, and starts again."""


class _EagerSum:
    def __init__(self) -> None:
        self._sum: Any = None

    def add(self, value: Any) -> Any:
        # A copy, since the program may reuse a gradient's memory.
        self._sum = value * 1 if self._sum is None else self._sum + value
        return self._sum

    def take(self) -> Any:
        total, self._sum = self._sum, None
        return total


class _Sums:
    """The sums for one list of variables. It keeps those alive, so that their ids stay unique."""

    def __init__(self, variables: Sequence[Variable], passes: RunningSum) -> None:
        self.variables, self.passes = list(variables), passes
        self.by_position: dict[int, RunningSum] = {}
        self.used: set[int] = set()
        """The positions that have had a gradient in this step, or in any graph."""
        self.is_traced = False


class GradientAccumulator:
    """Adds up one optimizer's passes. A framework with graphs overrides the last four methods."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._sums: dict[tuple[int, ...], _Sums] = {}

    def add(self, gradients: Sequence[Gradient], variables: Sequence[Variable]) -> Tensor | bool:
        """Adds one pass's gradients. Returns true after the step's last pass: then call `take`."""
        key, passes = tuple(map(key_of, variables)), self._policy.passes
        if key not in self._sums:
            self._sums[key] = _Sums(variables, self.new_sum(None))
        sums = self._sums[key]
        others = [s for k, s in self._sums.items() if k != key and not set(k).isdisjoint(key)]
        checks = [self.require(s.passes.add(0) % passes < 1, _CHANGED) for s in others]
        given = {i: gradient for i, gradient in enumerate(gradients) if gradient is not None}
        for position in sorted(given.keys() - sums.used):
            self._begin(sums, position)
        sums.is_traced |= self.is_tracing()
        with self.after(checks):
            added = [sums.by_position[i].add(gradient) for i, gradient in given.items()]
        with self.after(checks, added):
            return sums.passes.add(1) % passes < 1  # In a v1 graph, == compares identities.

    def take(self, variables: Sequence[Variable]) -> list[Gradient]:
        """The step's gradients, with None for a variable that had none in any pass."""
        sums, divisor = self._sums[tuple(map(key_of, variables))], self._policy.accumulation_divisor
        totals = {i: sums.by_position[i].take() / divisor for i in sorted(sums.used)}
        if not sums.is_traced:
            sums.used.clear()
        return [totals.get(position) for position in range(len(variables))]

    def _begin(self, sums: _Sums, position: int) -> None:
        variable = sums.variables[position]
        if sums.is_traced:
            raise ValueError(
                f"{name_of(variable)!r} has a gradient now, but had none in a graph that ends the "
                "same backward_passes_per_step: pass unconnected_gradients='zero' to the tape"
            )
        if position not in sums.by_position:
            sums.by_position[position] = self.new_sum(variable)
        sums.used.add(position)

    def new_sum(self, variable: Variable | None) -> RunningSum:
        """Returns a sum for the variable's gradients, or a counter if it is None."""
        return _EagerSum()

    def is_tracing(self) -> bool:
        return False

    def after(self, *steps: object) -> contextlib.AbstractContextManager[object]:
        """Returns a context whose ops run after these."""
        return contextlib.nullcontext()

    def require(self, condition: Tensor | bool, message: str) -> object:
        if not condition:
            raise ValueError(message)
        return None
