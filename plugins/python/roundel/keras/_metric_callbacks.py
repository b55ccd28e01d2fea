"""Make an epoch's logs those of all ranks. List them before the callbacks that read the logs."""

import numbers
from typing import Any

import numpy as np

from roundel.common._keras.arrays import to_numpy
from roundel.common._keras.metrics import State, as_logs, combine, snapshot
from roundel.common._objects import allgather_object
from roundel.common._process_sets import ProcessSet, global_process_set
from roundel.keras._backend import backend
from roundel.keras._callback import Callback

Logs = dict[str, Any] | None


def _average(logs: dict[str, Any], process_set: ProcessSet) -> None:
    numeric = {
        name: to_numpy(value)
        for name, value in logs.items()
        if isinstance(value, numbers.Number) or hasattr(value, "dtype")
    }
    with backend.errors():
        by_rank = allgather_object(numeric, "roundel.logs", process_set)
    for name in sorted(set().union(*by_rank)):
        mean = np.mean([theirs[name] for theirs in by_rank if name in theirs], axis=0)
        logs[name] = mean.item() if mean.ndim == 0 else mean


class MetricAverageCallback(Callback):
    """Replaces each entry by its plain mean over the ranks that have it."""

    def __init__(self, device: str = "") -> None:
        super().__init__()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        _average({} if logs is None else logs, global_process_set)


class CombineMetricsCallback(Callback):
    """Replaces each metric by what one process would have on all ranks' data.

    The ranks may have different amounts of data, and some may have none to validate on. An entry
    that comes from no metric gets its plain mean.
    """

    def __init__(self, process_set: ProcessSet = global_process_set) -> None:
        super().__init__()
        self._process_set = process_set
        self._states: dict[str, list[State]] = {"": [], "val_": []}

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._states = {"": [], "val_": []}

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        # By the epoch's end, validation or another callback's evaluate() has reset the metrics.
        self._states[""] = snapshot(self.model.metrics)

    def on_test_end(self, logs: Logs = None) -> None:
        self._states["val_"] = snapshot(self.model.metrics)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        logs = {} if logs is None else logs
        _average(logs, self._process_set)
        for prefix, states in self._states.items():
            with backend.errors():
                results = combine(self.model.metrics, states, self._process_set, only_updated=True)
            logs.update({prefix + name: value for name, value in as_logs(results).items()})
