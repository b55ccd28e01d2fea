"""Runs a request under jit_compile=True, where every shape is fixed when XLA compiles."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from roundel.common._encoding import encode
from roundel.common._ops import Request
from roundel.common._process_sets import place_in
from roundel.common._xla import COLLECTIVE
from roundel.tensorflow import _xla

Pull = Callable[[Request, Sequence[Any], Sequence[Any], Sequence[Any]], list[Any]]
"""Gives the gradients of the inputs, from the request, the inputs, the results and theirs."""

_ADVICE_ON_ROWS = (
    "\nUnder jit_compile=True all ranks must bring equally many rows. Pad them, or communicate "
    "outside the compiled function. For sparse gradients, pass sparse_as_dense=True."
)
pulls: list[Pull] = []
"""Holds the one from _adjoints, which needs this module."""


def rows_of(tensor: Any) -> Any:
    return tf.concat([tf.shape(tensor), [1]], 0)[0]


def _rows_of_result(request: Request, rows: Any) -> Any:
    position, members = place_in(request.ranks)
    if request.kind == "allgather":
        return rows * members
    return (rows + members - 1 - position) // members if request.kind == "reducescatter" else rows


def _call(
    request: Request, tensors: Sequence[Any], rows: Sequence[Any] | None, advice: str
) -> tuple[list[Any], Any]:
    shapes = list(map(tf.shape, tensors))
    if request.kind not in ("allreduce", "broadcast"):
        counts = rows or [_rows_of_result(request, rows_of(tensor)) for tensor in tensors]
        shapes = [tf.concat([[n], shape[1:]], 0) for n, shape in zip(counts, shapes, strict=True)]
    attributes = {"request": encode(request, advice=advice, advice_on_rows=_ADVICE_ON_ROWS)}
    results, done = _xla.call(request.kind, COLLECTIVE, attributes, tensors, shapes)
    for result, shape in zip(results, shapes, strict=True):
        result.set_shape(tf.get_static_value(shape, partial=True))
    return results, done


def run_compiled(
    request: Request, tensors: Sequence[Any], rows: Sequence[Any] | None, advice: str
) -> Any:
    """Gives the results, or for a barrier its op. `rows` are the results', if the ranks differ."""
    if request.kind == "join":
        _xla.refuse_compilation("join", "it ends a rank's loop")
    if not tensors:
        return _call(request, [], None, advice)[1]
    if request.kind == "alltoall":
        if tensors[1].shape != [0]:
            _xla.refuse_compilation(
                "alltoall", "with splits, other ranks decide the result's shape"
            )
        members = place_in(request.ranks)[1]
        [received] = _differentiable(request, tensors[:1], rows, advice)
        return [received, tf.fill([members], rows_of(received) // members)]
    return _differentiable(request, tensors, rows, advice)


def _differentiable(
    request: Request, tensors: Sequence[Any], rows: Sequence[Any] | None, advice: str
) -> list[Any]:
    @tf.custom_gradient
    def forward(*inputs: Any) -> Any:
        results, _ = _call(request, list(map(tf.stop_gradient, inputs)), rows, advice)

        def backward(*gradients: Any) -> list[Any]:
            with _xla.compiling():
                return pulls[0](request, inputs, results, gradients)

        return results, backward

    return list(forward(*tensors))
