"""Cuts batches into rows."""

import tensorflow as tf

from roundel.tensorflow._strategy.packing import Nest
from roundel.tensorflow._types import Tensor

_BATCHED = tf.Tensor | tf.RaggedTensor | tf.SparseTensor
_BATCHED_SPECS = tf.TensorSpec | tf.RaggedTensorSpec | tf.SparseTensorSpec


def batched_specs(specs: Nest) -> list[tf.TypeSpec]:
    return [spec for spec in tf.nest.flatten(specs) if isinstance(spec, _BATCHED_SPECS)]


def with_rows(specs: Nest, rows: int | None) -> Nest:
    """Returns a batch's specs with their first dimension set to `rows`."""

    def change(spec: tf.TypeSpec) -> tf.TypeSpec:
        if not isinstance(spec, _BATCHED_SPECS) or not spec.shape.rank:
            return spec
        shape = [rows, *spec.shape[1:]]
        if isinstance(spec, tf.RaggedTensorSpec):
            return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
        return type(spec)(shape, spec.dtype)

    return tf.nest.map_structure(change, specs)


def _row_count(batch: Nest) -> Tensor:
    """Returns the batch's number of rows. The op fails if its tensors disagree on that."""
    first, *others = (
        tf.cast(leaf.nrows() if isinstance(leaf, tf.RaggedTensor) else tf.shape(leaf)[0], tf.int64)
        for leaf in tf.nest.flatten(batch)
        if isinstance(leaf, _BATCHED)
    )
    message = "a batch can be split among the ranks only if all its tensors have equally many rows"
    with tf.control_dependencies([tf.debugging.assert_equal(n, first, message) for n in others]):
        return tf.identity(first)


def _rows_of(batch: Nest, begin: Tensor, end: Tensor) -> Nest:
    """Returns the batch's rows from `begin` to `end`. A scalar has no rows, and becomes zero."""

    def cut(leaf: object) -> object:
        if isinstance(leaf, tf.SparseTensor):
            rest = leaf.dense_shape[1:]
            start, size = tf.concat([[begin], 0 * rest], 0), tf.concat([[end - begin], rest], 0)
            return tf.sparse.slice(leaf, start, size)
        if isinstance(leaf, tf.RaggedTensor):
            return tf.gather(leaf, tf.range(begin, end))
        if isinstance(leaf, tf.Tensor):
            return tf.zeros_like(leaf) if leaf.shape.rank == 0 else leaf[begin:end]
        return leaf

    return tf.nest.map_structure(cut, batch)


def shares_of(batch: Nest, ranks: int) -> list[Nest]:
    """Splits the batch into one share for each rank.

    As under TensorFlow's MirroredStrategy, the last shares may be shorter, or empty.
    """
    rows = _row_count(batch)
    bounds = tf.unstack(tf.minimum(-(-rows // ranks) * tf.range(ranks + 1, dtype=tf.int64), rows))
    return [_rows_of(batch, *bounds[rank : rank + 2]) for rank in range(ranks)]


def emptied(batch: Nest) -> Nest:
    zero = tf.constant(0, tf.int64)
    return _rows_of(batch, zero, zero)
