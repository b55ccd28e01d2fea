"""What roundel.keras's ShardedEmbedding needs of a back end."""

from typing import Any

import tensorflow as tf

from roundel.common._compression import Unchanged
from roundel.tensorflow._types import Tensor
from roundel.tensorflow.sparse._lookup import all2all_dense_embedding, bags, lookup
from roundel.tensorflow.sparse._tables import DynamicVariable, TableInitializer, Variable


def create_table(
    rows: int | None, width: int, initializer: TableInitializer, **options: Any
) -> tf.Variable:
    if rows is None:
        return DynamicVariable(width, initializer, **options)
    return Variable(shape=(rows, width), initializer=initializer, **options)


def look_up(
    table: tf.Variable,
    ids: Tensor,
    weights: Tensor | None,
    combiner: str | None,
    training: bool | Tensor | None,
) -> Tensor:
    ids = tf.cast(ids, tf.int64)
    if combiner is not None:
        return lookup([bags(table, ids, weights, combiner)], training, Unchanged)[0]
    if weights is not None:
        raise ValueError("weights need a combiner")
    return all2all_dense_embedding(table, ids, training=training)
