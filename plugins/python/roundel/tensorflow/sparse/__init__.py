"""Embedding tables that are sharded over the ranks, for TensorFlow, under the names that NVIDIA's
Sparse Operation Kit has: `import roundel.tensorflow.sparse as sok`."""

from roundel.sparse import (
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
from roundel.tensorflow.sparse._checkpoint import dump, load
from roundel.tensorflow.sparse._clipping import clip_by_global_norm
from roundel.tensorflow.sparse._lookup import (
    all2all_dense_embedding,
    lookup_sparse,
    sparse_read_and_evict,
)
from roundel.tensorflow.sparse._optimizers import SGD, OptimizerWrapper
from roundel.tensorflow.sparse._rows import assign, export, gather, incremental_model_dump
from roundel.tensorflow.sparse._tables import (
    DynamicVariable,
    Variable,
    filter_variables,
    init,
    plan,
    tf_version,
)

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "DynamicVariable",
    "Ftrl",
    "Normal",
    "OptimizerWrapper",
    "RowwiseAdagrad",
    "TruncatedNormal",
    "Uniform",
    "Variable",
    "all2all_dense_embedding",
    "assign",
    "clip_by_global_norm",
    "dump",
    "export",
    "filter_variables",
    "gather",
    "incremental_model_dump",
    "init",
    "load",
    "lookup_sparse",
    "plan",
    "sparse_read_and_evict",
    "tf_version",
]
