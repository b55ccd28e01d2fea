"""Embedding tables that are sharded over the ranks, for PyTorch."""

from roundel.sparse import (
    SGD,
    Adadelta,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Ftrl,
    Normal,
    RowwiseAdagrad,
    TruncatedNormal,
    Uniform,
)
from roundel.torch.sparse._checkpoint import load, save
from roundel.torch.sparse._modules import (
    ShardedEmbedding,
    ShardedEmbeddingBag,
    ShardedEmbeddingCollection,
    Table,
    plan,
)
from roundel.torch.sparse._strings import keys_of
from roundel.torch.sparse._to_local import to_local

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Ftrl",
    "Normal",
    "RowwiseAdagrad",
    "ShardedEmbedding",
    "ShardedEmbeddingBag",
    "ShardedEmbeddingCollection",
    "Table",
    "TruncatedNormal",
    "Uniform",
    "keys_of",
    "load",
    "plan",
    "save",
    "to_local",
]
