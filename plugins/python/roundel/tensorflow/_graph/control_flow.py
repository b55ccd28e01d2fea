"""Orders and chooses among ops, alike eagerly, in functions and in v1 graphs."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from roundel.common._variables import name_of
from roundel.tensorflow._compat import ResourceVariable, enclosing_graph, op_orderer
from roundel.tensorflow._types import Gradient, Gradients, Tensor, TensorLike, Variable
from roundel.tensorflow._xla.ffi import is_compiling, refuse_if

_MOST_LISTED = 20


def in_v1_graph() -> bool:
    """Whether a v1 graph is being built, in which nothing orders the ops."""
    if tf.executing_eagerly():
        return False
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function:
        if op_orderer(graph, True) is None:
            return True  # As in wrap_function, which loads v1 graphs.
        graph = enclosing_graph(graph)
    return not tf.compat.v1.executing_eagerly_outside_functions()


def after(*steps: object) -> Any:
    """Returns a context whose ops run after `steps`, which are ops, tensors or nests of them.

    It does nothing outside a v1 graph, where TensorFlow keeps the order itself.
    """
    if not in_v1_graph():
        return contextlib.nullcontext()
    flat = tf.nest.flatten(steps, expand_composites=False)
    return tf.control_dependencies([step for step in flat if step is not None])


def copy_of(variable: Variable) -> Tensor:
    """Returns a copy of the value. A plain read of a v1 variable would follow later assignments."""
    value = tf.convert_to_tensor(variable)
    return value if is_compiling() else tf.raw_ops.DeepCopy(x=value)


def hidden_variable(
    initial: Callable[[], TensorLike], shape: Sequence[int | None] | None = None
) -> tf.Variable:
    """A variable of this rank's own, which no checkpoint holds."""
    collections = [tf.compat.v1.GraphKeys.LOCAL_VARIABLES]
    # Not tf.Variable, which a tf.function allows only in its first trace.
    with tf.init_scope():
        return ResourceVariable(initial, False, collections, name="roundel", shape=shape)


def run_out_of_order(result: Tensor) -> None:
    """Exempts the result's op from the order that tf.function gives to side effects."""
    order = None if tf.executing_eagerly() else op_orderer(result.graph)
    if order is not None:
        order.run_independently(result.op)


def require(condition: Tensor | bool, *message: Tensor | str) -> tf.Operation:
    """Returns an op that fails unless `condition` holds. tf.debugging's would log a warning."""
    if is_compiling():
        return refuse_if(~condition, " ".join(part for part in message if isinstance(part, str)))
    data = [tf.convert_to_tensor(part) for part in message]
    return tf.raw_ops.Assert(condition=condition, data=data, summarize=_MOST_LISTED)


def refuse(wrong: Tensor | bool, message: str, variables: Sequence[Variable]) -> tf.Operation:
    """The op that fails with the names of the variables for which `wrong` is true, if any."""
    names, wrong = list(map(name_of, variables)), tf.broadcast_to(wrong, [len(variables)])
    if is_compiling():
        return refuse_if(wrong, message, names)
    return require(~tf.reduce_any(wrong), message, tf.boolean_mask(names, wrong))


def branch(
    condition: Tensor | bool, if_true: Callable[[], object], if_false: Callable[[], object]
) -> tf.Operation | None:
    """Runs one of the two for its effects. In a graph it gives the op that does so."""
    if tf.executing_eagerly():
        (if_true if condition else if_false)()
        return None

    def effects(function: Callable[[], object]) -> Tensor:
        with after(function()):
            return tf.constant(True)

    return tf.group(tf.cond(condition, lambda: effects(if_true), lambda: effects(if_false)))


def choose(
    condition: Tensor | bool, if_true: Callable[[], Gradients], if_false: Callable[[], Gradients]
) -> Gradients:
    """tf.cond, for lists that may hold None."""
    if tf.executing_eagerly():
        return list(if_true() if condition else if_false())
    lengths = []

    def present(function: Callable[[], Gradients]) -> dict[int, Gradient]:
        items = function()
        lengths.append(len(items))
        return {index: item for index, item in enumerate(items) if item is not None}

    chosen = tf.cond(condition, lambda: present(if_true), lambda: present(if_false))
    return [chosen.get(index) for index in range(lengths[0])]
