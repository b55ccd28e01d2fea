"""Embedding tables that are sharded over the ranks, for PyTorch."""

from roundel.sparse import SGD, Adagrad, Adam, Normal, RowwiseAdagrad, TruncatedNormal, Uniform
from roundel.torch.sparse._checkpoint import load, save
from roundel.torch.sparse._modules import (
    ShardedEmbedding,
    ShardedEmbeddingBag,
    ShardedEmbeddingCollection,
    Table,
    plan,
)

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "Normal",
    "RowwiseAdagrad",
    "ShardedEmbedding",
    "ShardedEmbeddingBag",
    "ShardedEmbeddingCollection",
    "Table",
    "TruncatedNormal",
    "Uniform",
    "load",
    "plan",
    "save",
]
