"""Keras layers for sharded tables, on the TensorFlow back end."""

from roundel.keras._sharded_embedding import ShardedEmbedding

__all__ = ["ShardedEmbedding"]
