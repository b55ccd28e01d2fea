"""Copies variables from one rank to the others, and checks that they have stayed the same."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from roundel.common._keras.mirror import state_of, verify_variables
from roundel.common._keras.variables import mirrored_variables
from roundel.common._ops import Request
from roundel.common._process_sets import ProcessSet, global_process_set, ranks_of
from roundel.tensorflow._checksums import assert_mirrored, checksum
from roundel.tensorflow._errors import as_op_errors
from roundel.tensorflow._flow import in_v1_graph
from roundel.tensorflow._library import run, scoped


def broadcast_(
    variables: Iterable[Any],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Overwrites the variables with those of the root: all of them, or on an error none."""
    variables = mirrored_variables(variables)
    request = Request("broadcast", scoped(name, False), ranks_of(process_set), root=root_rank)
    pairs = zip(variables, run(request, variables), strict=True)
    assigned = [variable.assign(value) for variable, value in pairs]
    return assigned if in_v1_graph() else variables


def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> Any:
    """`broadcast_`, which in a graph gives one op. `inplace` has no effect."""
    assigned = broadcast_(variables, root_rank, None, process_set)
    # A function orders its assignments by itself, and when eager this gives None.
    return tf.group(assigned) if in_v1_graph() else tf.no_op()


def broadcast_global_variables(root_rank: int) -> Any:
    """The op that broadcasts a v1 graph's global variables."""
    if not in_v1_graph():
        raise RuntimeError(
            "there are no global variables outside a v1 graph: use mirror(model, optimizer)"
        )
    return broadcast_variables(tf.compat.v1.global_variables(), root_rank)


class BroadcastGlobalVariablesHook(tf.compat.v1.train.SessionRunHook):
    """Broadcasts the global variables once a session has initialised or restored them."""

    def __init__(self, root_rank: int, device: str = "") -> None:
        self.root_rank = root_rank
        self._op: Any = None

    def begin(self) -> None:
        self._op = broadcast_global_variables(self.root_rank)

    def after_create_session(self, session: Any, coord: Any) -> None:
        session.run(self._op)


def mirror(
    model: Any,
    optimizer: Any = None,
    root_rank: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Gives every rank the root's variables and optimizer state. In a v1 graph it gives the op.

    `model` is a Keras model, a tf.Module, or variables. Without `optimizer`, it brings its own.
    """
    with as_op_errors():
        variables = state_of(model, optimizer, ranks_of(process_set), tf.executing_eagerly())
    return broadcast_variables(variables, root_rank, process_set)


def verify_mirrored(
    model: Any, *, buffers: bool = False, process_set: ProcessSet = global_process_set
) -> Any:
    """Raises on all ranks, naming the variables and the ranks, unless all hold the same bits.

    Variables that are not trainable count only with `buffers`, since those of a plain
    BatchNormalization differ by design. In a v1 graph it gives the op.
    """
    variables, ranks = mirrored_variables(model, buffers), ranks_of(process_set)
    if not tf.executing_eagerly():
        return assert_mirrored(variables, ranks)
    with as_op_errors():
        return verify_variables(variables, lambda v: f"{v.shape} {int(checksum(v))}", ranks)
