"""Finds the distinct ids of a lookup and their owners, on a GPU."""

from collections.abc import Container, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from roundel import _native
from roundel.torch._ops.segments import for_each_element, starts_of
from roundel.torch._tables.gpu_exchange import KEYS_PER_TABLE, Outgoing
from roundel.torch._tables.shard import TorchShard
from roundel.torch.sparse._input import Input


class Routes:
    """The distinct ids of one group of tables, ordered by owner, table and position.

    The constructor does not wait for the GPU. The caller reads `starts` together with those of
    other groups, and passes them to `set_starts`.
    """

    def __init__(self, shards: Sequence[TorchShard], inputs: Sequence[Input]) -> None:
        self._shards, self._tables = shards, [shard.native.id for shard in shards]
        self._device = device = shards[0].weight.device
        self._keys_per_rank = len(shards) * KEYS_PER_TABLE
        self._starts: list[int] = []
        end = _native.size() * self._keys_per_rank

        ids = torch.cat([given.ids.reshape(-1) for given in inputs])
        first_key, stride, rows, has_padding, padding = for_each_element(
            [given.ids.numel() for given in inputs],
            [self._layout_of(given.shard) for given in inputs],
            device,
        )
        is_padding = torch.logical_and(ids == padding, has_padding)
        self.is_wrong = (((ids < 0) | (ids >= rows)) & ~is_padding).any()
        """Whether an id is out of range. Such an id is never used as an index here."""
        keys = first_key + ids % stride * self._keys_per_rank + ids // stride

        # Padding gets the largest key, `end`. One more `end` is appended to close the last segment.
        keys, order = functional.pad(keys.masked_fill_(is_padding, end), (0, 1), value=end).sort()
        numbers = functional.pad((keys[1:] != keys[:-1]).cumsum(0), (1, 0))
        self._keys = torch.empty_like(keys).scatter_(0, numbers, keys)
        self.numbers = torch.empty_like(numbers).scatter_(0, order, numbers)[:-1]
        """Each id's index among the distinct ids. Padding gets the index after the last."""
        firsts = torch.arange(end // KEYS_PER_TABLE + 1, device=device) * KEYS_PER_TABLE
        self.starts = numbers.index_select(0, torch.searchsorted(keys, firsts))
        """Where the distinct ids for each rank and table start, and then where the last end."""

    def _layout_of(self, shard: TorchShard) -> tuple[int, ...]:
        first_key = shard.first_owner * self._keys_per_rank
        first_key += self._shards.index(shard) * KEYS_PER_TABLE
        padding = (0, 0) if shard.padding is None else (1, shard.padding)
        return first_key, shard.native.id_stride, shard.rows or 0, *padding

    def set_starts(self, starts: list[int]) -> None:
        self._starts = starts
        self._keys = self._keys[: starts[-1]] % self._keys_per_rank

    def _segment(self, rank: int, table: int) -> range:
        index = rank * len(self._shards) + table
        return range(self._starts[index], self._starts[index + 1])

    def requests(self) -> Outgoing:
        tables = range(len(self._shards))
        counts = [[len(self._segment(rank, t)) for t in tables] for rank in range(_native.size())]
        return Outgoing(self._tables, counts, self._keys)

    def gradients(self, sums: Tensor | None, of: Container[TorchShard]) -> Outgoing:
        """Addresses the gradients of some tables. `sums` has a row for each distinct id."""
        own, size = _native.rank(), _native.size()

        def segment_for(rank: int, table: int, shard: TorchShard) -> range:
            if shard not in of:
                return range(0)
            # Every rank owns the rows of a replicated table.
            return self._segment(own if shard.is_mirrored else rank, table)

        tables = list(enumerate(self._shards))
        segments = [[segment_for(rank, *table) for table in tables] for rank in range(size)]
        counts = [list(map(len, of_rank)) for of_rank in segments]
        flat = [pair for of_rank in segments for pair in zip(of_rank, self._shards, strict=True)]
        lengths = [len(segment) for segment, _ in flat]
        fields = [
            (segment.start - start, size if shard.averages else 1)
            for (segment, shard), start in zip(flat, starts_of(lengths), strict=False)
        ]
        shift, divisor = for_each_element(lengths, fields, self._device)
        chosen = torch.arange(len(shift), device=self._device) + shift
        if sums is None:
            sums = self._shards[0].weight.new_empty(0, self._shards[0].width)
        rows = sums.index_select(0, chosen).div_(divisor[:, None])
        return Outgoing(self._tables, counts, self._keys.index_select(0, chosen), rows)
