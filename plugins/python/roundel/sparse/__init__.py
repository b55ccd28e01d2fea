"""What sharded tables have in common in every framework."""

from roundel.sparse._export import apply_deltas, export
from roundel.sparse._initializers import Normal, TruncatedNormal, Uniform
from roundel.sparse._optimizers import (
    SGD,
    Adadelta,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Ftrl,
    RowwiseAdagrad,
)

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
    "TruncatedNormal",
    "Uniform",
    "apply_deltas",
    "export",
]
