"""Finds the variables that a tensor was computed from.

A graph shows that by itself. Eager ops are followed, which is slow, so only while someone asks.
"""

import gc
import weakref
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import tensorflow as tf

from roundel.common._variables import key_of
from roundel.tensorflow._compat import (
    BaseResourceVariable,
    LeaveFastPath,
    add_op_callback,
    captured_inputs,
    captures_of,
    discard_op_callback,
    eager_variables_among,
    enclosing_graph,
    fast_path_execute,
    is_named_argument,
    set_fast_path,
)

# Its hook is installed first, so that the order of the hooks does not depend on other imports.
from roundel.tensorflow._graph import origins  # noqa: F401
from roundel.tensorflow._graph.call_hooks import Call, around_calls, outside
from roundel.tensorflow._graph.writes import is_v1_handle
from roundel.tensorflow._types import Gradient, Tensor

_Lineage: TypeAlias = Tensor | weakref.ref[Tensor] | tuple["_Lineage", ...] | None
"""A tensor of a graph, a handle, or what an eager op has read. It keeps no values alive."""

_watchers: weakref.WeakSet[object] = weakref.WeakSet()
_listeners: weakref.WeakSet[object] = weakref.WeakSet()
"""While there is a listener, each read of a variable must be an op that callbacks see."""
_read_in_python: set[type] = set()


def _lineage_of(tensor: Tensor | None) -> _Lineage:
    if tf.is_symbolic_tensor(tensor):
        return tensor
    is_handle = isinstance(tensor, tf.Tensor) and tensor.dtype == tf.resource
    return weakref.ref(tensor) if is_handle else getattr(tensor, "_roundel_lineage", None)


def _after_op(
    _kind: object,
    inputs: Sequence[Tensor],
    _attrs: object,
    outputs: Sequence[Tensor] | None,
) -> None:
    if _watchers and tf.executing_eagerly():
        lineage = tuple(each for each in map(_lineage_of, inputs) if each is not None)
        for output in outputs if lineage and outputs else ():
            output._roundel_lineage = lineage


def _execute(*args: object) -> object:
    """Leaves TensorFlow's fast path, which would read a variable without telling the callback."""
    if _listeners and any(isinstance(arg, BaseResourceVariable) for arg in tf.nest.flatten(args)):
        raise LeaveFastPath("Roundel follows the reads of variables")
    for arg in args if (kinds := _read_in_python) else ():
        if type(arg) in kinds or (type(arg) is list and not kinds.isdisjoint(map(type, arg))):
            raise LeaveFastPath("this variable checks its reads")
    return fast_path_execute(*args)


def read_in_python(kind: type) -> None:
    """Has eager ops read this class of variable through its methods."""
    _read_in_python.add(kind)
    set_fast_path(_execute)


def report_reads(listener: object, is_wanted: bool = True) -> None:
    (_listeners.add if is_wanted else _listeners.discard)(listener)
    set_fast_path(_execute if _listeners or _read_in_python else fast_path_execute)


def follow_reads(watcher: object, is_wanted: bool) -> None:
    (_watchers.add if is_wanted else _watchers.discard)(watcher)
    report_reads(watcher, is_wanted)
    if _watchers:
        add_op_callback(_after_op)
    else:
        discard_op_callback(_after_op)


def variable_arguments() -> dict[int, Tensor]:
    """Returns the variables that functions being traced were given, by their handles' ids."""
    found: dict[int, Tensor] = {}
    graph = tf.compat.v1.get_default_graph()
    while not tf.executing_eagerly() and graph.building_function:
        for outer, inner in captures_of(graph):
            if inner.dtype == tf.resource and is_named_argument(inner):
                found.setdefault(id(outer), inner)
        graph = enclosing_graph(graph)
    return found


@around_calls
def _follow_arguments(
    graph: tf.Graph, arguments: Sequence[Tensor], is_eager: bool, call: Call
) -> Sequence[Tensor]:
    if (inputs := getattr(graph, "_roundel_arguments", None)) is None:
        own = graph.inputs[: len(graph.inputs) - len(captured_inputs(graph))]
        inputs = graph._roundel_arguments = own, any(t.dtype == tf.resource for t in own)
    own, takes_variables = inputs
    if takes_variables or not is_eager or (own and _watchers):
        passed_on = variable_arguments() if takes_variables else {}
        for inner, outer in zip(own, arguments, strict=False):
            inner._roundel_lineage = _lineage_of(passed_on.get(id(outer), outer))
    return call()


def handles_behind(tensors: Iterable[Gradient | None]) -> list[Tensor]:
    """Returns the handles that the tensors were computed from.

    A function's argument stands for what its last call was given.
    """
    handles: dict[int, Tensor] = {}
    seen: dict[int, _Lineage] = {}
    unseen = [_lineage_of(getattr(tensor, "values", tensor)) for tensor in tensors][::-1]
    while unseen:
        if (lineage := unseen.pop()) is None or id(lineage) in seen:
            continue
        seen[id(lineage)] = lineage
        if isinstance(lineage, tuple):
            unseen += lineage
        elif isinstance(lineage, weakref.ref):
            if (handle := lineage()) is not None:
                handles[id(handle)] = handle
        elif is_v1_handle(lineage):
            handles[id(lineage)] = lineage
        elif (outer := outside(lineage)) is not lineage:
            unseen.append(_lineage_of(outer))
        else:
            unseen += [getattr(lineage, "_roundel_lineage", None), *lineage.op.inputs]
    return list(handles.values())


def variables_beside(handle: Tensor) -> list[tf.Variable]:
    """Returns a v1 graph's global variables, or after a slow search all eager ones."""
    if tf.is_symbolic_tensor(handle):
        return list(handle.graph.get_collection(tf.compat.v1.GraphKeys.GLOBAL_VARIABLES))
    return eager_variables_among(gc.get_objects())


def variables_for(handles: Sequence[Tensor]) -> list[tf.Variable]:
    """Returns the variables of these handles. Handles of tables and iterators have none."""
    if new := [handle for handle in handles if not hasattr(handle, "_roundel_variable")]:
        known = {key_of(variable): weakref.ref(variable) for variable in variables_beside(new[0])}
        for handle in new:
            handle._roundel_variable = known.get(id(handle), lambda: None)
    return [v for handle in handles if (v := handle._roundel_variable()) is not None]
