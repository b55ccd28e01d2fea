"""Tells a table's gradient as a tape gave it from one that the program has changed.

A rank that has joined applies the rows that it has received, so it would miss such a change.
"""

from collections.abc import Sequence

import tensorflow as tf

from roundel import _native
from roundel.common._ops import Request, Sum
from roundel.tensorflow._graph.call_hooks import outside
from roundel.tensorflow._graph.control_flow import hidden_variable, require
from roundel.tensorflow._graph.marks import check_at_each_call, mark_behind
from roundel.tensorflow._graph.origins import carrier_of
from roundel.tensorflow._ops.dispatch import run
from roundel.tensorflow._types import Gradient, Tensor

UNEDITED = "_roundel_unedited"
_JOINED = (
    "the program has changed the gradient of a table, and that cannot reach the rows of a rank "
    "that has joined: scale the loss instead, add up passes with backward_passes_per_step, or give "
    "all ranks equally many batches, which may be empty"
)


def mark_unedited(gradient: Gradient) -> None:
    setattr(carrier_of(gradient), UNEDITED, True)


def _has_mark(values: Tensor) -> bool:
    return bool(mark_behind(outside(values), UNEDITED))


def keep_unedited(gradient: Gradient | None, result: Gradient) -> Gradient:
    """Returns `result`, which is the gradient times a factor that the step tells joined ranks."""
    if isinstance(gradient, tf.IndexedSlices) and _has_mark(gradient.values):
        mark_unedited(result)
    return result


def _is_argument(values: Tensor) -> bool:
    return bool(tf.is_symbolic_tensor(values) and values.op.type == "Placeholder")


def _is_unedited(gradient: Gradient) -> bool | Tensor:
    values = outside(carrier_of(gradient))
    if _has_mark(values) or not _is_argument(values):
        return _has_mark(values)
    answer = hidden_variable(lambda: False)

    def note(given: Tensor) -> None:
        if not _is_argument(given):
            answer.assign(_has_mark(given))

    check_at_each_call(values, UNEDITED, note)
    return answer.read_value()


def refuse_edits_after_join(gradients: Sequence[Gradient]) -> list[tf.Operation]:
    """All ranks that have not joined must call it, since only some may have changed a gradient."""
    if _native.size() == 1:
        return []
    is_edited = ~tf.reduce_all(list(map(_is_unedited, gradients)))
    own = tf.stack([1, tf.cast(is_edited, tf.int32)])
    [totals] = run(Request("allreduce", "roundel.tables.edits", (), Sum), [own])
    return [require(tf.equal(totals[0], _native.size()) | tf.equal(totals[1], 0), _JOINED)]
