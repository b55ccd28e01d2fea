"""Copies variables from one rank to the others, and checks that they have stayed the same."""

from collections.abc import Iterable, Iterator

import tensorflow as tf

from roundel.common._keras._types import Optimizers, VariableSource
from roundel.common._keras.mirror import mirror_all, mirror_variables, state_of, verify_variables
from roundel.common._keras.variables import (
    chosen_optimizers,
    mirrored_variables,
    optimizer_variables,
)
from roundel.common._ops import Request
from roundel.common._process_sets import ProcessSet, Ranks, global_process_set, ranks_of
from roundel.common._variables import holds_variables, variables_of
from roundel.tensorflow._compat import AutoTrackable
from roundel.tensorflow._drift.registry import guard_of, note_broadcast
from roundel.tensorflow._errors import as_op_errors
from roundel.tensorflow._graph.control_flow import in_v1_graph
from roundel.tensorflow._ops.checksums import assert_mirrored, checksum
from roundel.tensorflow._ops.dispatch import run, scoped
from roundel.tensorflow._sync_batch_norm import share_names
from roundel.tensorflow._types import Variable


def broadcast_(
    variables: Iterable[Variable],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Variable]:
    """Overwrites the variables with the root's. On an error, none is changed.

    Args:
        variables: The variables, in the same order on all ranks.
        root_rank: The rank to copy from, numbered within the whole job.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        process_set: The ranks that take part.

    Returns:
        The variables, or in a v1 graph their assignments.

    Raises:
        tf.errors.InvalidArgumentError: An argument is invalid.
        tf.errors.FailedPreconditionError: The ranks disagree.
        tf.errors.UnknownError: A rank has failed.
    """
    variables = mirrored_variables(variables)
    request = Request("broadcast", scoped(name, False), ranks_of(process_set), root=root_rank)
    # A GPU may have no room for a second copy of all the variables.
    pairs = zip(variables, run(request, variables, on_host=True), strict=True)
    assigned = [variable.assign(value) for variable, value in pairs]
    with as_op_errors():
        note_broadcast(variables, request.ranks)
        if tf.executing_eagerly():
            share_names(variables, root_rank, process_set)
    return assigned if in_v1_graph() else variables


def overwrite(variables: list[Variable], root_rank: int, process_set: ProcessSet) -> list[Variable]:
    return broadcast_(variables, root_rank, None, process_set)


def broadcast_variables(
    variables: Iterable[Variable],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> tf.Operation | None:
    """Overwrites the variables with the root's.

    Outside a graph it also copies the vocabularies and statistics of the variables' layers.

    Args:
        variables: The variables, in the same order on all ranks.
        root_rank: The rank to copy from, numbered within the whole job.
        process_set: The ranks that take part.
        inplace: Has no effect.

    Returns:
        In a graph, one op that does so.

    Raises:
        tf.errors.InvalidArgumentError: An argument is invalid.
        tf.errors.FailedPreconditionError: The ranks disagree.
        tf.errors.UnknownError: A rank has failed.
    """
    if tf.executing_eagerly():
        with as_op_errors():
            mirror_variables(overwrite, variables, root_rank, process_set)
        return None
    assigned = broadcast_(variables, root_rank, None, process_set)
    # A function orders its assignments by itself.
    return tf.group(assigned) if in_v1_graph() else tf.no_op()


def broadcast_global_variables(root_rank: int) -> tf.Operation:
    """Overwrites a v1 graph's global variables with the root's.

    Args:
        root_rank: The rank to copy from, numbered within the whole job.

    Returns:
        The op that does so.

    Raises:
        RuntimeError: The call is not in a v1 graph.
    """
    if not in_v1_graph():
        raise RuntimeError(
            "there are no global variables outside a v1 graph: use mirror(model, optimizer)"
        )
    return broadcast_variables(tf.compat.v1.global_variables(), root_rank)


class BroadcastGlobalVariablesHook(tf.compat.v1.train.SessionRunHook):
    """Broadcasts the global variables once a session has initialised or restored them.

    Args:
        root_rank: The rank to copy from, numbered within the whole job.
        device: Has no effect.
    """

    def __init__(self, root_rank: int, device: str = "") -> None:
        self.root_rank = root_rank
        self._op: tf.Operation | None = None

    def begin(self) -> None:
        """Adds the broadcast to the graph."""
        self._op = broadcast_global_variables(self.root_rank)

    def after_create_session(
        self, session: tf.compat.v1.Session, coord: tf.train.Coordinator
    ) -> None:
        """Runs the broadcast.

        Args:
            session: The new session.
            coord: Has no effect.
        """
        session.run(self._op)


def _note_optimizers(model: VariableSource, optimizer: Optimizers, ranks: Ranks) -> None:
    if (guard := guard_of(variables_of(model), ranks)) is not None:
        guard.adopt([], chosen_optimizers(model, optimizer))


def _tracked(name: str, value: object, seen: set[int]) -> Iterator[tuple[str, object]]:
    """Yields the variables, modules and optimizers in a checkpoint, but not its iterators.

    Those differ between ranks by design.
    """
    if id(value) in seen:
        return
    seen.add(id(value))
    if hasattr(value, "apply_gradients") or (holds_variables(value) and hasattr(value, "name")):
        yield name, value
        return
    if isinstance(value, tf.train.Checkpoint):
        # Reading it creates it on the ranks that have not loaded a checkpoint.
        yield f"{name}.save_counter", value.save_counter
    for key, child in tf.train.TrackableView.children(value).items():
        yield from _tracked(f"{name}.{key}", child, seen)


def _unpacked(objects: dict[str, object]) -> dict[str, object]:
    found: dict[str, object] = {}
    for name, given in objects.items():
        value = given.checkpoint if isinstance(given, tf.train.CheckpointManager) else given
        if not isinstance(value, tf.train.Checkpoint):
            found[name] = value
        if isinstance(value, AutoTrackable):
            found.update(_tracked(name, value, set()))
    return found


def mirror(
    model: VariableSource,
    optimizer: Optimizers = None,
    root_rank: int = 0,
    process_set: ProcessSet = global_process_set,
    **objects: object,
) -> tf.Operation | None:
    """Gives every rank the root's variables, vocabularies and optimizer state.

    Args:
        model: A Keras model, a tf.Module, or variables.
        optimizer: One, or a list. Without it, the model's own are mirrored.
        root_rank: The rank to copy from, numbered within the whole job.
        process_set: The ranks that take part.
        **objects: More to mirror in place, such as other models, checkpoints, callbacks, dicts, and
            anything with a `state_dict`. In a graph they must hold variables.

    Returns:
        In a v1 graph, the op.

    Raises:
        ValueError: The model is not built.
        TypeError: An object cannot be changed in place.
        tf.errors.FailedPreconditionError: The ranks' variables differ in number, shape or dtype.
    """
    objects = _unpacked(objects)
    if tf.executing_eagerly():
        with as_op_errors():
            mirror_all(overwrite, model, optimizer, root_rank, process_set, objects)
        _note_optimizers(model, optimizer, ranks_of(process_set))
        return None
    variables = state_of(model, optimizer, ranks_of(process_set), False)
    for _, value in sorted(objects.items()):
        is_optimizer = hasattr(value, "apply_gradients")
        variables += (
            optimizer_variables(value) if is_optimizer else state_of(value, None, (), False)
        )
    return broadcast_variables(variables, root_rank, process_set)


def verify_mirrored(
    model: VariableSource, *, buffers: bool = False, process_set: ProcessSet = global_process_set
) -> tf.Operation | None:
    """Checks that all ranks' variables hold the same bits.

    Args:
        model: A Keras model, a tf.Module, or variables.
        buffers: Whether to compare non-trainable variables too. Those of a plain BatchNormalization
            differ by design.
        process_set: The ranks that take part.

    Returns:
        In a v1 graph, the op.

    Raises:
        tf.errors.FailedPreconditionError: They differ. It is raised on all ranks, and names the
            variables and ranks. In a graph that is not compiled it is an InvalidArgumentError.
    """
    variables, ranks = mirrored_variables(model, buffers), ranks_of(process_set)
    if not tf.executing_eagerly():
        return assert_mirrored(variables, ranks)
    with as_op_errors():
        verify_variables(variables, lambda v: f"{v.shape} {int(checksum(v))}", ranks)
    return None
