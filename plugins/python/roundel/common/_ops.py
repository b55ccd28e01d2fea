"""The arguments and handles of collectives, which mean the same in every framework."""

from collections.abc import Iterable
from typing import Any, Final

from roundel import _native

Average: Final = 0
Sum: Final = 1
Min: Final = 3
Max: Final = 4
Product: Final = 5


class ProcessSet:
    """The ranks that take part in a collective. `global_process_set` is the only one."""

    process_set_id: Final = 0

    @property
    def ranks(self) -> list[int]:
        return list(range(self.size()))

    def size(self) -> int:
        return _native.size()

    def rank(self) -> int:
        return _native.rank()

    def included(self) -> bool:
        return True


global_process_set: Final = ProcessSet()


def check_process_set(process_set: object) -> None:
    if process_set is not global_process_set:
        raise ValueError(f"process_set must be global_process_set, not {process_set!r}")


def choose_op(average: bool | None, op: int | None) -> int:
    if average is None:
        return Average if op is None else op
    if op is not None:
        raise ValueError("give either op or the older average, not both")
    if average not in (True, False):
        raise ValueError(f"average must be True or False, not {average!r}; pass a name as name=")
    return Average if average else Sum


def poll(handle: int) -> bool:
    """Whether synchronize(handle) would return without waiting for another rank."""
    return _native.poll(handle)


def synchronize(handle: int) -> Any:
    """Waits for an asynchronous operation, and returns its output or raises its error.

    A handle can be used once; an unknown one gives None.
    """
    return _native.synchronize(handle)


def synchronize_all(handles: Iterable[int]) -> list[Any]:
    """Raises the first error only when all have ended, so that none is left in flight."""
    results, errors = [], []
    for handle in handles:
        try:
            results.append(_native.synchronize(handle))
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return results


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Returns once all ranks have called it."""
    check_process_set(process_set)
    _native.synchronize(_native.barrier())
