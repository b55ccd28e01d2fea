"""Runs Python around each call of a traced function, whose own Python ran only in the trace."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from roundel.tensorflow._compat import captures_of, enclosing_graph, is_branch, wrap_function_calls
from roundel.tensorflow._types import Tensor

Call: TypeAlias = Callable[[], Sequence[Tensor]]
Hook: TypeAlias = Callable[[tf.Graph, Sequence[Tensor], bool, Call], Sequence[Tensor]]
"""It is given the function's graph, its arguments and captures, whether it is called eagerly, and
the call to make."""

_hooks: list[Hook] = []
wrap_function_calls(_hooks)


def around_calls(hook: Hook) -> Hook:
    """Installs the hook for eager calls of functions, and for calls made during a trace."""
    _hooks.append(hook)
    return hook


def function_graph() -> tf.Graph:
    """The graph that is being built, or the one that holds it if it is a cond's or a loop's."""
    graph = tf.compat.v1.get_default_graph()
    while is_branch(graph):
        graph = enclosing_graph(graph)
    return graph


def outside(tensor: Tensor) -> Tensor:
    """Returns the outer tensor behind a function's captured input, or else `tensor` itself."""
    while tf.is_symbolic_tensor(tensor) and tensor.op.type == "Placeholder":
        captures = captures_of(tensor.graph)
        if (outer := next((e for e, inner in captures if inner is tensor), None)) is None:
            break
        tensor = outer
    return tensor


def note_on(thing: object, name: str, default: object) -> Any:
    """`setdefault` for an attribute of a graph or a tensor, which may have no __dict__."""
    if not hasattr(thing, name):
        setattr(thing, name, default)
    return getattr(thing, name)
