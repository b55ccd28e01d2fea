"""What sharded tables have in common in every framework."""

from roundel.sparse._export import export
from roundel.sparse._initializers import Normal, TruncatedNormal, Uniform
from roundel.sparse._optimizers import SGD, Adagrad, Adam, RowwiseAdagrad

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "Normal",
    "RowwiseAdagrad",
    "TruncatedNormal",
    "Uniform",
    "export",
]
