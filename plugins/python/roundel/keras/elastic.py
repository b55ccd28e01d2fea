"""Elastic training with `fit`. The callbacks may be listed in any order."""

from __future__ import annotations

from typing import TYPE_CHECKING

from roundel.common._elastic.run import run
from roundel.common._elastic.state import State
from roundel.common._keras.elastic import VariableState, unfinished_passes, with_own_optimizer
from roundel.common._keras.fit.forwarding import Logs
from roundel.common._keras.fit.progress import CommitsState, CountsBatches, CountsEpochs
from roundel.common._keras.variables import optimizers_of
from roundel.keras._backends.active import backend, hook_keras
from roundel.keras._callback import Callback

if TYPE_CHECKING:
    from keras import Model, Optimizer

__all__ = [
    "CommitStateCallback",
    "KerasState",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
    "run",
]


class KerasState(VariableState):
    """The elastic state of a model: its weights, optimizers and seeds, and the progress of `fit`.

    Args:
        model: The model. It must be built.
        optimizer: Without it, the state takes the model's.
        **kwargs: Further attributes, such as `epoch=0`.

    Raises:
        ValueError: A name is reserved, or a value hides an object that must be restored in place.
    """

    def __init__(self, model: Model, optimizer: Optimizer | None = None, **kwargs: object) -> None:
        hook_keras()
        held = with_own_optimizer(model, optimizer)
        super().__init__(backend.session(), backend.tables_of, **held, **kwargs)


def _counting(state: State, name: str) -> State:
    if name not in state._names:
        raise ValueError(f"this callback counts in the state's {name!r}: make it with {name}=0")
    return state


def _has_unapplied_gradients(model: Model) -> bool:
    return backend.session() is None and unfinished_passes(optimizers_of(model)) > 0


class CommitStateCallback(CommitsState, Callback):
    """Commits after a number of batches, and after each epoch.

    It commits just before the next batch, after all other callbacks have run. With
    `backward_passes_per_step` it waits for the next update.

    Args:
        state: The state that `run` was given.
        batches_per_commit: How many batches a failure may lose.

    Raises:
        ValueError: `batches_per_commit` is not a positive integer.
    """

    def __init__(self, state: State, batches_per_commit: int = 1) -> None:
        super().__init__()
        if not isinstance(batches_per_commit, int) or batches_per_commit < 1:
            raise ValueError(f"batches_per_commit must be 1 or more, not {batches_per_commit!r}")
        self.state, self.batches_per_commit = state, batches_per_commit
        self._batches = 0

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self._batches += 1

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self._batches = self.batches_per_commit

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self._commit_if_due()

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._commit_if_due()

    def _commit_if_due(self) -> None:
        if self._batches >= self.batches_per_commit and not _has_unapplied_gradients(self.model):
            self._batches = 0
            self.state.commit()


class UpdateBatchStateCallback(CountsBatches, Callback):
    """Keeps in `state.batch` how many of the epoch's batches are done.

    Args:
        state: The state that `run` was given.

    Raises:
        ValueError: The state has no attribute `batch`.
    """

    def __init__(self, state: State) -> None:
        super().__init__()
        self.state = _counting(state, "batch")
        self._done = self._first = 0

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._done = self.state.batch

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self._first = batch

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self._done += batch + 1 - self._first  # With steps_per_execution there are several.
        self.state.batch = self._done

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self.state.batch = 0


class UpdateEpochStateCallback(CountsEpochs, Callback):
    """Keeps in `state.epoch` how many epochs are done.

    Args:
        state: The state that `run` was given.

    Raises:
        ValueError: The state has no attribute `epoch`.
    """

    def __init__(self, state: State) -> None:
        super().__init__()
        self.state = _counting(state, "epoch")

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self.state.epoch += 1
