"""Marks on tensors, which follow them into and out of functions."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import tensorflow as tf

from roundel.tensorflow._graph.call_hooks import Call, around_calls, note_on
from roundel.tensorflow._types import Tensor

Check: TypeAlias = Callable[[Tensor], None]


def mark_behind(tensor: Tensor, mark: str) -> object:
    """Returns the tensor's attribute named `mark`, looking through Identity ops, or else None."""
    while not hasattr(tensor, mark) and tf.is_symbolic_tensor(tensor):
        if tensor.op.type != "Identity":
            break
        tensor = tensor.op.inputs[0]
    return getattr(tensor, mark, None)


def check_at_each_call(tensor: Tensor, mark: str, check: Check) -> None:
    """Checks the tensor. If it is a function's argument, each call checks what it is given."""
    check(tensor)
    if tf.is_symbolic_tensor(tensor) and tensor.op.type == "Placeholder":
        note_on(tensor.graph, f"{mark}_checks", {})[tensor.op] = check


def follow_through_calls(mark: str) -> None:
    """Has functions repeat their checks of this mark, and hand it on to their results."""
    checks_name, results_name = f"{mark}_checks", f"{mark}_results"

    @around_calls
    def follow(
        graph: tf.Graph, arguments: Sequence[Tensor], _is_eager: bool, call: Call
    ) -> Sequence[Tensor]:
        if checks := getattr(graph, checks_name, None):
            for inner, outer in zip(graph.inputs, arguments, strict=False):
                if inner.op in checks:
                    check_at_each_call(outer, mark, checks[inner.op])
        if (results := getattr(graph, results_name, None)) is None:
            values = enumerate(mark_behind(output, mark) for output in graph.outputs)
            results = note_on(graph, results_name, [pair for pair in values if pair[1]])
        outputs = call()
        for index, value in results:
            setattr(outputs[index], mark, value)
        return outputs
