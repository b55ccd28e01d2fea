"""Tags gradients with where they came from, and follows the tags through what a program does.

A plain tape's results are tagged as local, and a reduction's with its ranks. In a graph, a tensor's
origin is found by walking back to those. Eagerly, each op hands the tags on to its results.
"""

import functools
import math
import re
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Protocol, TypeAlias

import numpy as np
import tensorflow as tf

from roundel.common._process_sets import Ranks
from roundel.common._types import Function
from roundel.common._variables import anchor_of, is_variable
from roundel.tensorflow._compat import (
    add_op_callback,
    branch_graphs,
    eager_mode,
    in_save_context,
    is_branch,
    is_eager_tensor,
    is_loop,
    wrap_graph_gradients,
)
from roundel.tensorflow._graph.call_hooks import (
    Call,
    around_calls,
    function_graph,
    note_on,
    outside,
)
from roundel.tensorflow._graph.control_flow import hidden_variable, in_v1_graph
from roundel.tensorflow._graph.run_hooks import at_each_run
from roundel.tensorflow._types import Gradient, Tensor, Variable

LOCAL = "local"
FOREIGN = "foreign"
"""Marks numbers that have come from outside TensorFlow, where a total loses its tag."""
Origin: TypeAlias = frozenset[str | Ranks | tf.Operation]
"""Holds LOCAL, FOREIGN, the ranks of reductions, and the ops that are a function's arguments."""
UNKNOWN: Origin = frozenset()
Sizes: TypeAlias = list[tuple[float, bool]]
"""The sizes of totals, each with whether it was made of a tape's gradient."""

_WEAK: Origin = frozenset(["weak"])
"""Marks a value that was derived only through bools or integers. Used as a mask or an index, it
does not change another gradient's origin. Used alone, it may be a gradient's sign."""
_FOREIGN: Origin = frozenset([FOREIGN])
_ASSIGNS = re.compile("Assign.*VariableOp|ResourceScatter")
_RESHAPES = ("Reshape", "ExpandDims", "Pack")
_SHAPES = ("Shape", "ShapeN", "Size", "Rank")
_QUOTIENTS = ("RealDiv", "Div", "DivNoNan")
_PRODUCTS = ("Mul", "MulNoNan")
_SCALES = (*_PRODUCTS, *_QUOTIENTS, "Minimum", "Maximum", "ClipByValue", "Pow")


class _SummingOptimizer(Protocol):
    def note(self, sizes: Sizes, ranks: Ranks) -> None: ...

    def has_room_for(self, size: float) -> bool: ...


# Tracking origins adds a callback to each eager op, so it starts only when an optimizer needs it.
tracking_optimizers: weakref.WeakSet[object] = weakref.WeakSet()
"""The optimizers that need to know what was made of a tape's results."""
summing_optimizers: weakref.WeakSet[_SummingOptimizer] = weakref.WeakSet()
"""The optimizers that sum, and so must hear of allreduces and follow their results too."""


def tagged_tensor_of(gradient: Gradient | None) -> Tensor:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else anchor_of(gradient)


def tag(
    gradient: Gradient | None, origin: Origin, total_of: Ranks | None = None
) -> Gradient | None:
    """Sets the origin. `total_of` names the ranks if this very object came out of a reduction."""
    if isinstance(gradient, tf.Tensor | tf.IndexedSlices):
        tagged_tensor_of(gradient)._roundel_origin, gradient._roundel_total = origin, total_of
    return gradient


def follow_if(optimizers: Collection[object]) -> None:
    if optimizers:
        # Outside eager mode, TensorFlow would report only the ops on its fast path.
        with eager_mode():
            add_op_callback(_after_op)


def tag_total(total: Gradient | None, ranks: Ranks) -> Gradient | None:
    return tag(total, frozenset([ranks]), ranks)


def size_of(gradient: Gradient | Variable) -> float:
    """Returns the number of elements, or infinity if that may change from run to run."""
    size = tf.TensorShape(gradient.shape).num_elements()
    return math.inf if size is None or isinstance(gradient, tf.IndexedSlices) else size


def _note_sizes(sizes: Sizes, ranks: Ranks) -> None:
    for optimizer in summing_optimizers or ():
        optimizer.note(sizes, ranks)


def note_totals(
    tensors: Sequence[Gradient | None], totals: Sequence[Gradient | None], ranks: Ranks
) -> None:
    """Records the totals' sizes. A total loses its tag in NumPy, and may return as a gradient."""
    follow_if(summing_optimizers)
    if tf.executing_eagerly() and not summing_optimizers:
        return
    pairs = [(own, total) for own, total in zip(tensors, totals, strict=True) if total is not None]
    # The shares of a reducescatter may be gathered, so it counts with its input's size.
    sizes = [
        (size_of(own if isinstance(own, tf.Tensor) else total), LOCAL in origin_of(own))
        for own, total in pairs
    ]
    # A graph reports the sizes even if no optimizer is wrapped yet, since one may be later.
    if in_v1_graph():
        for size, (_, total) in zip(sizes, pairs, strict=True):
            at_each_run("after", functools.partial(_note_sizes, [size], ranks), total.op)
    else:
        at_each_run("after", functools.partial(_note_sizes, sizes, ranks))


def is_total(gradient: Gradient | None, ranks: Ranks) -> bool:
    return getattr(gradient, "_roundel_total", None) == ranks


def _known(tensor: Tensor) -> Origin:
    return getattr(tensor, "_roundel_origin", UNKNOWN)


def _is_inexact(tensor: Tensor) -> bool:
    return bool(tensor.dtype.is_floating or tensor.dtype.is_complex)


def _note_if_foreign(tensor: Tensor) -> None:
    """Tags an eager tensor that no op has produced, on its first use.

    The tensor cannot hold a reduced gradient if it predates every reduction, or if it is all zeros
    like a new accumulator.
    """
    if is_eager_tensor(tensor) and not hasattr(tensor, "_roundel_origin") and _is_inexact(tensor):
        size = size_of(tensor)
        may_be_total = any(optimizer.has_room_for(size) for optimizer in summing_optimizers)
        tag(tensor, _FOREIGN if may_be_total and np.any(tensor.numpy()) else UNKNOWN)


def _passed(source: Tensor) -> Origin:
    origin = _known(source)
    if not origin or _is_inexact(source) or source.dtype == tf.resource:
        return origin
    origin -= _FOREIGN
    return origin and origin | _WEAK


def _merged(origins: list[Origin]) -> Origin:
    strong = [o for o in origins if o - _FOREIGN and o.isdisjoint(_WEAK)]
    return UNKNOWN.union(*(strong or origins), *(o & _FOREIGN for o in origins))


def _passes_on(kind: str, source: Tensor, result: Tensor) -> bool:
    """Whether the result inherits this input's origin. A scalar factor or a shape passes none."""
    if source.dtype == tf.resource:
        return True
    is_factor = source.shape.num_elements() == 1 and result.shape.num_elements() != 1
    is_factor |= source.shape.rank == 0 and result.shape.rank != 0 and kind not in _RESHAPES
    return not is_factor and kind not in _SHAPES


def _combine(kind: str, result: Tensor, origins: list[Origin]) -> Origin:
    """Merges the inputs' origins. Of two single numbers, the local one is taken as the gradient."""
    # A factor such as a mask only scales a local gradient, so it cannot add a reduced one to it.
    if kind in _SCALES and any(LOCAL in origin for origin in origins):
        origins = [origin if LOCAL in origin else origin - _FOREIGN for origin in origins]
    if kind in _PRODUCTS + _QUOTIENTS and len(origins) == 2 and result.shape.num_elements() == 1:
        for gradient, factor in [origins, origins[::-1]] if kind in _PRODUCTS else [origins]:
            if LOCAL in gradient and LOCAL not in factor:
                return gradient
    return _merged(origins)


def _sources(tensor: Tensor) -> list[Tensor]:
    op, index = tensor.op, tensor.value_index
    if graphs := branch_graphs(op):
        first = [op.inputs[index]] if is_loop(op) else []
        return [*first, *(graph.outputs[index] for graph in graphs)]
    if (outer := outside(tensor)) is not tensor:
        return [outer]
    return [source for source in op.inputs if _passes_on(op.type, source, tensor)]


def _is_argument(tensor: Tensor) -> bool:
    in_function = not is_branch(tensor.graph, True)
    return in_function and tensor.op.type == "Placeholder"


def _own_origin(tensor: Tensor, sources: list[Tensor]) -> Origin:
    if not sources and _is_argument(tensor):
        return frozenset([tensor.op])
    is_fed = tensor.op.type == "Placeholder" and not tensor.graph.building_function
    return _FOREIGN if (is_fed or "PyFunc" in tensor.op.type) and _is_inexact(tensor) else UNKNOWN


def origin_of(gradient: Gradient | None) -> Origin:
    return _walk_back(gradient) - _WEAK


def _walk_back(gradient: Gradient | None) -> Origin:
    stack: list[tuple[Tensor, list[Tensor] | None]] = [(tagged_tensor_of(gradient), None)]
    while stack:
        tensor, sources = stack.pop()
        if sources is not None:
            own = _own_origin(tensor, sources)
            origins = list(map(_passed, sources))
            tensor._roundel_origin = _combine(tensor.op.type, tensor, origins).union(own)
        elif tf.is_symbolic_tensor(tensor) and not hasattr(tensor, "_roundel_origin"):
            tensor._roundel_origin, sources = UNKNOWN, _sources(tensor)  # A v1 loop is a cycle.
            stack += [(tensor, sources), *((source, None) for source in sources)]
    return _known(tagged_tensor_of(gradient))


def awaits_call(origin: Origin) -> bool:
    return any(isinstance(part, tf.Operation) for part in origin)


def reductions_in(origin: Origin) -> Origin:
    return frozenset(part for part in origin if isinstance(part, tuple))


def _after_op(
    op_type: str | bytes,
    inputs: Sequence[Tensor],
    _attrs: object,
    outputs: Sequence[Tensor] | None,
) -> None:
    # Ops off the fast path have their type in bytes. One that starts with "__" is a call.
    if not tracking_optimizers or (kind := tf.compat.as_str_any(op_type)).startswith("__"):
        return
    is_eager, is_assignment = tf.executing_eagerly(), _ASSIGNS.match(kind)
    for source in inputs if summing_optimizers and is_eager else ():
        _note_if_foreign(source)
    if is_assignment:
        # Follow gradients into a variable that accumulates them, but not into a weight that they
        # update.
        if not hasattr(handle := outside(inputs[0]), "_roundel_taped"):
            origin = _walk_back(inputs[-1])
            if origin.isdisjoint(_WEAK):
                # A traced reset to zeros must not hide the tag from the function's next trace.
                replaces = kind == "AssignVariableOp" and (origin or is_eager)
                held = _known(handle) - {LOCAL, FOREIGN} if replaces else _known(handle)
                origin |= _FOREIGN if awaits_call(origin) else UNKNOWN
                kept = {LOCAL} if hasattr(handle, "_roundel_source") else {LOCAL, FOREIGN}
                handle._roundel_origin = held | reductions_in(origin) | origin & kept
    elif is_eager and ((tagged := [t for t in inputs if _known(t)]) or summing_optimizers):
        for output in outputs or ():
            origins = [_passed(source) for source in tagged if _passes_on(kind, source, output)]
            output._roundel_origin = _combine(kind, output, origins) if origins else UNKNOWN


def _at_call(
    origins: Iterable[Origin], graph: tf.Graph, arguments: Sequence[Tensor]
) -> list[Origin]:
    if (places := getattr(graph, "_roundel_inputs", None)) is None:
        places = graph._roundel_inputs = {inner.op: i for i, inner in enumerate(graph.inputs)}
    found = []
    for origin in origins:
        given = [_walk_back(arguments[places[part]]) for part in origin if part in places]
        merged = _merged([*given, frozenset(p for p in origin - _WEAK if p not in places)])
        found.append(merged and merged | origin & _WEAK)
    return found


@around_calls
def _follow_call(
    graph: tf.Graph, arguments: Sequence[Tensor], is_eager: bool, call: Call
) -> Sequence[Tensor]:
    for argument in arguments if summing_optimizers else ():
        _note_if_foreign(argument)
    for origins, answer in getattr(graph, "_roundel_questions", ()):
        answer([origin - _WEAK for origin in _at_call(origins, graph, arguments)])
    outputs = call()
    if outputs and (not is_eager or tracking_optimizers):
        origins = _at_call(map(_walk_back, graph.outputs), graph, arguments)
        for output, origin in zip(outputs, origins, strict=False):
            output._roundel_origin = origin
    return outputs


def when_known(origins: list[Origin], answer: Callable[[list[Origin]], object]) -> None:
    """Calls `answer(origins)` now, or at each call if they depend on a function's arguments."""
    if any(map(awaits_call, origins)):
        question = origins, lambda given: when_known(given, answer)
        note_on(function_graph(), "_roundel_questions", []).append(question)
    else:
        answer(origins)


def decide(origins: list[Origin], rule: Callable[[list[Origin]], bool]) -> bool | Tensor:
    """Returns `rule(origins)`. It is a tensor if the origins depend on a function's arguments."""
    if not any(map(awaits_call, origins)) or in_v1_graph() or in_save_context():
        return rule([frozenset(p for p in o if not isinstance(p, tf.Operation)) for o in origins])
    decision, graph = hidden_variable(lambda: False), function_graph()
    question = origins, lambda given: decision.assign(decide(given, rule))
    note_on(graph, "_roundel_questions", []).append(question)
    return decision.read_value()


def _tagging_as_local(differentiate: Function) -> Function:
    @functools.wraps(differentiate)
    def tagging(*args: object, **kwargs: object) -> object:
        gradients, local = differentiate(*args, **kwargs), frozenset([LOCAL])
        for gradient in tf.nest.flatten(gradients):
            tag(gradient, local)
        # A term made from the weights, such as a decay, is not a reduced gradient, however they
        # were loaded.
        for source in filter(
            is_variable, tf.nest.flatten([args, kwargs]) if summing_optimizers else ()
        ):
            handle = anchor_of(source)
            handle._roundel_source, handle._roundel_origin = True, _known(handle) - _FOREIGN
        # Values computed from these gradients are local too, until an allreduce.
        follow_if(summing_optimizers)
        return gradients

    return tf.autograph.experimental.do_not_convert(tagging)  # type: ignore[no-any-return]


tf.GradientTape.gradient = _tagging_as_local(tf.GradientTape.gradient)
wrap_graph_gradients(_tagging_as_local)
