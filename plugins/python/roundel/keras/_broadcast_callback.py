"""The callback that chooses the rank from which all start."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from roundel.common._keras._compat import as_callback
from roundel.common._keras.fit.forwarding import Logs
from roundel.common._keras.fit.replicas import BroadcastSettings, mirror_model
from roundel.common._keras.variables import optimizers_of
from roundel.common._objects import allgather_object
from roundel.common._process_sets import ProcessSet, global_process_set
from roundel.keras._backends.active import backend, hook_keras
from roundel.keras._callback import Callback

if TYPE_CHECKING:
    from keras import Variable


@as_callback
class BroadcastGlobalVariablesCallback(BroadcastSettings, Callback):
    """Makes `fit` start from the root's model, and distributes its optimizer if need be.

    Args:
        root_rank: The rank whose weights and optimizer state all get.
        device: Has no effect.
        local_variables: The variables that each rank keeps and trains for itself.
        process_set: The ranks that use this callback.
    """

    def __init__(
        self,
        root_rank: int,
        device: str = "",
        local_variables: Iterable[Variable] | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        super().__init__()
        hook_keras()
        self.root_rank, self._process_set = root_rank, process_set
        self._local = list(local_variables or ())
        self._is_due = False

    def register_local_var(self, variable: Variable) -> None:
        """Lets each rank keep and train its own value of a variable.

        Args:
            variable: The variable.
        """
        self._local.append(variable)

    # These hooks mirror where `fit` does not: in a program's own loop, in a v1 graph, and for an
    # optimizer of another process set.
    def on_train_begin(self, logs: Logs | None = None) -> None:
        if self._is_done_by_fit:
            return
        with backend.errors():
            built = allgather_object(self.model.built, "roundel.built", self._process_set)
        self._is_due = not all(built)
        if all(built):
            self._broadcast()

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        if self._is_due:
            self._is_due = False
            self._broadcast()

    def _wants_train_batches(self) -> bool:
        return not self._is_done_by_fit

    def _broadcast(self) -> None:
        model, root, process_set = self.model, self.root_rank, self._process_set
        mirror_model(model, optimizers_of(model), self._local, root, process_set, backend.FIT)
