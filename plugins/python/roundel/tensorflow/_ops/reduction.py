"""Reduces tensors and IndexedSlices, with compression."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from roundel.common._compression import Compressor, split_compressor
from roundel.common._ops import Average, Request, Sum
from roundel.tensorflow._graph.table_parts import require_reducible
from roundel.tensorflow._ops.dispatch import run, start
from roundel.tensorflow._ops.rank_ops import member_count
from roundel.tensorflow._types import Gradient, Tensor


def stays_sparse(value: Gradient | None, op: int) -> bool:
    """Whether the value is reduced as rows. Only sums can leave out the rows that are zero."""
    return isinstance(value, tf.IndexedSlices) and op in (Average, Sum)


class DenseReduction:
    """A reduction that starts when it is constructed.

    The `extra` tensors travel before the others, uncompressed. `options` go to `start`.
    """

    def __init__(
        self,
        request: Request,
        tensors: Sequence[Tensor],
        compression: Compressor,
        extra: Sequence[Tensor] = (),
        **options: Any,
    ) -> None:
        in_engine, self._compressor = split_compressor(compression)
        packed = [self._compressor.compress(tf.convert_to_tensor(tensor)) for tensor in tensors]
        self._contexts = [context for _, context in packed]
        inputs = [*extra, *(tensor for tensor, _ in packed)]
        self.started = start(request._replace(compression=in_engine), inputs, **options)

    def finish(self) -> list[Tensor]:
        """Waits for the results, the extra ones first."""
        results = self.started.wait()
        extra = len(results) - len(self._contexts)
        return [
            *results[:extra],
            *map(self._compressor.decompress, results[extra:], self._contexts),
        ]


def _scaled(values: Tensor, request: Request) -> Tensor:
    factor = request.prescale * request.postscale
    if factor == 1 and request.op == Sum:
        return values
    dtype = tf.float64 if values.dtype.is_integer else values.dtype
    scaled = tf.cast(values, dtype) * factor if factor != 1 else tf.cast(values, dtype)
    if request.op == Average:
        scaled /= member_count(request.ranks, dtype)
    return tf.cast(scaled, values.dtype)


def reduce_sparse(
    request: Request, slices: Sequence[tf.IndexedSlices], compression: Compressor
) -> list[tf.IndexedSlices]:
    """Reduces by gathering the rows.

    Rows with the same index are not merged. One process would not merge them either, and Keras's
    clipping and optimizers give other results if they are.
    """
    packed = [compression.compress(part.values) for part in slices]
    indices = [tf.cast(part.indices, tf.int64) for part in slices]
    name = request.name and f"{request.name}.sparse"
    gathered = run(Request("allgather", name, request.ranks), indices + [v for v, _ in packed])
    return [
        tf.IndexedSlices(
            _scaled(compression.decompress(gathered[len(slices) + i], packed[i][1]), request),
            tf.cast(gathered[i], part.indices.dtype),
            part.dense_shape,
        )
        for i, part in enumerate(slices)
    ]


def reduce_group(
    request: Request, values: Sequence[Gradient], compression: Compressor
) -> list[Gradient]:
    for value in values:
        require_reducible(value)
    sparse = [request.kind == "allreduce" and stays_sparse(value, request.op) for value in values]
    dense = [value for value, is_sparse in zip(values, sparse, strict=True) if not is_sparse]
    slices = [value for value, is_sparse in zip(values, sparse, strict=True) if is_sparse]
    if dense:
        dense = DenseReduction(request, dense, compression, independent=True).finish()
    totals = iter(dense)
    rows = iter(reduce_sparse(request, slices, compression) if slices else [])
    return [next(rows if is_sparse else totals) for is_sparse in sparse]
