"""Pools rows on a GPU, with ops that TensorFlow differentiates."""

import tensorflow as tf

from roundel import _native
from roundel.tensorflow._tables.gpu_exchange import count_below
from roundel.tensorflow._types import Tensor
from roundel.tensorflow.sparse._feature import Feature

_Pooling = _native.sparse.Pooling


def _factors(pooling: _Pooling, weights: Tensor, bags: Tensor, count: Tensor) -> Tensor:
    """Returns one over each bag's divisor, or zero where that is zero."""
    terms = tf.cast(weights, tf.float64)
    is_mean = pooling == _Pooling.mean
    totals = tf.math.unsorted_segment_sum(terms if is_mean else tf.square(terms), bags, count)
    is_zero = tf.equal(totals, 0)
    # Dividing by zero would make the gradient NaN, even where the result is not used.
    totals = tf.where(is_zero, tf.ones_like(totals), totals)
    factors = tf.math.reciprocal(totals) if is_mean else tf.math.rsqrt(totals)
    return tf.where(is_zero, 0.0, tf.cast(factors, tf.float32))


def pool(feature: Feature, rows: Tensor) -> Tensor:
    """Returns the feature's output, given a row for each id. Those of padding are zero."""
    shard, ids, pooling, offsets, weights, _ = feature
    if offsets is None:
        return tf.reshape(rows, tf.concat([tf.shape(ids), [shard.width]], 0))
    ends, count = tf.cast(offsets[1:], tf.int64), tf.size(offsets) - 1
    bags = count_below(ends, tf.range(1, tf.size(ids, tf.int64) + 1))
    if weights is None and pooling == _Pooling.sum:
        return tf.math.unsorted_segment_sum(rows, bags, count)
    weights = tf.ones([tf.size(ids)]) if weights is None else tf.reshape(weights, [-1])
    if shard.padding is not None:
        is_padding = tf.equal(tf.reshape(tf.cast(ids, tf.int64), [-1]), shard.padding)
        weights = tf.where(is_padding, 0.0, weights)
    if feature.weights is not None:
        rows *= weights[:, None]
    sums = tf.math.unsorted_segment_sum(rows, bags, count)
    if pooling == _Pooling.sum:
        return sums
    return sums * _factors(pooling, weights, bags, count)[:, None]
