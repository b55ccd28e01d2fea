"""Callbacks that combine an epoch's logs, at their position in the list of callbacks.

For a distributed optimizer, `fit` does that itself before any callback. These are for other models,
and for entries that earlier callbacks have added.
"""

from roundel.common._keras.fit.forwarding import Logs
from roundel.common._keras.fit.logs import combined
from roundel.common._keras.metrics import State, snapshot
from roundel.common._process_sets import ProcessSet, global_process_set
from roundel.keras._backends.active import backend
from roundel.keras._callback import Callback


class MetricAverageCallback(Callback):
    """Replaces each entry of an epoch's logs by its plain mean over the ranks that have it.

    Args:
        device: Has no effect.
    """

    def __init__(self, device: str = "") -> None:
        super().__init__()

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        logs = {} if logs is None else logs
        with backend.errors():
            logs.update(combined(logs, [], [], global_process_set))


class CombineMetricsCallback(Callback):
    """Replaces each metric in an epoch's logs by what one process would get on all the data.

    The ranks may have different amounts of data, and some may have none to validate on. An entry
    that comes from no metric gets its plain mean.

    Args:
        process_set: The ranks that take part.
    """

    def __init__(self, process_set: ProcessSet = global_process_set) -> None:
        super().__init__()
        self._process_set = process_set
        self._states: dict[str, list[State]] = {"": [], "val_": []}

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._states = {"": [], "val_": []}

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        # By the epoch's end, validation or another callback's evaluate() has reset the metrics.
        self._states[""] = snapshot(self.model.metrics)

    def on_test_end(self, logs: Logs | None = None) -> None:
        self._states["val_"] = snapshot(self.model.metrics)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        logs = {} if logs is None else logs
        validation = {name[4:]: value for name, value in logs.items() if name.startswith("val_")}
        training = {name: value for name, value in logs.items() if not name.startswith("val_")}
        for prefix, own in (("", training), ("val_", validation)):
            with backend.errors():
                totals = combined(own, self.model.metrics, self._states[prefix], self._process_set)
            logs.update({prefix + name: value for name, value in totals.items()})
