"""One input of a lookup."""

from typing import NamedTuple

import torch
from torch import Tensor

from roundel import _native
from roundel.torch._tables.shard import TorchShard


class Input(NamedTuple):
    shard: TorchShard
    training: bool
    ids: Tensor
    pooling: _native.sparse.Pooling = _native.sparse.Pooling.none
    offsets: Tensor | None = None
    """Where each bag starts, and then where the last one ends."""
    weights: Tensor | None = None

    @property
    def device(self) -> torch.device:
        """The result's device: the table's GPU if it has one, and otherwise that of the ids."""
        return (self.shard.weight if self.shard.weight.is_cuda else self.ids).device
