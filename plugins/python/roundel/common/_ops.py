"""The arguments and handles of collectives, which mean the same in every framework."""

from collections.abc import Iterable, Sequence
from typing import Any, Final, NamedTuple

from roundel import _native
from roundel.common._process_sets import Ranks, members_of
from roundel.common._types import Capsule, Function

Average: Final = 0
"""The `op` that takes the mean over the ranks. It is the default."""
Sum: Final = 1
"""The `op` that adds the ranks' values."""
Adasum: Final = 2
"""The `op` that adds orthogonal tensors, and averages parallel ones."""
Min: Final = 3
"""The `op` that takes each element's smallest value."""
Max: Final = 4
"""The `op` that takes each element's largest value."""
Product: Final = 5
"""The `op` that multiplies the ranks' values."""

# The engine's codes for compressions.
UNCOMPRESSED: Final = 0
AS_FLOAT16: Final = 1
AS_BFLOAT16: Final = 2

REDUCTIONS: Final = ("allreduce", "reducescatter")


class Request(NamedTuple):
    """The arguments of a collective, apart from its tensors."""

    kind: str
    name: str | None
    ranks: Ranks
    op: int = Sum
    prescale: float = 1.0
    postscale: float = 1.0
    compression: int = UNCOMPRESSED
    root: int = 0


def submit(
    request: Request,
    inputs: Capsule | list[Capsule],
    outputs: Capsule | list[Capsule] | None,
    result: object,
    finish: Function | None,
    splits: Sequence[int] = (),
) -> int:
    """Starts the collective, and returns its handle. See native/handles.hpp for the arguments."""
    kind, name, ranks, op, prescale, postscale, compression, root = request
    common = (inputs, outputs, name, members_of(ranks), result, finish)
    if kind == "allreduce":
        return _native.allreduce(*common, op, prescale, postscale, compression)
    if kind == "reducescatter":
        return _native.reducescatter(*common, op, prescale, postscale, compression)
    if kind == "broadcast":
        return _native.broadcast(*common, root)
    if kind == "allgather":
        return _native.allgather(*common)
    assert kind == "alltoall", kind
    return _native.alltoall(*common, splits)


def choose_op(average: bool | None, op: int | None) -> int:
    if average is None:
        return Average if op is None else op
    if op is not None:
        raise ValueError("give either op or the older average, not both")
    # Refuse integers: Sum is 1 and Average is 0, so as `average` each would mean the other.
    if type(average) is int or average not in (True, False):
        raise ValueError(
            f"average must be True or False, not {average!r}; pass a name as name=, an op as op="
        )
    return Average if average else Sum


def synchronize_all(handles: Iterable[int]) -> list[Any]:
    """Waits for all handles, and only then raises the first error, so that none stays pending."""
    results, errors = [], []
    for handle in handles:
        try:
            results.append(_native.synchronize(handle))
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return results


def barrier_among(ranks: Ranks) -> None:
    _native.synchronize(_native.barrier(None, members_of(ranks)))
