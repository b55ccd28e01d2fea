"""Pools rows on a GPU, with operations that autograd differentiates."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from roundel import _native
from roundel.torch._ops.segments import for_each_element, starts_of, upload
from roundel.torch.sparse._input import Input

_Pooling = _native.sparse.Pooling


class Bags:
    """The bags of several inputs that have the same width and pooling."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        self.inputs, self._pooling = inputs, inputs[0].pooling
        self.lengths = [given.ids.numel() for given in inputs]
        """How many ids each input has."""
        self.shapes: list[tuple[int, ...]] = [given.ids.shape for given in inputs]
        """The shapes of the outputs, without the width."""
        self.wrong_offsets: list[Tensor] = []
        """Flags, any of which means that the offsets must not be used."""
        if offsets := [given.offsets for given in inputs if given.offsets is not None]:
            self._join(offsets)

    def _join(self, offsets: list[Tensor]) -> None:
        device, starts = self.inputs[0].ids.device, starts_of(self.lengths)
        counts = [len(own) - 1 for own in offsets]
        self.shapes = [(count,) for count in counts]
        [shift] = for_each_element(counts, [(start,) for start in starts[:-1]], device)
        joined = torch.cat([own[:-1] for own in offsets]) + shift
        self._offsets = functional.pad(joined, (0, 1), value=starts[-1])
        ends = torch.cat([own[:1] for own in offsets] + [own[-1:] for own in offsets])
        self.wrong_offsets = [
            (ends != upload([0] * len(offsets) + self.lengths, device)).any(),
            (self._offsets[1:] < self._offsets[:-1]).any(),
        ]

    def pool(self, rows: Tensor, numbers: Tensor) -> Tensor:
        """Returns all outputs as one matrix. The last of `rows` is zero, and stands for padding."""
        if self._pooling == _Pooling.none:
            return functional.embedding(numbers, rows)
        if self._pooling == _Pooling.sum and all(given.weights is None for given in self.inputs):
            return self._add_up(numbers, rows)
        parts = [
            rows.new_ones(length) if given.weights is None else given.weights
            for given, length in zip(self.inputs, self.lengths, strict=True)
        ]
        weights = torch.cat(parts).masked_fill(numbers == len(rows) - 1, 0)
        sums = self._add_up(numbers, rows, weights)
        return sums if self._pooling == _Pooling.sum else sums * self._factors(weights)

    def _add_up(self, numbers: Tensor, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        # The last offset makes one more bag, which is empty. So there is always one.
        return functional.embedding_bag(
            numbers, rows, self._offsets, mode="sum", per_sample_weights=weights
        )[:-1]

    def _factors(self, weights: Tensor) -> Tensor:
        """Returns a column with one over each bag's divisor, or zero where that is zero."""
        power = 1 if self._pooling == _Pooling.mean else 2
        terms = weights.double()[:, None] ** power
        totals = self._add_up(torch.arange(len(terms), device=terms.device), terms)
        is_zero = totals == 0
        return (totals.masked_fill(is_zero, 1) ** (-1 / power)).masked_fill(is_zero, 0).float()
