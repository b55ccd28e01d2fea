"""Whole tables in one process, made of PyTorch's own operators."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def _require_tensor(ids: object) -> None:
    if not isinstance(ids, Tensor):
        raise TypeError(
            f"a local table takes a tensor, not {type(ids).__name__}: turn strings into one with "
            "roundel.torch.sparse.keys_of"
        )


class LocalEmbedding(nn.Module):
    """Looks rows up as a table does in evaluation."""

    weight: Tensor
    keys: Tensor | None
    """The rows' keys, sorted. Without them, a row's key is its position."""
    scales: Tensor | None

    def __init__(
        self,
        arrays: Mapping[str, Tensor | None],
        padding_idx: int | None,
        rounds_to: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.padding_idx, self.rounds_to = padding_idx, rounds_to
        for name, array in arrays.items():
            self.register_buffer(name, array)

    def forward(self, input: Tensor) -> Tensor:
        _require_tensor(input)
        positions, has_row = input, None
        if self.keys is not None:
            ids = input.long().contiguous()
            positions = torch.searchsorted(self.keys, ids).clamp(max=len(self.keys) - 1)
            has_row = self.keys[positions] == ids
        rows = functional.embedding(positions, self.weight).float()
        if self.scales is not None:
            rows = rows * self.scales[positions].unsqueeze(-1)
        if self.rounds_to is not None:
            rows = rows.to(self.rounds_to).float()
        return rows if has_row is None else torch.where(has_row.unsqueeze(-1), rows, 0)


class LocalEmbeddingBag(nn.Module):
    """Pools as a `ShardedEmbeddingBag` does. `nn.EmbeddingBag` takes weights only for sums."""

    def __init__(self, rows: LocalEmbedding, mode: str, include_last_offset: bool) -> None:
        super().__init__()
        self.rows, self.mode, self.include_last_offset = rows, mode, include_last_offset

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        _require_tensor(input)
        ids = input.reshape(-1)
        positions = torch.arange(ids.shape[0], device=ids.device).view_as(input)

        def add_up(values: Tensor) -> Tensor:
            if offsets is None:
                return torch.unflatten(values, 0, input.shape).sum(1)
            return functional.embedding_bag(
                positions, values, offsets.long(), mode="sum",
                include_last_offset=self.include_last_offset,
            )  # fmt: skip

        weights = torch.ones_like(ids) if per_sample_weights is None else per_sample_weights
        weights = weights.reshape(-1, 1).float()
        if self.rows.padding_idx is not None:
            weights = weights * (ids != self.rows.padding_idx).unsqueeze(1)
        sums = add_up(self.rows(ids) * weights)
        if self.mode == "sum":
            return sums
        divisors = add_up(weights) if self.mode == "mean" else add_up(weights.square()).sqrt()
        return torch.where(divisors == 0, 0, sums / divisors)


class LocalEmbeddingCollection(nn.ModuleDict):
    def forward(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        if unknown := [key for key in inputs if key not in self]:
            raise KeyError(f"the collection has no tables {unknown}, but {list(self)}")
        given = {k: v if isinstance(v, tuple | list) else (v,) for k, v in inputs.items()}
        for arguments in given.values():
            _require_tensor(arguments[0])
        return {key: table(*given[key]) for key, table in self.items() if key in given}
