"""Adds the calls on Keras's variables to an adapter that knows only its framework's tensors."""

import types
from collections.abc import Callable, Iterable
from typing import Any

from roundel.common._keras.metrics import combine_now
from roundel.common._keras.mirror import state_of, verify_variables
from roundel.common._keras.variables import variables_of
from roundel.common._process_sets import ProcessSet, global_process_set, ranks_of


def extended(
    adapter: types.ModuleType,
    overwrite: Callable[[list[Any], int, ProcessSet], None],
    checksum: Callable[[Any], object],
) -> Any:
    def broadcast_variables(
        variables: Iterable[Any], root_rank: int, process_set: ProcessSet = global_process_set
    ) -> None:
        """Overwrites the variables with those of the root: all of them, or on an error none."""
        overwrite(variables_of(variables), root_rank, process_set)

    def broadcast_global_variables(root_rank: int) -> None:
        raise RuntimeError("this back end has no global variables: use mirror(model)")

    def mirror(
        model: Any,
        optimizer: Any = None,
        root_rank: int = 0,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        """Gives every rank the root's variables and optimizer state."""
        overwrite(state_of(model, optimizer, ranks_of(process_set)), root_rank, process_set)

    def verify_mirrored(
        model: Any, *, buffers: bool = False, process_set: ProcessSet = global_process_set
    ) -> None:
        """Raises on all ranks, naming variables and ranks, unless all hold the same bits."""
        verify_variables(variables_of(model, buffers), checksum, ranks_of(process_set))

    def combine_metrics(metrics: Any, process_set: ProcessSet = global_process_set) -> Any:
        """The results that one process would have after all ranks' updates. No state changes."""
        return combine_now(metrics, process_set)

    added = (
        broadcast_variables,
        broadcast_global_variables,
        mirror,
        verify_mirrored,
        combine_metrics,
    )
    own = {name: getattr(adapter, name) for name in adapter.__all__}
    return types.SimpleNamespace(**{**own, **{call.__name__: call for call in added}})
