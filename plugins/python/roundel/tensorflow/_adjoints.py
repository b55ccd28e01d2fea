"""The gradients of the ops, by Horovod's conventions."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from roundel.common._adjoints import backward_of
from roundel.common._encoding import decode
from roundel.common._ops import Request, Sum
from roundel.tensorflow._compiled import rows_of
from roundel.tensorflow._library import Tensor, run
from roundel.tensorflow._place import member_count, rank_op


def _own_rows(request: Request, means: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
    """This rank's part of what an allgather of `inputs` gave."""
    rank = rank_op()
    counts = list(map(rows_of, inputs))
    name = request.name and f"{request.name}.rows"
    [table] = run(Request("allgather", name, request.ranks), [tf.stack([rank, *counts])[None]])
    firsts = tf.reduce_sum(tf.where(table[:, :1] < rank, table[:, 1:], 0), 0)
    return [
        tf.reshape(tf.gather(mean, firsts[i] + tf.range(counts[i])), tf.shape(inputs[i]))
        for i, mean in enumerate(means)
    ]


def _pull(forward: Request, gradients: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
    request = backward_of(forward)
    if forward.kind == "allreduce":
        return run(request, gradients)
    if forward.kind == "reducescatter":
        scaled = [gradient * (forward.prescale * forward.postscale) for gradient in gradients]
        if forward.op == Sum:
            scaled = [g * member_count(forward.ranks, g.dtype) for g in scaled]
        return run(request, scaled, list(map(rows_of, inputs)))
    means = run(request, gradients)
    if forward.kind == "allgather":
        return _own_rows(request, means, inputs)
    is_root = tf.equal(rank_op(), forward.root)
    return [tf.where(is_root, mean, tf.zeros_like(mean)) for mean in means]


def input_gradients(
    forward: Request, inputs: Sequence[Tensor], results: Sequence[Tensor], gradients: Sequence[Any]
) -> list[Any]:
    """An alltoall's second result, if it has one, holds the received splits."""
    wanted = [i for i, t in enumerate(inputs) if t.dtype.is_floating or t.dtype.is_complex]
    # Every rank must bring every tensor, whichever of the results it has used.
    given = [tf.zeros_like(results[i]) if gradients[i] is None else gradients[i] for i in wanted]
    given = [tf.convert_to_tensor(gradient) for gradient in given]
    if not wanted:
        pulled = []
    elif forward.kind == "alltoall":
        splits = results[1] if len(results) > 1 else tf.zeros([0], tf.int32)
        pulled = run(backward_of(forward), [*given, splits])[:1]
    else:
        pulled = _pull(forward, given, [inputs[i] for i in wanted])
    by_index = dict(zip(wanted, pulled, strict=True))
    if not tf.executing_eagerly():
        for index, gradient in by_index.items():
            gradient.set_shape(inputs[index].shape)
    return [by_index.get(index) for index in range(len(inputs))]


@tf.RegisterGradient("RoundelWait")
def _wait_gradient(op: Any, *gradients: Any) -> list[Any]:
    # The op may have come from a SavedModel.
    forward = decode(tf.get_static_value(op.inputs[0]).tobytes())
    return [None, None, *input_gradients(forward, op.inputs[2:], op.outputs, gradients)]


@tf.RegisterGradient("RoundelStart")
def _start_gradient(_op: Any, _ticket: Any, *gradients: Any) -> list[Any]:
    return [None, *gradients]


tf.no_gradient("RoundelPlace")
tf.no_gradient("RoundelStamps")
