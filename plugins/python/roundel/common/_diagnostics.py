"""Statistics and the timeline."""

import os
from typing import Any

from roundel import _native
from roundel.common._types import StrPath


def stats() -> dict[str, Any]:
    """Reports what this rank's engine has done since `init()`. It is not a collective.

    Returns:
        Plain values that JSON can hold: the counts `operations`, `tensors`, `bytes` and `batches`;
        `operations_per_batch`; `seconds`; the same for each kind in `collectives`; and
        `seconds_waited` for each rank.

    Raises:
        ValueError: `init()` has not been called.
    """
    figures = _native.stats()
    by_kind = figures["collectives"].values()
    totals = {field: sum(kind[field] for kind in by_kind) for field in next(iter(by_kind))}
    fusion = totals["operations"] / totals["batches"] if totals["batches"] else 0.0
    return {**totals, "operations_per_batch": fusion, **figures}


def start_timeline(file_path: StrPath, mark_cycles: bool = False) -> None:
    """On rank 0, starts a Chrome trace of all ranks' operations. Elsewhere it does nothing.

    Args:
        file_path: The file to write.
        mark_cycles: Has no effect, since the engine has no cycle.

    Raises:
        ValueError: `init()` has not been called.
    """
    _native.start_timeline(os.fsencode(file_path))


def stop_timeline() -> None:
    """On rank 0, stops the trace, and returns when the file holds every finished operation."""
    _native.stop_timeline()
