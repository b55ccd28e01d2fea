"""The gradients of the ops."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from roundel.common._gradients.adjoints import needs_inputs, pull_back, weigh
from roundel.common._lists import at, put
from roundel.common._ops import Request
from roundel.common._plugins.encoding import decode
from roundel.tensorflow._graph.control_flow import require
from roundel.tensorflow._ops.checksums import are_equal
from roundel.tensorflow._ops.compiled import register_gradient, rows_of
from roundel.tensorflow._ops.dispatch import run
from roundel.tensorflow._ops.rank_ops import member_count, rank_op
from roundel.tensorflow._ops.unnamed import CallSite, gradient_of_started, without_position
from roundel.tensorflow._types import Gradient, Tensor

_MISPAIRED = (
    "Mismatched gradients: the ranks are in the backwards of different unnamed collectives. All "
    "ranks' losses must use the results of the same calls: add 0 * tf.reduce_sum(result) for one "
    "that a rank does not need"
)


class _Backward:
    """The backward of one call. `splits` are those that an alltoall has received."""

    def __init__(
        self, forward: Request, inputs: list[Tensor], splits: Tensor | None = None
    ) -> None:
        self._ranks, self._inputs, self._splits = forward.ranks, inputs, splits

    def run(self, request: Request, arrays: Sequence[Tensor]) -> list[Tensor]:
        if request.kind == "alltoall":
            return run(request, [*arrays, self._splits])[:1]
        rows = list(map(rows_of, self._inputs)) if request.kind == "allgather" else None
        return run(request, arrays, rows)

    def own_rows(self, request: Request, arrays: Sequence[Tensor]) -> list[Tensor]:
        sums, rank, counts = self.run(request, arrays), rank_op(), list(map(rows_of, self._inputs))
        name = request.name and f"{request.name}.rows"
        [table] = run(Request("allgather", name, request.ranks), [tf.stack([rank, *counts])[None]])
        firsts = tf.reduce_sum(tf.where(table[:, :1] < rank, table[:, 1:], 0), 0)
        return [
            tf.reshape(tf.gather(total, firsts[i] + tf.range(counts[i])), tf.shape(self._inputs[i]))
            for i, total in enumerate(sums)
        ]

    def keep_on_root(self, array: Tensor, root: int) -> Tensor:
        return tf.where(tf.equal(rank_op(), root), array, tf.zeros_like(array))

    def member_count(self, like: Tensor) -> Tensor:
        return member_count(self._ranks, like.dtype)

    def equal(self, array: Tensor, other: Tensor) -> Tensor:
        return tf.cast(tf.equal(array, other), array.dtype)


def _differentiable(inputs: Sequence[Tensor]) -> list[int]:
    return [i for i, t in enumerate(inputs) if t.dtype.is_floating or t.dtype.is_complex]


def _pulled_back(
    forward: Request,
    inputs: Sequence[Tensor],
    results: Sequence[Tensor],
    gradients: Sequence[Gradient | None],
) -> list[Gradient | None]:
    """Returns the gradients of a collective's inputs, given those of its results.

    An alltoall's second result, if it has one, holds the received splits.
    """
    pulled: list[Any] = [None] * len(inputs)
    if not (wanted := _differentiable(inputs)):
        return pulled
    # Every rank must send a gradient for every input, even for results that it has not used.
    given = [tf.zeros_like(results[i]) if gradients[i] is None else gradients[i] for i in wanted]
    is_split = forward.kind == "alltoall" and len(results) > 1
    splits = results[1] if is_split else tf.zeros([0], tf.int32)
    backward = _Backward(forward, at(wanted, inputs), splits)
    put(pulled, wanted, pull_back(backward, forward, list(map(tf.convert_to_tensor, given))))
    if not tf.executing_eagerly():
        for index in wanted:
            pulled[index].set_shape(inputs[index].shape)
    return pulled


def _weighed(
    forward: Request, inputs: Sequence[Tensor], gradients: Sequence[Gradient | None]
) -> list[Gradient | None]:
    weighed = list(gradients)
    if needs_inputs(forward) and (wanted := _differentiable(inputs)):
        own = at(wanted, inputs)
        put(weighed, wanted, weigh(_Backward(forward, own), forward, at(wanted, gradients), own))
    return weighed


@register_gradient
def _compiled_gradient(
    forward: Request,
    call_site: CallSite | None,
    inputs: Sequence[Tensor],
    results: Sequence[Tensor],
    gradients: Sequence[Gradient | None],
) -> list[Gradient | None]:
    """The gradient under XLA. Only an unnamed call has a `call_site`."""
    if call_site is not None:
        forward = forward._replace(name=call_site.name)
        if (age := call_site.calls_since()) is not None:
            require(are_equal([age], forward.ranks), _MISPAIRED)
    return _weighed(forward, inputs, _pulled_back(forward, inputs, results, gradients))


def _request_of(op: tf.Operation) -> Request:
    # The op may have come from a SavedModel.
    return decode(without_position(op.inputs[0]))


@tf.RegisterGradient("RoundelWait")
@tf.RegisterGradient("RoundelWaitBlocking")
@tf.RegisterGradient("RoundelWaitOnDevice")
def _wait_gradient(op: tf.Operation, *gradients: Gradient | None) -> list[Gradient | None]:
    with gradient_of_started(forward := _request_of(op), op.inputs[1]):
        return [None, None, *_pulled_back(forward, op.inputs[2:], op.outputs, gradients)]


@tf.RegisterGradient("RoundelStart")
@tf.RegisterGradient("RoundelStartOnDevice")
def _start_gradient(
    op: tf.Operation, _op_handle: Tensor | None, *gradients: Gradient | None
) -> list[Gradient | None]:
    # Only this op has the inputs' values: the buffers that Wait gets may have been overwritten.
    with gradient_of_started(forward := _request_of(op), op.outputs[0]):
        return [None, *_weighed(forward, op.inputs[1:], gradients)]


tf.no_gradient("RoundelPlace")
