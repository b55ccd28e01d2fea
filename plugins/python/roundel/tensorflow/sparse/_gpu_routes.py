"""Finds the distinct ids of a lookup and their owners, on a GPU."""

from collections.abc import Sequence

import tensorflow as tf

from roundel import _native
from roundel.tensorflow._tables.gpu_exchange import Group, count_below, distinct_keys, starts_of
from roundel.tensorflow._tables.shard import TensorFlowShard
from roundel.tensorflow._types import Tensor
from roundel.tensorflow.sparse._feature import Feature


def _flat_ids(feature: Feature) -> Tensor:
    return tf.reshape(tf.cast(feature.ids, tf.int64), [-1])


def is_invalid(feature: Feature) -> Tensor:
    """Whether the engine would refuse an id or an offset."""
    ids, shard = _flat_ids(feature), feature.shard
    wrong = (ids < 0) | (ids >= shard.rows)
    if shard.padding is not None:
        wrong &= tf.not_equal(ids, shard.padding)
    if feature.offsets is not None:
        offsets, count = tf.cast(feature.offsets, tf.int64), tf.size(ids, tf.int64)
        ends = tf.not_equal(offsets[:1], 0) | tf.not_equal(offsets[-1:], count)
        wrong = tf.concat([wrong, ends, offsets[1:] < offsets[:-1]], 0)
    return tf.reduce_any(wrong)


class Routes:
    """The distinct keys that some features need of one group, ordered by their owners."""

    def __init__(self, group: Group[TensorFlowShard], features: Sequence[Feature]) -> None:
        self.group, self._keys_per_rank = group, max(group.first_keys[-1], 1)
        self._bounds = [rank * self._keys_per_rank for rank in range(_native.size() + 1)]
        addresses = list(map(self._addresses, features))
        self._lengths = tf.stack([tf.size(own) for own in addresses])
        joined = tf.concat(addresses, 0)
        distinct = distinct_keys(joined)
        starts = starts_of(distinct, self._bounds)
        self._splits = starts[1:] - starts[:-1]
        self._keys = distinct[: starts[-1]] % self._keys_per_rank
        self._numbers = count_below(distinct, joined)
        """Each id's index among the keys. Padding gets the index after the last."""

    def _addresses(self, feature: Feature) -> Tensor:
        """Returns for each id a number that sorts by owner and then by key, with padding last."""
        ids, shard = _flat_ids(feature), feature.shard
        stride, first_key = shard.native.id_stride, self.group.first_key_of(shard)
        owners = shard.first_owner + ids % stride
        addresses = owners * self._keys_per_rank + first_key + ids // stride
        if shard.padding is None:
            return addresses
        last = tf.constant(self._bounds[-1], tf.int64)
        return tf.where(tf.equal(ids, shard.padding), last, addresses)

    def fetch_rows(self, compression: int) -> list[Tensor]:
        """Returns for each feature a row for each id."""
        rows = self.group.exchange_rows(self._keys, self._splits, compression)
        rows = tf.gather(tf.pad(rows, [[0, 1], [0, 0]]), self._numbers)
        parts: list[Tensor] = tf.split(rows, self._lengths, num=self._lengths.shape[0])
        return parts

    def send_gradients(self, gradients: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Takes the gradients of what `fetch_rows` gave. Returns what each table gets."""
        count = tf.size(self._keys)
        sums = tf.math.unsorted_segment_sum(tf.concat(gradients, 0), self._numbers, count + 1)
        return self.group.exchange_gradients(self._keys, self._splits, sums[:-1])
