"""Starts all ranks' `fit` from the same state."""

import warnings
from collections.abc import Iterable
from typing import Any

from roundel import _native
from roundel.common._keras.mirror import state_of
from roundel.common._keras.optimizer import attachment_of
from roundel.common._keras.variables import anchor_of
from roundel.common._objects import allgather_object
from roundel.keras._backend import backend
from roundel.keras._callback import Callback


class BroadcastGlobalVariablesCallback(Callback):
    """Copies the root's model and optimizer state before the first batch.

    If that batch makes new weights, as in a model that was not built, it does so again after it.
    """

    def __init__(
        self, root_rank: int, device: str = "", local_variables: Iterable[Any] | None = None
    ) -> None:
        super().__init__()
        self.root_rank = root_rank
        self._local = list(local_variables or ())
        self._weights_copied = 0
        self._is_first_batch = False

    def register_local_var(self, variable: Any) -> None:
        """Leaves this variable as it is on each rank."""
        self._local.append(variable)

    def on_train_begin(self, logs: Any = None) -> None:
        with backend.errors():
            is_built = self._build_like_root()
        if is_built:
            self._broadcast()
        self._weights_copied = len(self.model.weights) if is_built else 0
        self._is_first_batch = True

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if not self._is_first_batch:
            return
        self._is_first_batch = False
        self._warn_of_a_stale_step()
        # A model may count as built, and yet have layers that its first call builds.
        if self._weights_copied != len(self.model.weights):
            self._broadcast()

    def _warn_of_a_stale_step(self) -> None:
        attachment = attachment_of(self.model.optimizer)
        if attachment is not None and not attachment.has_been_called:
            warnings.warn(
                "the first batch has not used the DistributedOptimizer, so the ranks may be "
                "training apart. If you wrapped it after the model had trained, call compile() "
                "again",
                RuntimeWarning,
                stacklevel=2,
            )

    def _build_like_root(self) -> bool:
        """The root may have built its model by loading it. Gives whether all are built now."""
        config = self.model.get_build_config() if self.model.built else None
        configs = allgather_object(config, "roundel.build")
        if not 0 <= self.root_rank < len(configs):
            raise ValueError(
                f"root_rank {self.root_rank} is not among ranks 0 to {len(configs) - 1}"
            )
        if not self.model.built and configs[self.root_rank]:
            self.model.build_from_config(configs[self.root_rank])
        [unbuilt] = _native.maxima([int(not self.model.built)], "roundel.built", None)
        return not unbuilt

    def _broadcast(self) -> None:
        local = {id(anchor_of(variable)) for variable in self._local}
        with backend.errors():
            variables = [v for v in state_of(self.model, None, ()) if id(anchor_of(v)) not in local]
        backend.evaluate(backend.adapter.broadcast_variables(variables, self.root_rank))
