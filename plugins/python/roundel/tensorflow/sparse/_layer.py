"""What roundel.keras's ShardedEmbedding needs of a back end."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from roundel.common._compression import Unchanged
from roundel.tensorflow._types import Tensor
from roundel.tensorflow.sparse._keys import integers
from roundel.tensorflow.sparse._lookup import Matrix, all2all_dense_embedding, bags, lookup
from roundel.tensorflow.sparse._stock_operators import mask_of
from roundel.tensorflow.sparse._tables import DynamicVariable, TableInitializer, Variable, table_of


def create_table(
    rows: int | None, width: int, initializer: TableInitializer, **options: Any
) -> tf.Variable:
    if rows is None:
        return DynamicVariable(width, initializer, **options)
    return Variable(shape=(rows, width), initializer=initializer, **options)


def _map_ids(function: Callable[[Tensor], Tensor], ids: Matrix) -> Matrix:
    if isinstance(ids, tf.RaggedTensor):
        return ids.with_flat_values(function(ids.flat_values))
    if isinstance(ids, tf.SparseTensor):
        return ids.with_values(function(ids.values))
    return function(tf.convert_to_tensor(ids))


def look_up(
    table: tf.Variable,
    ids: Matrix,
    weights: Matrix | None,
    combiner: str | None,
    training: bool | Tensor | None,
    mask_zero: bool,
) -> Tensor:
    # The table is local if `to_local` has copied a subclass of the layer.
    if hasattr(table, "look_up_locally"):
        return table.look_up_locally(ids, weights, combiner, mask_zero)
    shard = table_of(table)

    def keys_of(given: Tensor) -> Tensor:
        keys = integers(shard, given)
        if combiner is None or not mask_zero:
            return keys
        return tf.where(mask_of(given), keys, tf.constant(shard.padding, tf.int64))

    ids = _map_ids(keys_of, ids)
    if combiner is not None:
        return lookup([bags(table, ids, weights, combiner)], training, Unchanged)[0]
    if weights is not None:
        raise ValueError("weights need a combiner")
    return all2all_dense_embedding(table, ids, training=training)
