"""Exchanges the keys, rows and gradients of tables on a GPU, and does the owners' part.

The engine's command for these tables carries no ids. It makes the ranks agree, and tells those that
have joined to take part. A *header* then tells them the tables and the compression, on the host.
The data travel through NCCL, with two alltoalls for each `Group`.
"""

import itertools
from collections.abc import Sequence
from typing import Generic, Protocol, TypeVar

import numpy as np
import tensorflow as tf

from roundel import _native
from roundel.common._ops import AS_BFLOAT16, AS_FLOAT16, UNCOMPRESSED, Request
from roundel.tensorflow._ops.dispatch import start
from roundel.tensorflow._types import Tensor

# Operations with this prefix wait for the ranks that have joined.
PREFIX = "roundel.sparse."
_WIRE = {UNCOMPRESSED: tf.float32, AS_FLOAT16: tf.float16, AS_BFLOAT16: tf.bfloat16}


class GpuShard(Protocol):
    rows: int | None
    width: int
    is_mirrored: bool

    def rows_at(self, positions: Tensor) -> Tensor: ...


T = TypeVar("T", bound=GpuShard)


def _alltoall(name: str, tensor: Tensor, splits: Tensor) -> list[Tensor]:
    """Runs an alltoall that, unlike the public one, completes in program order."""
    results: list[Tensor] = start(Request("alltoall", PREFIX + name, ()), [tensor, splits]).wait()
    return results


def send_keys(keys: Tensor, splits: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the keys that arrive, and how many came from each rank."""
    # Integers would go through the host. An alltoall only copies, so the bits stay as they are.
    arrived, counts = _alltoall("keys", tf.bitcast(keys, tf.float64), splits)
    return tf.bitcast(arrived, tf.int64), counts


def exchange_headers(header: Sequence[int]) -> Tensor:
    """Returns the header of the first rank that has not joined. Joined ranks send empty ones."""
    # A rank whose tables are on the host sends floats under this name, so all ranks get an error.
    with tf.device("/device:CPU:0"):
        copies = np.array([*header] * _native.size(), np.uint64).view(np.int64)
        arrived, lengths = _alltoall("rows", copies, tf.fill([_native.size()], len(header)))
        return arrived[: tf.reduce_max(lengths)]


def count_below(ascending: Tensor, values: Tensor, out_type: tf.DType = tf.int64) -> Tensor:
    """Like `tf.searchsorted`, which refuses empty tensors."""
    return tf.raw_ops.LowerBound(
        sorted_inputs=ascending[None], values=values[None], out_type=out_type
    )[0]


def starts_of(ascending: Tensor, bounds: Sequence[int]) -> Tensor:
    """Returns where the keys reach each bound. It is int32, which TensorFlow keeps on the host."""
    return count_below(ascending, tf.constant(bounds, tf.int64), tf.int32)


def _sort(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the keys in ascending order, and the index that each had."""
    negated, order = tf.math.top_k(-keys, tf.size(keys))
    return -negated, order


def distinct_keys(keys: Tensor) -> Tensor:
    """Returns each key once, in ascending order."""
    return _sort(tf.unique(keys, tf.int64).y)[0]


def _merge(keys: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each key once, in ascending order, with the sum of its rows."""
    # A GPU's unsorted_segment_sum adds in no fixed order, and replicas need the same bits.
    keys, order = _sort(keys)
    keys, segments = tf.unique(keys, tf.int64)
    # Ask for an extra segment, since the GPU's kernel refuses zero segments.
    return keys, tf.sparse.segment_sum(rows, order, segments, num_segments=tf.size(keys) + 1)[:-1]


class Group(Generic[T]):
    """Tables whose data travel together.

    A row's *key* is its position in its shard, plus the number of rows in the tables before it.
    """

    def __init__(self, shards: list[T]) -> None:
        self.shards, self.width = shards, shards[0].width
        self.first_keys = [0, *itertools.accumulate(shard.rows or 0 for shard in shards)]
        """The first key of each table, and then a number above all keys."""

    def first_key_of(self, shard: T) -> int:
        return self.first_keys[self.shards.index(shard)]

    def _by_table(self, ascending: Tensor) -> list[tuple[Tensor, slice]]:
        """Returns for each table its keys as positions, and where they lie among all."""
        if len(self.shards) == 1:
            return [(ascending, slice(None))]
        # Not tf.split, which has no GPU kernel for int64.
        starts = tf.unstack(starts_of(ascending, self.first_keys), len(self.first_keys))
        parts = zip(map(slice, starts, starts[1:]), self.first_keys, strict=False)
        return [(ascending[part] - first, part) for part, first in parts]

    def _read(self, keys: Tensor) -> Tensor:
        if len(self.shards) == 1:
            return self.shards[0].rows_at(keys)
        distinct = distinct_keys(keys)
        wanted = zip(self.shards, self._by_table(distinct), strict=True)
        rows = tf.concat([shard.rows_at(positions) for shard, (positions, _) in wanted], 0)
        return tf.gather(rows, count_below(distinct, keys))

    def exchange_rows(self, keys: Tensor, splits: Tensor, compression: int) -> Tensor:
        """Answers all ranks' keys, and returns the rows of this rank's."""
        asked, counts = send_keys(keys, splits)
        rows, _ = _alltoall("values", tf.cast(self._read(asked), _WIRE[compression]), counts)
        return tf.cast(rows, tf.float32)

    def exchange_gradients(
        self, keys: Tensor, splits: Tensor, rows: Tensor
    ) -> list[tuple[Tensor, Tensor]]:
        """Returns for each table the distinct positions that arrive, and their sums."""
        if self.shards[0].is_mirrored:  # Every rank owns these rows.
            size = _native.size()
            splits = tf.fill([size], tf.size(keys))
            keys, rows = tf.tile(keys, [size]), tf.tile(rows, [size, 1])
        keys, _ = send_keys(keys, splits)
        rows, _ = _alltoall("values", rows, splits)
        keys, sums = _merge(keys, rows)
        return [(positions, sums[part]) for positions, part in self._by_table(keys)]

    def nothing_to_send(self) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the keys, splits and gradients of a rank that has joined."""
        splits = tf.zeros([_native.size()], tf.int32)
        return tf.zeros([0], tf.int64), splits, tf.zeros([0, self.width])


def groups_of(shards: Sequence[T]) -> list[Group[T]]:
    alike: dict[tuple[int, bool], list[T]] = {}
    for shard in shards:
        alike.setdefault((shard.width, shard.is_mirrored), []).append(shard)
    return list(map(Group, alike.values()))
