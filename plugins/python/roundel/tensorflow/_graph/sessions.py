"""Has Python act around each run of a Session that needs certain ops, and before it closes."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import tensorflow as tf

from roundel.common._types import Function
from roundel.tensorflow._compat import capture, eager_mode, wrap_sessions
from roundel.tensorflow._graph.call_hooks import function_graph, note_on
from roundel.tensorflow._graph.writes import WriteRecord, now, written_by
from roundel.tensorflow._types import Tensor, Variable

Action: TypeAlias = Callable[[], object]


class _SessionHooks:
    """The actions of one v1 graph. A run takes those of the ops that it needs."""

    def __init__(self) -> None:
        self.actions: dict[tf.Operation, list[tuple[str, Action]]] = {}
        self.waiting: list[tuple[str, Action]] = []
        self.by_fetch: dict[tf.Operation, tuple[set[tf.Operation], WriteRecord]] = {}
        self.at_close: list[Action] = []
        self.session: Callable[[], tf.compat.v1.Session | None] = lambda: None
        self.fed: Iterable[object] = ()

    def effects_of(self, fetch: tf.Operation) -> tuple[set[tf.Operation], WriteRecord]:
        """Returns the ops with actions that the fetch needs, and the record of its writes."""
        if fetch not in self.by_fetch:
            ops = _ancestors(fetch)
            writer = WriteRecord(handle for op in ops for handle in written_by(op))
            self.by_fetch[fetch] = ops.intersection(self.actions), writer
        return self.by_fetch[fetch]


def _hooks_of(graph: tf.Graph | None) -> _SessionHooks:
    return getattr(graph, "_roundel_session_hooks", None) or _SessionHooks()


def _elements(graph: tf.Graph, given: object) -> Iterator[Tensor | tf.Operation]:
    """Yields the tensors and ops for a run's fetches, or for the keys of its feeds."""
    for item in tf.nest.flatten(given, expand_composites=False):
        # Skip what the graph rejects: a Session accepts more types, and has clearer errors.
        with contextlib.suppress(TypeError, ValueError, KeyError):
            yield graph.as_graph_element(item.values if type(item) is tf.IndexedSlices else item)


def _ancestors(op: tf.Operation) -> set[tf.Operation]:
    seen, unseen = {op}, [op]
    while unseen:
        last = unseen.pop()
        sources = {*(tensor.op for tensor in last.inputs), *last.control_inputs} - seen
        seen |= sources
        unseen += sources
    return seen


def last_op() -> tf.Operation | None:
    """Returns the op that was made last. An assignment makes a read that nothing may need."""
    ops = tf.compat.v1.get_default_graph().get_operations()
    return next((op for op in reversed(ops) if op.type != "ReadVariableOp"), None)


def mark(moment: str, action: Action, op: tf.Operation | None = None) -> None:
    """Makes each Session run that needs `op` call `action`.

    Without `op`, an "after" action is attached to the most recently created op. A "before" action
    is attached to the same op as the next "after" action.
    """
    hooks: _SessionHooks = note_on(function_graph(), "_roundel_session_hooks", _SessionHooks())
    actions = [(moment, action)]
    if op is None:
        hooks.waiting += actions
        if moment != "after" or (op := last_op()) is None:
            return
        actions, hooks.waiting = hooks.waiting, []
    if op.graph.building_function:  # The op that runs this branch will need what it captures.
        with tf.init_scope():
            marker = tf.constant(0)
        capture(op.graph, marker)
        op = marker.op
    hooks.actions.setdefault(op, []).extend(actions)
    hooks.by_fetch.clear()


def _run(
    session: tf.compat.v1.Session, fetches: object, fed: Iterable[object], run: Action
) -> object:
    hooks: _SessionHooks | None = getattr(session.graph, "_roundel_session_hooks", None)
    if hooks is None:
        return run()
    effects = [hooks.effects_of(getattr(e, "op", e)) for e in _elements(session.graph, fetches)]
    needed = set().union(*(ops for ops, _ in effects))
    actions = [pair for op, own in hooks.actions.items() if op in needed for pair in own]
    if actions:
        hooks.session, hooks.fed = weakref.ref(session), list(fed)

    def act(wanted: str) -> None:
        for action in [action for moment, action in actions if moment == wanted]:
            with eager_mode():
                action()

    act("before")
    for _, writer in effects:
        writer.called = now()
    results = run()
    act("after")
    return results


def _acting_run(run: Function) -> Function:
    @functools.wraps(run)
    def run_and_act(
        session: tf.compat.v1.Session,
        fetches: object,
        feed_dict: dict[object, object] | None = None,
        *args: object,
        **kwargs: object,
    ) -> object:
        call = functools.partial(run, session, fetches, feed_dict, *args, **kwargs)
        return _run(session, fetches, feed_dict or (), call)

    return run_and_act


def _acting_callables(make: Function) -> Function:
    """Makes a Session's callables take the actions too, since Keras runs its steps through them."""

    def make_acting(session: tf.compat.v1.Session, options: Any) -> Function:
        call, fetches = make(session, options), [*options.fetch, *options.target]
        return lambda *args, **kwargs: _run(
            session, fetches, options.feed, functools.partial(call, *args, **kwargs)
        )

    return make_acting


def _acting_close(close: Function) -> Function:
    @functools.wraps(close)
    def act_and_close(session: tf.compat.v1.Session) -> None:
        hooks = _hooks_of(session.graph)
        try:
            for action in hooks.at_close if hooks.session() is session else ():
                action()
        finally:
            if hooks.session() is session:
                hooks.session = lambda: None
            close(session)

    return act_and_close


wrap_sessions(_acting_run, _acting_callables, _acting_close)


def before_close(graph: tf.Graph, action: Action) -> None:
    """Takes the action before the Session of `session_of` closes, and loses its variables."""
    note_on(graph, "_roundel_session_hooks", _SessionHooks()).at_close.append(action)


def fed_tensors(graph: tf.Graph | None) -> Iterator[Tensor]:
    """Yields the tensors that a Session's current run of the graph is fed."""
    return _elements(graph, _hooks_of(graph).fed)


def session_of(variable: Variable) -> tf.compat.v1.Session | None:
    """Returns the Session that last took an action in a v1 variable's graph, or else None."""
    handle = getattr(variable, "handle", None)
    if handle is not None and not tf.is_symbolic_tensor(handle):
        return None
    return _hooks_of(variable.graph).session()
