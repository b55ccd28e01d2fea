"""Cuts a model's gradients into groups that are sent while backward makes the next."""

from collections.abc import Sequence

_MOST_BYTES = 4 << 20
_FEWEST = 16
# On a GPU each bucket costs a negotiation and a launch, which a small one would not repay.
_LEAST_BYTES_ON_GPU = 8 << 20
_MOST_ON_GPU = 16
# Nothing overlaps with the first layers' bucket, so it is small. Later ones are large, since NCCL
# needs that to reach its bandwidth.
_FLAT_BYTES = (1 << 20, 4 << 20, 16 << 20, 32 << 20)

EAGER_BYTES = 8 << 20
"""For buckets that Python starts during backward. Each start interrupts backward and wakes the
engine, which costs more than a smaller bucket's overlap gains."""


def buckets_of(sizes: Sequence[int], limit: int | None = None) -> list[range]:
    """Splits the gradients into ranges of indices, given their sizes in bytes.

    The last range comes first, since backward tends to compute those gradients first.
    """
    limit = limit or max(min(sum(sizes) // _FEWEST, _MOST_BYTES), 1)
    buckets, end, filled = [], len(sizes), 0
    for index in reversed(range(end)):
        filled += sizes[index]
        if filled >= limit or index == 0:
            buckets.append(range(index, end))
            end, filled = index, 0
    return buckets


def gpu_buckets(sizes: Sequence[int]) -> list[range]:
    """Like `buckets_of`, but with few buckets, since each adds ops to a graph on a GPU."""
    return buckets_of(sizes, max(sum(sizes) // _MOST_ON_GPU + 1, _LEAST_BYTES_ON_GPU))


class Bucket:
    """Gradients that share one flat buffer on a GPU."""

    count = 0
    nbytes = 0
    made = 0
    """How many of the bucket's gradients this backward pass has computed."""


class BucketPlan:
    """Cuts the parameters into flat buckets as they are added, from the first layer on."""

    def __init__(self) -> None:
        self._buckets = [Bucket()]

    def add(self, nbytes: int) -> Bucket:
        """Returns the bucket for the next parameter."""
        last, limit = self._buckets[-1], _FLAT_BYTES[min(len(self._buckets), len(_FLAT_BYTES)) - 1]
        if last.count and last.nbytes + nbytes > limit:
            self._buckets.append(last := Bucket())
        last.count += 1
        last.nbytes += nbytes
        return last

    def end_pass(self) -> None:
        for bucket in self._buckets:
            bucket.made = 0
