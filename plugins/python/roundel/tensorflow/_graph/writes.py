"""Tells when a variable was last written, which TensorFlow does not record."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

import tensorflow as tf

from roundel.common._types import Function
from roundel.tensorflow._compat import (
    captured_inputs,
    read_only_inputs,
    resources_used_by,
    wrap_variable_writes,
)
from roundel.tensorflow._graph.call_hooks import Call, around_calls, note_on
from roundel.tensorflow._types import Tensor

now = itertools.count(1).__next__
"""Returns a number greater than all that it has returned before."""

_FORWARDS = re.compile("(Ref)?(Switch|Enter|Identity)$")


class WriteRecord:
    """When a function or a fetch last ran. All variables that it can write share this record."""

    def __init__(self, handles: Iterable[Tensor]) -> None:
        self.called = 0
        for handle in handles:
            note_on(handle, "_roundel_writers", []).append(self)


def is_v1_handle(tensor: Tensor) -> bool:
    return tensor.op.type in ("VarHandleOp", "VariableV2") and not tensor.graph.building_function


def written_by(op: tf.Operation) -> Iterator[Tensor]:
    """Yields the handles of the v1 variables that the op may write."""
    if _FORWARDS.match(op.type):
        return
    targets = list(resources_used_by(op)[1])
    if any(tensor.dtype != tensor.dtype.base_dtype for tensor in op.inputs[:1]):
        targets += op.inputs[:1] if op.op_def.input_arg[0].is_ref else []
    for target in targets:
        while target.op.inputs:
            target = target.op.inputs[0]
        if is_v1_handle(target):
            yield target


def _writes_of(graph: tf.Graph, arguments: Sequence[Tensor]) -> tuple[WriteRecord, list[int]]:
    """Returns a function's writer of captured variables, and the arguments that it may write."""
    read_only, captures = set(read_only_inputs(graph)), set(map(id, captured_inputs(graph)))
    inputs = dict(enumerate(graph.inputs[: len(arguments)]))
    written = {i for i, inner in inputs.items() if inner.dtype == tf.resource} - read_only
    captured = {i for i in written if id(inputs[i]) in captures}
    return WriteRecord(arguments[i] for i in captured), sorted(written - captured)


def last_write(handle: Tensor) -> int:
    """Returns when its variable was last written. Running a graph that can write it counts."""
    latest: int = getattr(handle, "_roundel_written", 0)
    for writer in getattr(handle, "_roundel_writers", ()):
        latest = max(latest, writer.called)
    return latest


def note_write(handle: Tensor) -> None:
    if isinstance(handle, tf.Tensor):
        handle._roundel_written = now()


@around_calls
def _note_call(
    graph: tf.Graph, arguments: Sequence[Tensor], is_eager: bool, call: Call
) -> Sequence[Tensor]:
    if is_eager:
        if not hasattr(graph, "_roundel_writes"):
            graph._roundel_writes = _writes_of(graph, arguments)
        writer, written_arguments = graph._roundel_writes
        writer.called = now()
        for index in written_arguments:
            note_write(arguments[index])
    return call()


def _noting(write: Function) -> Function:
    @functools.wraps(write)
    def noting(*args: object, **kwargs: object) -> object:
        note_write(args[0] if args else kwargs.get("resource", kwargs.get("ref")))
        return write(*args, **kwargs)

    return noting


wrap_variable_writes(_noting)
