"""Combines metrics from their state, which gives one process's result on all the data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from roundel.common._keras._types import Metrics
from roundel.common._keras.arrays import to_numpy
from roundel.common._keras.custom_metrics import classify, combination_of
from roundel.common._objects import allgather_object
from roundel.common._process_sets import ProcessSet
from roundel.common._variables import anchor_of
from roundel.common.exceptions import HorovodInternalError

if TYPE_CHECKING:
    from keras import Metric, Variable


class State(NamedTuple):
    kind: str
    name: str
    values: list[np.ndarray]
    """Empty for a metric that has not been built."""


def metrics_in(given: Metrics) -> list[Metric]:
    if hasattr(given, "update_state"):
        return [given]
    items = given.values() if isinstance(given, Mapping) else getattr(given, "metrics", given)
    metrics = list(items) if hasattr(items, "__iter__") else [items]
    for metric in metrics:
        if not hasattr(metric, "update_state"):
            raise ValueError(f"a metric, several or a model are needed, not {metric!r}")
    return metrics


def shaped_like(given: Metrics, results: Sequence[tuple[str, object]]) -> object:
    """Arranges the (name, value) pairs in the same container as the metrics were given in."""
    values = [value for _, value in results]
    if hasattr(given, "update_state"):
        return values[0]
    if isinstance(given, Mapping):
        return dict(zip(given, values, strict=True))
    return as_logs(results) if hasattr(given, "metrics") else values


def as_logs(results: Sequence[tuple[str, object]]) -> dict[str, object]:
    logs: dict[str, object] = {}
    for name, value in results:
        if value is not None:
            logs.update(value if isinstance(value, dict) else {name: value})
    return logs


def aggregation_of(variable: Variable) -> str:
    """Returns 'sum', 'mean' or 'only_first_replica'."""
    if hasattr(anchor_of(variable), "_roundel_on_read"):  # MirroredStrategy gives it the total.
        return "only_first_replica"
    given = getattr(variable, "aggregation", "sum")
    name = str(getattr(given, "name", given)).lower()
    return name if name in ("mean", "only_first_replica") else "sum"


def snapshot(metrics: Sequence[Metric]) -> list[State]:
    return [State(type(m).__name__, m.name, [to_numpy(v) for v in m.variables]) for m in metrics]


def _aligned(by_rank: list[list[State]]) -> list[list[State | None]]:
    """Returns a row of all ranks' states for each metric.

    A model that has not run yet lacks some metrics, so its states are matched by name.
    """
    fullest = max(by_rank, key=len)
    columns: list[Sequence[State | None]] = []
    for states in by_rank:
        by_name = {state.name: state for state in states}
        if [state.kind for state in states] == [state.kind for state in fullest]:
            columns.append(states)
        elif len(states) < len(fullest) and by_name.keys() <= {state.name for state in fullest}:
            columns.append([by_name.get(state.name) for state in fullest])
        else:
            names = [[state.name for state in states] for states in by_rank]
            raise HorovodInternalError(f"Mismatched metrics: the ranks have {names}")
    rows = [list(row) for row in zip(*columns, strict=True)]
    for row in rows:
        shapes = [[value.shape for value in s.values] for s in row if s and s.values]
        if any(theirs != shapes[0] for theirs in shapes):
            name = next(state.name for state in row if state)
            raise HorovodInternalError(f"Mismatched metric {name!r}: its states are {shapes}")
    return rows


def total_of(variable: Variable, parts: Sequence[np.ndarray]) -> np.ndarray:
    aggregation, dtype = aggregation_of(variable), parts[0].dtype
    if aggregation == "only_first_replica":
        return parts[0]
    if aggregation == "sum":
        aggregation = combination_of(variable)
    if aggregation in ("max", "min"):
        return np.asarray((np.max if aggregation == "max" else np.min)(parts, axis=0))
    total = np.sum(parts, axis=0, dtype=np.float64 if dtype.kind in "fV" else dtype)
    return np.asarray(total / len(parts) if aggregation == "mean" else total).astype(dtype)


def _plain(result: object) -> object:
    if isinstance(result, dict):
        return {name: _plain(value) for name, value in result.items()}
    array = to_numpy(result)
    return array.item() if array.ndim == 0 else array


def _result_on(metric: Metric, states: list[list[np.ndarray]]) -> object:
    variables = list(metric.variables)
    own = [to_numpy(variable) for variable in variables]
    try:
        for variable, parts in zip(variables, zip(*states, strict=True), strict=True):
            variable.assign(total_of(variable, parts))
        return _plain(metric.result())
    finally:
        for variable, value in zip(variables, own, strict=True):
            variable.assign(value)


def results_of(
    metrics: Sequence[Metric],
    by_rank: list[list[State]],
    process_set: ProcessSet,
    only_updated: bool = False,
) -> list[tuple[str, object]]:
    """Returns each metric's name and combined result. That is None if no rank has state."""
    rows = _aligned(by_rank)
    names = [next(state.name for state in row if state) for row in rows]
    by_name = {metric.name: metric for metric in metrics}
    local = metrics if len(metrics) == len(rows) else [by_name.get(name) for name in names]
    results = []
    for metric, row in zip(local, rows, strict=True):
        states = [state.values for state in row if state and state.values]
        if only_updated and not any(value.any() for values in states for value in values):
            states = []
        usable = metric is not None and states and len(metric.variables) == len(states[0])
        results.append(_result_on(metric, states) if usable else None)
    # A rank whose metric has seen no data may lack the variables to compute it with.
    if not all(state and state.values for row in rows for state in row):
        theirs = allgather_object(results, "roundel.metrics", process_set)
        results = [
            next((r for r in row if r is not None), None) for row in zip(*theirs, strict=True)
        ]
    return [
        (name if metric is None else metric.name, result)
        for name, metric, result in zip(names, local, results, strict=True)
    ]


def combine_now(given: Metrics, process_set: ProcessSet) -> object:
    metrics = metrics_in(given)
    if hasattr(given, "compute_metrics"):
        classify(given)
    by_rank = allgather_object(snapshot(metrics), "roundel.metrics", process_set)
    results = results_of(metrics, by_rank, process_set)
    if len(results) != len(metrics) and not hasattr(given, "metrics"):
        raise HorovodInternalError(
            f"Mismatched metrics: this rank has {len(metrics)}, and another {len(results)}"
        )
    return shaped_like(given, results)
