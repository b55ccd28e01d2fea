"""Runs a Python callback each time that the ops now being created run.

For eager ops the callback runs at once. Otherwise it runs around each call of their function, or
around each Session run that needs them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import tensorflow as tf

from roundel.common._policy import GRADIENTS
from roundel.tensorflow._compat import add_control_input, in_save_context, v1_control_flow_of_graph

# Its hook must be installed first, so that a call's writes fall between "before" and "after".
from roundel.tensorflow._graph import writes  # noqa: F401
from roundel.tensorflow._graph.call_hooks import Call, around_calls, function_graph, note_on
from roundel.tensorflow._graph.control_flow import hidden_variable, in_v1_graph
from roundel.tensorflow._graph.sessions import Action, last_op, mark, session_of
from roundel.tensorflow._types import Tensor

Moment: TypeAlias = Literal["before", "after", "mismatch"]
"""A "mismatch" is a call that has failed on all ranks because their gradients did not match."""


def _in_control_flow() -> bool:
    graph = tf.compat.v1.get_default_graph()
    return graph is not function_graph() or v1_control_flow_of_graph(graph) is not None


def _record(moment: Moment, action: Action, again: Action, op: tf.Operation | None = None) -> None:
    """Attaches `action` to the graph being built. `again` attaches it to a calling graph."""
    graph = function_graph()
    if graph.building_function:
        actions = note_on(graph, "_roundel_actions", {"before": [], "after": [], "mismatch": []})
        actions[moment].append((action, again))
    else:
        mark(moment, action, op)


def at_each_run(moment: Moment, action: Action, op: tf.Operation | None = None) -> None:
    """Takes the action now, or in a graph at each run, even one that skips this branch.

    A Session takes it in the runs that need `op`.
    """
    if tf.executing_eagerly():
        action()
    else:
        _record(moment, action, functools.partial(at_each_run, moment, action), op)


class _Counter:
    """Counts in a variable how often a place in a cond or a loop is reached."""

    def __init__(self, action: Callable[[int], object]) -> None:
        self._action, self._told = action, 0
        last = last_op() if in_v1_graph() else None
        self._variable = hidden_variable(lambda: tf.constant(0, tf.int64))
        increment = self._variable.assign_add(1, read_value=False)
        if last is not None:  # A v1 graph runs only the ops that a result depends on.
            add_control_input(last, increment)

    def reset(self) -> None:
        """Zeroes the count in a Session, since the program may never initialise local variables."""
        if (session := session_of(self._variable)) is not None:
            session.run(self._variable.initializer)
            self._told = 0

    def tell(self) -> None:
        session, before = session_of(self._variable), self._told
        self._told = int(session.run(self._variable) if session else self._variable.numpy())
        if self._told > before:
            self._action(self._told - before)


def count_runs(action: Callable[[int], object]) -> None:
    """Tells `action` how often this place has been reached, after each call that has reached it."""
    if tf.executing_eagerly():
        action(1)
    elif not _in_control_flow():
        _record("after", functools.partial(action, 1), functools.partial(count_runs, action))
    elif not in_save_context():
        counter = _Counter(action)
        if in_v1_graph():
            at_each_run("before", counter.reset)
        at_each_run("after", counter.tell)


@around_calls
def _act_around_call(
    graph: tf.Graph, _arguments: Sequence[Tensor], is_eager: bool, call: Call
) -> Sequence[Tensor]:
    if (actions := getattr(graph, "_roundel_actions", None)) is None:
        return call()
    for action, again in actions["before"]:
        (action if is_eager else again)()
    try:
        outputs = call()
    except tf.errors.FailedPreconditionError as error:
        for action, _ in actions["mismatch"] if f"allreduce '{GRADIENTS}." in error.message else ():
            action()
        raise
    for action, again in actions["after"] + ([] if is_eager else actions["mismatch"]):
        (action if is_eager else again)()
    return outputs
