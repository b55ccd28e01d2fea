"""The reductions and gathers of tf.distribute, on Roundel's collectives."""

from collections.abc import Iterable
from typing import TypeAlias

import tensorflow as tf

from roundel import _native
from roundel.common._ops import Request, Sum
from roundel.tensorflow._compression import Compression
from roundel.tensorflow._ops.collectives import allgather, broadcast
from roundel.tensorflow._ops.dispatch import run
from roundel.tensorflow._ops.reduction import reduce_group
from roundel.tensorflow._strategy.batches import with_rows
from roundel.tensorflow._strategy.packing import Nest, pack, unpack
from roundel.tensorflow._types import Gradient, Tensor

ReduceOp: TypeAlias = tf.distribute.ReduceOp


def _own(value: object) -> Tensor:
    """Returns the value as a tensor. For an ON_READ variable, that is this replica's part."""
    value = getattr(getattr(value, "handle", None), "_roundel_local", lambda: value)()
    is_composite = isinstance(value, tf.IndexedSlices | tf.RaggedTensor | tf.SparseTensor)
    return value if is_composite else tf.convert_to_tensor(value)


def own_values(values: Iterable[object]) -> list[Gradient | None]:
    return [None if value is None else _own(value) for value in values]


def _divided(total: Gradient) -> Gradient:
    if isinstance(total, tf.IndexedSlices):
        return tf.IndexedSlices(_divided(total.values), total.indices, total.dense_shape)
    return total / _native.size()


def reduce(op: ReduceOp | str, values: Nest, name: str | None = None) -> Nest:
    op = ReduceOp(op.upper()) if isinstance(op, str) else op
    flat = list(map(_own, tf.nest.flatten(values)))
    totals = reduce_group(Request("allreduce", name, (), Sum), flat, Compression.none)
    return tf.nest.pack_sequence_as(
        values, totals if op == ReduceOp.SUM else list(map(_divided, totals))
    )


def aggregate(
    aggregation: tf.VariableAggregation, value: Tensor, name: str | None = None
) -> Tensor:
    if aggregation == tf.VariableAggregation.ONLY_FIRST_REPLICA:
        return broadcast(value, 0, name)
    return reduce(aggregation.name, value, name)


def _gather_packed(value: Tensor, axis: int) -> Tensor:
    """Allgathers a string, ragged or sparse tensor as bytes, since the engine lacks those types."""
    data = pack(value)
    data, lengths = run(Request("allgather", None, ()), [data, tf.size(data, tf.int64)[None]])
    spec = with_rows(tf.type_spec_from_value(value), None)
    parts = [unpack(part, spec) for part in tf.split(data, lengths, num=_native.size())]
    is_sparse = isinstance(value, tf.SparseTensor)
    return tf.sparse.concat(axis, parts) if is_sparse else tf.concat(parts, axis)


def _gather(value: object, axis: int) -> Tensor:
    tensor: Tensor = _own(value)
    if isinstance(tensor, tf.IndexedSlices):
        raise NotImplementedError("gather does not support IndexedSlices")
    if tensor.shape.rank is not None and not 0 <= axis < tensor.shape.rank:
        raise ValueError(f"cannot gather a tensor of shape {tensor.shape} along axis {axis}")
    if not isinstance(tensor, tf.Tensor):
        return _gather_packed(tensor, axis)
    if axis:
        swap = tf.experimental.numpy.swapaxes
        return swap(_gather(swap(tensor, 0, axis), 0), 0, axis)
    return _gather_packed(tensor, 0) if tensor.dtype == tf.string else allgather(tensor)


def gather(values: Nest, axis: int) -> Nest:
    return tf.nest.map_structure(lambda value: _gather(value, axis), values)
