"""Detects gradients that may already be summed over the ranks, which a Sum would count twice."""

import math
import weakref
from collections.abc import Iterator

REMEDY = (
    "Use op=Average, or reduce the gradients yourself for an optimizer that is not wrapped. If the "
    "allreduce was of metrics, reduce those one number at a time"
)

_MOST_METRICS = 16


class ReducedSizes:
    """The sizes, in elements, of what the program has reduced itself since the last step."""

    def __init__(self) -> None:
        self.all_time = 0.0
        """The sum of the sizes over all steps."""
        self._clear()
        _records.add(self)

    def _clear(self) -> None:
        self._sizes: set[float] = set()
        self._in_arrays = self._beyond_metrics = 0.0
        self.stepped: set[int] = set()
        """For a step of several calls: the variables stepped since the last reduction. The sizes
        still count for the others, until the next reduction begins a new step."""

    def note(self, size: float, is_gradient: bool = False) -> None:
        if self.stepped:
            self._clear()
        self.all_time += size
        self._sizes.add(size)
        self._in_arrays += size if size > 1 else 0
        self._beyond_metrics += size if is_gradient or size > _MOST_METRICS else 0

    def may_hold(self, size: float, largest: float) -> bool:
        """Whether a gradient of this size could come from the reduced tensors or their pieces.

        A small bias could fit in a few reduced numbers, such as a loss and a count. Such numbers
        count only if their size equals `size`, or if the optimizer's `largest` gradient fits too.
        """
        has_its_size = size in self._sizes and (size > 1 or largest == 1)
        return has_its_size or size <= self._beyond_metrics or largest <= self._in_arrays


_records: weakref.WeakSet[ReducedSizes] = weakref.WeakSet()


def _sizes_in(value: object) -> Iterator[int]:
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _sizes_in(item)
    elif hasattr(value, "__dlpack__"):
        yield math.prod(getattr(value, "shape", ()))


def note_everywhere(size: float, is_gradient: bool = False) -> None:
    for record in _records:
        record.note(size, is_gradient)


def note_gathered(value: object) -> None:
    """Notes the arrays in an object that all ranks have gathered, and may add up."""
    for size in _sizes_in(value) if _records else ():
        note_everywhere(size)
