"""Elastic training with `fit`. The callbacks may be listed in any order."""

import warnings
from typing import Any

from roundel.common._elastic.run import run
from roundel.common._elastic.state import State
from roundel.common._keras.elastic import VariableState, with_own_optimizer
from roundel.keras._backend import backend
from roundel.keras._callback import Callback

__all__ = [
    "CommitStateCallback",
    "KerasState",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
    "run",
]


class KerasState(VariableState):
    """Without `optimizer` it takes the model's."""

    def __init__(self, model: Any, optimizer: Any = None, **kwargs: Any) -> None:
        held = with_own_optimizer(model, optimizer)
        super().__init__(backend.session(), backend.tables_of, **held, **kwargs)


def _counting(state: State, name: str) -> Any:
    if name not in state._names:
        raise ValueError(f"this callback counts in the state's {name!r}: make it with {name}=0")
    return state


class CommitStateCallback(Callback):
    """Commits after so many batches, and after each epoch.

    It does so just before the next batch, when all other callbacks have had their turn.
    """

    def __init__(self, state: State, batches_per_commit: int = 1) -> None:
        super().__init__()
        if not isinstance(batches_per_commit, int) or batches_per_commit < 1:
            raise ValueError(f"batches_per_commit must be 1 or more, not {batches_per_commit!r}")
        self.state, self.batches_per_commit = state, batches_per_commit
        self._batches = 0

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._batches += 1

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._batches = self.batches_per_commit

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._commit_if_due()

    def on_train_end(self, logs: Any = None) -> None:
        self._commit_if_due()

    def _commit_if_due(self) -> None:
        # On JAX, asking for the model brings its variables up to date.
        if self._batches >= self.batches_per_commit and self.model is not None:
            self._batches = 0
            self.state.commit()


class UpdateBatchStateCallback(Callback):
    """Keeps in `state.batch` how many of the epoch's batches are done."""

    def __init__(self, state: State) -> None:
        super().__init__()
        self.state = _counting(state, "batch")
        self._skipped = 0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._skipped = self.state.batch
        # Data that serve the later epochs too cannot have left out the start of this one.
        if self._skipped and (self.params or {}).get("epochs", 0) > epoch + 1:
            warnings.warn(
                f"{self._skipped} batches of this epoch were done before the reset, and this fit "
                "runs a whole epoch again. To see each sample once, call fit for one epoch at a "
                "time, on data that skip `state.batch` batches",
                RuntimeWarning,
                stacklevel=1,
            )

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.state.batch = self._skipped + batch + 1

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.state.batch = 0


class UpdateEpochStateCallback(Callback):
    """Keeps in `state.epoch` how many epochs are done."""

    def __init__(self, state: State) -> None:
        super().__init__()
        self.state = _counting(state, "epoch")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.state.epoch += 1
