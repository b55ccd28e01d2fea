"""Combines the ranks' logs into what one process would log on all the data."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from roundel.common._keras.arrays import to_numpy
from roundel.common._keras.fit.forwarding import Logs
from roundel.common._keras.metrics import State, as_logs, results_of
from roundel.common._objects import allgather_object
from roundel.common._process_sets import ProcessSet

if TYPE_CHECKING:
    from keras import Metric


def _numeric(logs: Logs) -> Logs:
    return {
        name: to_numpy(value)
        for name, value in logs.items()
        if isinstance(value, numbers.Number) or hasattr(value, "dtype")
    }


def _is_number(value: object) -> bool:
    if isinstance(value, numbers.Real):
        return not isinstance(value, bool)
    is_scalar = hasattr(value, "dtype") and getattr(value, "shape", None) == ()
    return is_scalar and np.asarray(to_numpy(value)).dtype.kind in "fiu"


def means_of_differing(logs: Logs, process_set: ProcessSet) -> Logs:
    """Averages the numbers that differ between ranks or that some lack. All ranks must call it."""
    own = {name: float(to_numpy(value)) for name, value in logs.items() if _is_number(value)}
    gathered = allgather_object(own, "roundel.logs", process_set)
    means = {}
    for name in dict.fromkeys(name for theirs in gathered for name in theirs):
        values = [theirs[name] for theirs in gathered if name in theirs]
        if len(set(values)) > 1:
            means[name] = sum(values) / len(values)
        elif name not in logs:
            means[name] = values[0]
    return means


def combined(
    logs: Logs, metrics: Sequence[Metric], states: list[State], process_set: ProcessSet
) -> Logs:
    """Combines every numeric entry that any rank has. All ranks must call it.

    An entry is computed from the `states` of the metric with its name. If there is none, it is the
    plain mean over the ranks that have the entry.
    """
    gathered = allgather_object((_numeric(logs), states), "roundel.logs", process_set)
    entries = [theirs for theirs, _ in gathered]
    by_rank = [theirs for _, theirs in gathered]
    exact = as_logs(results_of(metrics, by_rank, process_set, only_updated=True))
    totals = {}
    for name in sorted(set().union(*entries)):
        values = [theirs[name] for theirs in entries if name in theirs]
        total = np.asarray(exact[name] if name in exact else np.mean(values, axis=0))
        totals[name] = total.item() if total.ndim == 0 else total
    return totals
