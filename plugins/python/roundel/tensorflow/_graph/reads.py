"""Finds the variables that a tensor was computed from.

A graph shows that by itself. Eager ops are followed, which is slow, so only while someone asks.
"""

import gc
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context, core
from tensorflow.python.framework import op_callbacks
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable, _UnreadVariable

from roundel.tensorflow._graph.call_hooks import Call, Tensor, around_calls, outside

_askers: weakref.WeakSet[object] = weakref.WeakSet()
_fast_path = pywrap_tfe.TFE_Py_FastPathExecute


def _trail_of(tensor: Tensor) -> Any:
    """A tensor of a graph, a weak reference to a handle, or a tuple of trails. It keeps no
    values alive."""
    if tf.is_symbolic_tensor(tensor):
        return tensor
    is_handle = isinstance(tensor, tf.Tensor) and tensor.dtype == tf.resource
    return weakref.ref(tensor) if is_handle else getattr(tensor, "_roundel_trail", None)


def _after_op(_kind: Any, inputs: Any, _attrs: Any, outputs: Any, *_: Any, **__: Any) -> None:
    if _askers and tf.executing_eagerly():
        trail = tuple(each for each in map(_trail_of, inputs) if each is not None)
        for output in outputs if trail and outputs else ():
            output._roundel_trail = trail


def _execute(*args: Any) -> Any:
    """The fast path would read a variable without telling the callback."""
    if _askers and any(isinstance(arg, BaseResourceVariable) for arg in tf.nest.flatten(args)):
        raise core._FallbackException("Roundel follows the reads of variables")
    return _fast_path(*args)


def follow_reads(asker: object, is_wanted: bool) -> None:
    (_askers.add if is_wanted else _askers.discard)(asker)
    pywrap_tfe.TFE_Py_FastPathExecute = _execute if _askers else _fast_path
    if _askers:
        op_callbacks.add_op_callback(_after_op)
    elif _after_op in context.context().op_callbacks:
        op_callbacks.remove_op_callback(_after_op)


def variable_arguments() -> dict[int, Tensor]:
    """Of the functions that are being traced, by the id of the handle that the trace sees."""
    found: dict[int, Tensor] = {}
    graph = tf.compat.v1.get_default_graph()
    while not tf.executing_eagerly() and graph.building_function:
        for outer, inner in graph.captures:
            if inner.dtype == tf.resource and "_user_specified_name" in inner.op.node_def.attr:
                found.setdefault(id(outer), inner)
        graph = graph.outer_graph
    return found


@around_calls
def _follow_arguments(graph: Any, arguments: Sequence[Tensor], call: Call) -> Sequence[Tensor]:
    if (inputs := getattr(graph, "_roundel_arguments", None)) is None:
        own = graph.inputs[: len(graph.inputs) - len(graph.internal_captures)]
        inputs = graph._roundel_arguments = own, any(t.dtype == tf.resource for t in own)
    own, takes_variables = inputs
    if takes_variables or _askers or not tf.executing_eagerly():
        passed_on = variable_arguments() if takes_variables else {}
        for inner, outer in zip(own, arguments, strict=False):
            inner._roundel_trail = _trail_of(passed_on.get(id(outer), outer))
    return call()


def handles_behind(tensors: Iterable[Any]) -> list[Tensor]:
    """The eager ones. A function's argument stands for what its last call was given."""
    handles: dict[int, Tensor] = {}
    seen: dict[int, Any] = {}
    unseen = [_trail_of(getattr(tensor, "values", tensor)) for tensor in tensors][::-1]
    while unseen:
        if (trail := unseen.pop()) is None or id(trail) in seen:
            continue
        seen[id(trail)] = trail
        if isinstance(trail, tuple):
            unseen += trail
        elif isinstance(trail, weakref.ref):
            if (handle := trail()) is not None:
                handles[id(handle)] = handle
        elif (outer := outside(trail)) is not trail:
            unseen.append(_trail_of(outer))
        else:
            unseen += [getattr(trail, "_roundel_trail", None), *trail.op.inputs]
    return list(handles.values())


def live_variables() -> list[Any]:
    """All eager ones of this process. The search is slow."""
    return [
        item
        for item in gc.get_objects()
        if issubclass(kind := type(item), BaseResourceVariable)
        and kind is not _UnreadVariable
        and hasattr(vars(item).get("_handle"), "_numpy")
    ]


def variables_for(handles: Sequence[Tensor]) -> list[Any]:
    """A handle does not know its variable, and may be that of a table or an iterator."""
    if new := [handle for handle in handles if not hasattr(handle, "_roundel_variable")]:
        known = {id(variable.handle): weakref.ref(variable) for variable in live_variables()}
        for handle in new:
            handle._roundel_variable = known.get(id(handle), lambda: None)
    return [v for handle in handles if (v := handle._roundel_variable()) is not None]
