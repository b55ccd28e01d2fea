"""Checks that a step applies exactly the gradient that backward has computed for a table.

A rank that has joined applies all that it has received from backward since the last step. It cannot
see that the program has changed a gradient, dropped one, or applied one twice.
"""

from collections.abc import Mapping

import tensorflow as tf

from roundel import _native
from roundel.common._ops import Request, Sum
from roundel.tensorflow._graph.call_hooks import outside
from roundel.tensorflow._graph.control_flow import hidden_variable, require
from roundel.tensorflow._graph.marks import check_at_each_call, mark_behind
from roundel.tensorflow._graph.origins import tagged_tensor_of
from roundel.tensorflow._ops.dispatch import run
from roundel.tensorflow._tables.shard import TensorFlowShard
from roundel.tensorflow._types import Gradient, Tensor

UNEDITED = "_roundel_unedited"
_JOINED = (
    "the program has changed the gradient of a table, dropped one or applied one twice, and a rank "
    "that has joined cannot do the same to its rows: apply each gradient once and as it is, and "
    "scale the loss or use backward_passes_per_step instead; or give all ranks equally many "
    "batches, which may be empty"
)


def _mark_unedited(gradient: Gradient) -> None:
    setattr(tagged_tensor_of(gradient), UNEDITED, True)


def _counter_of(shard: TensorFlowShard) -> tf.Variable:
    if shard.unapplied_gradients is None:
        shard.unapplied_gradients = hidden_variable(lambda: tf.zeros((), tf.int64))
    return shard.unapplied_gradients


def note_gradient(gradient: Gradient, shard: TensorFlowShard) -> None:
    """Call it for each gradient that backward computes for this table."""
    _mark_unedited(gradient)
    if _native.size() > 1:
        _counter_of(shard).assign_add(1, read_value=False)


def _has_mark(values: Tensor) -> bool:
    return bool(mark_behind(outside(values), UNEDITED))


def keep_unedited(gradient: Gradient | None, result: Gradient) -> Gradient:
    """Returns `result`, a multiple of the gradient. Joined ranks get the factor at the step."""
    if isinstance(gradient, tf.IndexedSlices) and _has_mark(gradient.values):
        _mark_unedited(result)
    return result


def _is_argument(values: Tensor) -> bool:
    return bool(tf.is_symbolic_tensor(values) and values.op.type == "Placeholder")


def _is_unedited(gradient: Gradient) -> bool | Tensor:
    values = outside(tagged_tensor_of(gradient))
    if _has_mark(values) or not _is_argument(values):
        return _has_mark(values)
    answer = hidden_variable(lambda: False)

    def note(given: Tensor) -> None:
        if not _is_argument(given):
            answer.assign(_has_mark(given))

    check_at_each_call(values, UNEDITED, note)
    return answer.read_value()


def refuse_edits_after_join(gradients: Mapping[TensorFlowShard, Gradient]) -> list[tf.Operation]:
    """All ranks that have not joined must call it, since only some may have changed a gradient."""
    if _native.size() == 1:
        return []
    counters = list(map(_counter_of, gradients))
    is_once = tf.reduce_all(tf.equal(tf.stack([each.read_value() for each in counters]), 1))
    for counter in counters:
        counter.assign(0, read_value=False)
    is_edited = ~(is_once & tf.reduce_all(list(map(_is_unedited, gradients.values()))))
    own = tf.stack([1, tf.cast(is_edited, tf.int32)])
    [totals] = run(Request("allreduce", "roundel.tables.edits", (), Sum), [own])
    return [require(tf.equal(totals[0], _native.size()) | tf.equal(totals[1], 0), _JOINED)]
