"""Tells when a variable was last written, which TensorFlow does not record."""

import functools
import itertools
from collections.abc import Sequence

import tensorflow as tf

from roundel.common._keras.variables import anchor_of
from roundel.common._types import Function
from roundel.tensorflow._compat import read_only_inputs, wrap_variable_writes
from roundel.tensorflow._graph.call_hooks import Call, around_calls, note_on
from roundel.tensorflow._types import Tensor, Variable

now = itertools.count(1).__next__
"""A time later than all before."""


class _Writer:
    """Records when a function was last called, once for all the variables that it can write."""

    def __init__(self, graph: tf.Graph, arguments: Sequence[Tensor]) -> None:
        read_only = set(read_only_inputs(graph))
        captures = set(map(id, graph.internal_captures))
        self.called = 0
        self.written_arguments: list[int] = []
        for index, (inner, outer) in enumerate(zip(graph.inputs, arguments, strict=False)):
            if inner.dtype != tf.resource or index in read_only:
                continue
            if id(inner) in captures:
                note_on(outer, "_roundel_writers", []).append(self)
            else:
                self.written_arguments.append(index)


def last_write(variable: Variable) -> int:
    """Returns when the variable was last written. Calling a function that can write it counts."""
    handle = anchor_of(variable)
    calls = [writer.called for writer in getattr(handle, "_roundel_writers", ())]
    return max([getattr(handle, "_roundel_written", 0), *calls])


def note_write(handle: Tensor) -> None:
    if isinstance(handle, tf.Tensor):
        handle._roundel_written = now()


@around_calls
def _note_call(graph: tf.Graph, arguments: Sequence[Tensor], call: Call) -> Sequence[Tensor]:
    if tf.executing_eagerly():
        if (writer := getattr(graph, "_roundel_writer", None)) is None:
            writer = graph._roundel_writer = _Writer(graph, arguments)
        writer.called = now()
        for index in writer.written_arguments:
            note_write(arguments[index])
    return call()


def _noting(write: Function) -> Function:
    @functools.wraps(write)
    def noting(*args: object, **kwargs: object) -> object:
        note_write(args[0] if args else kwargs.get("resource", kwargs.get("ref")))
        return write(*args, **kwargs)

    return noting


wrap_variable_writes(_noting)
