"""Has Python act at each run of the ops that are being made: at once if they are eager, around
each call of their function, or after each run of a Session that needs them."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import tensorflow as tf

from roundel.common._policy import GRADIENTS
from roundel.common._types import Function
from roundel.tensorflow._compat import (
    eager_mode,
    in_save_context,
    v1_control_flow_of_graph,
    wrap_sessions,
)

# Its hook must be installed first, so that a call's writes fall between "before" and "after".
from roundel.tensorflow._graph import writes  # noqa: F401
from roundel.tensorflow._graph.call_hooks import Call, around_calls, function_graph, note_on
from roundel.tensorflow._graph.control_flow import hidden_variable, in_v1_graph
from roundel.tensorflow._types import Tensor, Variable

Action: TypeAlias = Callable[[], object]
Moment: TypeAlias = Literal["before", "after", "mismatch"]
"""A "mismatch" is a call that has failed on all ranks because their gradients did not match."""


def _in_control_flow() -> bool:
    graph = tf.compat.v1.get_default_graph()
    return graph is not function_graph() or v1_control_flow_of_graph(graph) is not None


def _record(moment: Moment, action: Action) -> None:
    """Attaches the action to the graph that is being built, and so to graphs that call it."""
    graph = function_graph()
    if graph.building_function:
        actions = note_on(graph, "_roundel_actions", {"before": [], "after": [], "mismatch": []})
        actions[moment].append(action)
    elif not _in_control_flow():
        # A Session has no moment before a run at which it knows what that needs.
        (waiting := note_on(graph, "_roundel_waiting", [])).append(action)
        if moment == "after":
            last = next(op for op in graph.get_operations()[::-1] if op.type != "ReadVariableOp")
            note_on(graph, "_roundel_marked", {}).setdefault(last, []).extend(waiting)
            graph._roundel_waiting, graph._roundel_reached = [], {}


def at_each_run(moment: Moment, action: Action) -> None:
    """Takes the action now, or in a function at each call, even one that skips this branch."""
    if tf.executing_eagerly():
        action()
    else:
        _record(moment, functools.partial(at_each_run, moment, action))


def asked_at_each_run(question: Callable[[], bool]) -> Tensor:
    """Returns the answer as a tensor. A v1 graph and a SavedModel keep the first one."""
    if tf.executing_eagerly() or in_v1_graph() or in_save_context():
        return tf.constant(question())
    answer = hidden_variable(lambda: False)
    at_each_run("before", lambda: answer.assign(question()))
    return answer.read_value()


def count_runs(action: Callable[[int], object]) -> None:
    """Tells `action` how often this place has been reached, after each call that has reached it."""
    if tf.executing_eagerly():
        action(1)
    elif not _in_control_flow():
        _record("after", functools.partial(count_runs, action))
    elif not (in_v1_graph() or in_save_context()):
        counter, told = hidden_variable(lambda: tf.constant(0, tf.int64)), 0
        counter.assign_add(1)

        def tell() -> None:
            nonlocal told
            before, told = told, int(counter.numpy())
            if told > before:
                action(told - before)

        at_each_run("after", tell)


@around_calls
def _act_around_call(graph: tf.Graph, _arguments: Sequence[Tensor], call: Call) -> Sequence[Tensor]:
    if (actions := getattr(graph, "_roundel_actions", None)) is None:
        return call()
    for action in actions["before"]:
        action()
    try:
        outputs = call()
    except tf.errors.FailedPreconditionError as error:
        for action in actions["mismatch"] if f"allreduce '{GRADIENTS}." in error.message else ():
            action()
        raise
    for action in actions["after"] + ([] if tf.executing_eagerly() else actions["mismatch"]):
        action()
    return outputs


def _marked_ancestors(op: tf.Operation) -> set[tf.Operation]:
    if op not in op.graph._roundel_reached:
        seen, unseen = {op}, [op]
        while unseen:
            last = unseen.pop()
            sources = {*(tensor.op for tensor in last.inputs), *last.control_inputs} - seen
            seen |= sources
            unseen += sources
        op.graph._roundel_reached[op] = seen.intersection(op.graph._roundel_marked)
    found: set[tf.Operation] = op.graph._roundel_reached[op]
    return found


def _act_after(session: tf.compat.v1.Session, fetches: object) -> None:
    if not hasattr(graph := session.graph, "_roundel_marked"):
        return
    graph._roundel_session, reached = weakref.ref(session), set()
    for fetch in tf.nest.flatten(fetches, expand_composites=False):
        with contextlib.suppress(TypeError):  # Sessions take more kinds than graphs do.
            element = graph.as_graph_element(fetch)
            reached |= _marked_ancestors(getattr(element, "op", element))
    for action in [a for op, own in graph._roundel_marked.items() if op in reached for a in own]:
        with eager_mode():
            action()


def _acting_run(run: Function) -> Function:
    @functools.wraps(run)
    def run_and_act(
        session: tf.compat.v1.Session, fetches: object, *args: object, **kwargs: object
    ) -> object:
        results = run(session, fetches, *args, **kwargs)
        _act_after(session, fetches)
        return results

    return run_and_act


def _acting_callables(make: Function) -> Function:
    """Keras runs its steps through a Session's callables."""

    def make_acting(session: tf.compat.v1.Session, options: Any) -> Function:
        call, fetches = make(session, options), [*options.fetch, *options.target]

        def call_and_act(*args: object, **kwargs: object) -> object:
            results = call(*args, **kwargs)
            _act_after(session, fetches)
            return results

        return call_and_act

    return make_acting


wrap_sessions(_acting_run, _acting_callables)


def session_of(variable: Variable) -> tf.compat.v1.Session | None:
    """Returns the Session that last ran a v1 variable's graph, or None for other variables."""
    handle = getattr(variable, "handle", None)
    if handle is not None and not tf.is_symbolic_tensor(handle):
        return None
    return getattr(variable.graph, "_roundel_session", lambda: None)()
