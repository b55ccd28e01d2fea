"""A whole table, held in Keras's own `Embedding` layers."""

from __future__ import annotations

from typing import TYPE_CHECKING, NoReturn

import numpy as np
import tensorflow as tf

from roundel import _native
from roundel.common._keras.fit.forwarding import overriding
from roundel.tensorflow._dlpack import from_capsule
from roundel.tensorflow._tables.shard import TensorFlowShard
from roundel.tensorflow._types import Tensor
from roundel.tensorflow.sparse._keras_hooks import IS_KERAS_3, keras
from roundel.tensorflow.sparse._stock_operators import (
    is_ragged,
    is_sparse,
    is_symbolic,
    keys_of,
    mask_of,
    masked_key,
    may_have_gaps,
    ops,
    padded,
)

if TYPE_CHECKING:
    from keras import Layer

_FAN_OUT = 128
"""How many keys each step of the search compares."""
_NO_KEY = -(2**63) + 1
_MASKED = -(2.0**127)


def _holding(values: Tensor, mask_zero: bool = False) -> Layer:
    """Returns an Embedding whose variable takes over the memory of `values`."""
    name, held = values.dtype.name, [values]
    # Keras 3 would take the name "int8" for its own quantization.
    policy = keras.DTypePolicy(name) if IS_KERAS_3 else name
    layer = keras.layers.Embedding(*values.shape, mask_zero=mask_zero, dtype=policy)
    layer.embeddings_initializer = lambda *_args, **_kwargs: held.pop()
    layer.build((None,))
    layer.embeddings_initializer, layer.trainable = keras.initializers.Zeros(), False
    return layer


def _search_tree(keys: np.ndarray) -> list[Layer]:
    """Returns the levels from the root down. Each has the largest keys of the next one's rows."""
    rows = np.pad(keys, (0, -len(keys) % _FAN_OUT), "edge").reshape(-1, _FAN_OUT)
    above = _search_tree(rows[:, -1]) if len(rows) > 1 else []
    return [*above, _holding(tf.constant(rows if above else keys[None]))]


def refuse_keras_file(name: str) -> NoReturn:
    raise ValueError(
        f"a Keras file cannot hold the table of {name!r}, since a subclassed layer looks it up, or "
        "its ids are ragged or sparse: use model.export"
    )


class _Exportable(keras.layers.Layer):
    """A layer for places where its stock parts cannot become nodes of a Functional model."""

    def get_config(self) -> NoReturn:
        refuse_keras_file(self.name)


class LocalTable(_Exportable):
    def __init__(self, shard: TensorFlowShard, whole: _native.sparse.WholeTable) -> None:
        super().__init__(autocast=False, dtype="float32")
        self.padding, self.width = shard.padding, shard.width
        values = from_capsule(whole.values)
        keys = None if shard.rows is not None else from_capsule(whole.keys).numpy()
        scales = from_capsule(whole.scales) if values.dtype == tf.int8 else None
        if not len(values):
            values, keys, scales = tf.zeros([1, self.width]), np.zeros(1, np.int64), None
        self.rows = _holding(values)
        self.scales = None if scales is None else _holding(tf.reshape(scales, [-1, 1]))
        self.levels = [] if keys is None else _search_tree(keys)
        self.built = True

    def _search(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Returns where each key is or would be, and whether it is there."""
        at, wanted = keys * 0, ops.expand_dims(keys, -1)
        for level, below in zip(self.levels, [*self.levels[1:], self.rows], strict=True):
            candidates = level(at)
            smaller = ops.sum(ops.cast(ops.less(candidates, wanted), "int64"), -1)
            at = ops.minimum(at * _FAN_OUT + smaller, below.input_dim - 1)
        return at, ops.any(ops.equal(candidates, wanted), -1)

    def _rows_of(self, keys: Tensor) -> Tensor:
        at, kept = keys, []
        if self.levels:
            at, is_found = self._search(keys)
            kept.append(is_found)
        if self.padding is not None:
            kept.append(ops.not_equal(keys, self.padding))
            at = at * ops.cast(kept[-1], "int64")  # The padding id need not have a row.
        rows = self.rows(at)
        rows = rows if self.rows.dtype == "float32" else ops.cast(rows, "float32")
        rows = rows if self.scales is None else rows * self.scales(at)
        for condition in kept:
            rows = ops.where(ops.expand_dims(condition, -1), rows, 0.0)
        return rows

    def row_of(self, key: int) -> Tensor:
        """Reads one row at once. Keras 2's Embedding would first copy its variable."""
        values = tf.convert_to_tensor(self.rows.embeddings)
        with overriding(self.rows, call=lambda at: tf.gather(values, at)):
            return self._rows_of(tf.constant([key], tf.int64))

    def _pool(self, ids: Tensor, weights: Tensor | None, combiner: str, mask_zero: bool) -> Tensor:
        given = keys_of(ids)
        keys, left_out = padded(given), {self.padding, masked_key(ids) if mask_zero else None}
        if weights is not None:
            factors = padded(ops.cast(weights, "float32"))
        elif not may_have_gaps(given):
            factors = ops.cast(ops.equal(keys, keys), "float32")
        else:  # This layer gives 1 for each id that is present.
            factors = ops.cast(padded(keras.layers.Hashing(2, _NO_KEY)(given)), "float32")
        for key in sorted(key for key in left_out if key is not None):
            factors = factors * ops.cast(ops.not_equal(keys, key), "float32")
        factors = ops.expand_dims(factors, -1)
        total = ops.sum(self._rows_of(keys) * factors, 1)
        if combiner == "sum":
            return total
        if combiner == "mean":
            return ops.divide_no_nan(total, ops.sum(factors, 1))
        return ops.divide_no_nan(total, ops.sqrt(ops.sum(factors * factors, 1)))

    def look_up_locally(
        self,
        ids: Tensor,
        weights: Tensor | None = None,
        combiner: str | None = None,
        mask_zero: bool = False,
    ) -> Tensor:
        if not (is_symbolic(ids) or is_ragged(ids) or is_sparse(ids)):
            ids = tf.convert_to_tensor(ids)
        if combiner is not None:
            return self._pool(ids, weights, combiner, mask_zero)
        if is_ragged(ids):
            return ids.with_flat_values(self._rows_of(keys_of(ids.flat_values)))
        return self._rows_of(keys_of(ids))


class LocalEmbedding(_Exportable):
    """Takes the place of a ShardedEmbedding."""

    def __init__(self, layer: Layer, table: LocalTable) -> None:
        super().__init__(name=layer.name, autocast=False, dtype="float32")
        self.table, self.combiner, self.mask_zero = table, layer.combiner, layer.mask_zero
        self.supports_masking = self.mask_zero
        self.result = keras.layers.Activation("linear", dtype=layer.compute_dtype, name=layer.name)
        self.built = True

    def call(
        self, inputs: Tensor, weights: Tensor | None = None, training: object = None
    ) -> Tensor:
        rows = self.table.look_up_locally(inputs, weights, self.combiner, self.mask_zero)
        return tf.cast(rows, self.result.compute_dtype)

    def compute_mask(self, inputs: Tensor, mask: object = None) -> Tensor | None:
        return mask_of(inputs) if self.mask_zero and self.combiner is None else None

    def compute_output_shape(
        self, inputs_shape: tuple[int | None, ...], weights_shape: object = None
    ) -> tuple[int | None, ...]:
        return (*(inputs_shape if self.combiner is None else inputs_shape[:1]), self.table.width)

    def as_nodes(self, inputs: Tensor, weights: Tensor | None = None, **_: object) -> Tensor:
        """Like a call on symbolic tensors, but leaves only stock nodes in the graph."""
        if (is_ragged(inputs) and self.combiner is None) or (is_sparse(inputs) and not IS_KERAS_3):
            return self(inputs, weights)  # Keras has no operators for these.
        rows = self.table.look_up_locally(inputs, weights, self.combiner, self.mask_zero)
        mask = self.compute_mask(inputs)
        return self.result(rows if mask is None else self._with_mask(rows, mask, inputs))

    def _with_mask(self, rows: Tensor, mask: Tensor, ids: Tensor) -> Tensor:
        """Attaches a Keras mask to the rows, which only Masking and Embedding layers can do.

        Masking sets the masked rows to zero, so an Embedding adds their values back.
        """
        marked = ops.where(ops.expand_dims(mask, -1), rows, _MASKED)
        cleared = keras.layers.Masking(_MASKED, dtype="float32")(marked)
        masked_row = self.table.row_of(masked_key(ids))
        refill = _holding(tf.pad(masked_row, [[0, 1], [0, 0]]), mask_zero=True)
        return keras.layers.Add(dtype="float32")([cleared, refill(ops.cast(mask, "int32"))])
