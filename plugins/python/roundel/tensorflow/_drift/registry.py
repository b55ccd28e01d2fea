"""Finds the guard of some variables, or makes it."""

from collections.abc import Iterable, Sequence

import tensorflow as tf

from roundel import _native
from roundel.common._process_sets import Ranks, members_of
from roundel.common._variables import anchor_of
from roundel.tensorflow._drift.guard import VariableGuard, find_guards
from roundel.tensorflow._drift.variables import is_guardable, is_trained
from roundel.tensorflow._graph.sessions import before_close
from roundel.tensorflow._types import Variable


def guard_of(variables: Iterable[Variable], ranks: Ranks) -> VariableGuard | None:
    return next(filter(None, (find_guards(variable).get(ranks) for variable in variables)), None)


def guard_for(variables: Sequence[Variable], ranks: Ranks) -> VariableGuard | None:
    """Returns the guard that has any of the variables, or a new one. All of `ranks` call it."""
    if not variables or not _native.is_initialized() or len(ranks or range(_native.size())) == 1:
        return None
    if (guard := guard_of(variables, ranks)) is None:
        guard = VariableGuard(ranks)
        if tf.is_symbolic_tensor(handle := anchor_of(variables[0])):
            before_close(handle.graph, guard.keep_from_session)
    guard.adopt(variables)
    return guard


def note_broadcast(variables: Sequence[Variable], ranks: Ranks) -> None:
    """Gives broadcast variables to a guard.

    A join can then copy a model's statistics, also to a rank that has taken no step.
    """
    state = [variable for variable in variables if is_guardable(variable) and is_trained(variable)]
    if not any(v.trainable and tf.as_dtype(v.dtype).is_floating for v in state):
        return
    is_new = guard_of(state, ranks) is None
    if (guard := guard_for(state, ranks)) is None or not tf.executing_eagerly():
        return
    guard.note_copy()
    # The root may have loaded a new model where the others have kept theirs.
    if _native.maxima([int(is_new)], "roundel.guard", members_of(ranks))[0] and not is_new:
        guard.restart()
        guard_for(state, ranks)
