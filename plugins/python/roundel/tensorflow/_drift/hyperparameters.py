"""Reads the numbers that steer optimizers, cheaply enough for each step."""

import itertools
import operator
from collections.abc import Iterable, Sequence

from roundel.common._keras.hyperparameters import holders_of, hyperparameters_of
from roundel.common._mirroring.hyperparameters import digest
from roundel.common._variables import anchor_of
from roundel.tensorflow._compat import is_eager_tensor
from roundel.tensorflow._graph.writes import last_write, now
from roundel.tensorflow._types import Optimizer, Tensor, Variable


def distinct(optimizers: Iterable[Optimizer | None]) -> list[Optimizer]:
    return list({id(each): each for each in optimizers if each is not None}.values())


def hyperparameters_by_name(optimizers: Sequence[Optimizer]) -> dict[str, Variable | float]:
    return {
        f"{name} of optimizer {index}" if index else name: value
        for index, optimizer in enumerate(optimizers)
        for name, value in hyperparameters_of(optimizer).items()
    }


def value_of(hyperparameter: Variable | float, may_wait: bool) -> float | None:
    """Returns the number, or None if it is in a v1 graph, or on a GPU that we may not wait for."""
    if isinstance(hyperparameter, int | float):
        return hyperparameter
    handle = anchor_of(hyperparameter)
    read_at, value = getattr(handle, "_roundel_value", (None, None))
    if not is_eager_tensor(handle) or not (may_wait or "CPU" in handle.device):
        return None
    if read_at != (written := last_write(handle)):
        array = hyperparameter.numpy()
        value = float(array) if array.ndim == 0 else None
        handle._roundel_value = written, value
    return value


class Digest:
    """The digest of some optimizers' hyperparameters.

    A step leaves the processor's caches cold, so each call of Python costs it a microsecond. The
    values are therefore read only after an attribute has been set or a variable written.
    """

    def __init__(self) -> None:
        self.value = 0
        self._attributes: list[Iterable[object]] = []
        self._seen: list[object] | None = None
        self._held: list[Variable | float] = []
        self._handles: list[Tensor] = []
        self._read_at = 0

    def update(self, optimizers: Sequence[Optimizer | None]) -> bool:
        """Returns whether the digest has changed."""
        found, seen = [*optimizers, *itertools.chain(*self._attributes)], self._seen
        if seen is None or len(found) != len(seen) or not all(map(operator.is_, found, seen)):
            self._find(optimizers)
        elif max(map(last_write, self._handles), default=0) < self._read_at:
            return False
        self._read_at = now()
        values = [value_of(held, False) for held in self._held]
        # Rounded, since a graph cannot repair a difference in the last digits and go on.
        rounded = [float(f"{value:.4g}") for value in values if value is not None]
        before, self.value = self.value, digest(rounded) % 2**31
        return self.value != before

    def _find(self, optimizers: Sequence[Optimizer | None]) -> None:
        each = distinct(optimizers)
        self._attributes = [d.values() for optimizer in each for d in holders_of(optimizer)]
        self._seen = [*optimizers, *itertools.chain(*self._attributes)]
        self._held = list(hyperparameters_by_name(each).values())
        self._handles = [anchor_of(held) for held in self._held if hasattr(held, "assign")]
