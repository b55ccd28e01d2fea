"""Turns a model with tables into one that a single process can serve."""

import copy

import torch
from torch import nn

from roundel import _native
from roundel.common._compression import table_compression
from roundel.torch._compat import has_forward_hooks, uncompiled
from roundel.torch._compression import Compression
from roundel.torch._ops.dlpack import from_dlpack
from roundel.torch.sparse._local_modules import (
    LocalEmbedding,
    LocalEmbeddingBag,
    LocalEmbeddingCollection,
)
from roundel.torch.sparse._modules import (
    ShardedEmbedding,
    ShardedEmbeddingBag,
    ShardedEmbeddingCollection,
    Table,
    name_of_dtype,
)

_ROUNDS_TO = {
    table_compression(Compression.fp16): torch.float16,
    table_compression(Compression.bf16): torch.bfloat16,
}


def _local(table: Table, whole: _native.sparse.WholeTable, compression: int) -> nn.Module:
    shard, padding = table._shard, table._shard.padding
    weight = from_dlpack(whole.values)
    keys, scales = (None if x is None else from_dlpack(x) for x in (whole.keys, whole.scales))
    if keys is not None and not len(keys):  # A search needs a key, so add one with a row of zeros.
        keys, weight = keys.new_zeros(1), weight.new_zeros(1, shard.width)
        scales = None if scales is None else scales.new_zeros(1)
    is_in_range = padding is not None and keys is None and 0 <= padding < len(weight)
    if is_in_range or (padding is not None and keys is not None):
        weight[padding if keys is None else keys == padding] = 0
    rows = LocalEmbedding(
        {"weight": weight, "keys": keys, "scales": scales}, padding, _ROUNDS_TO.get(compression)
    )
    is_plain = keys is None and weight.dtype is torch.float32 and rows.rounds_to is None
    is_plain &= padding is None or is_in_range
    if not isinstance(table, ShardedEmbeddingBag):
        return nn.Embedding.from_pretrained(weight, padding_idx=padding) if is_plain else rows
    if not (is_plain and table.mode == "sum"):
        return LocalEmbeddingBag(rows, table.mode, table.include_last_offset)
    return nn.EmbeddingBag.from_pretrained(
        weight, mode="sum", include_last_offset=table.include_last_offset, padding_idx=padding
    )


def _require_replaceable(model: nn.Module) -> None:
    kinds = (ShardedEmbedding, ShardedEmbeddingBag, ShardedEmbeddingCollection)
    for path, module in model.named_modules():
        is_stock = any(type(module).forward is kind.forward for kind in kinds)
        if isinstance(module, kinds) and (has_forward_hooks(module) or not is_stock):
            raise ValueError(
                f"{path or type(module).__name__} has a forward or forward hooks of its own, which "
                "the copy would lose: move that code to a module that holds the table"
            )


def to_local(
    model: nn.Module, *, root_rank: int | None = None, dtype: torch.dtype | str = torch.float32
) -> nn.Module | None:
    """Returns a copy of the model whose tables are whole, and need only PyTorch's own operators.

    All ranks must call it. The copy is in evaluation mode, predicts what the model does in that
    mode, and passes through `torch.export`. In place of strings it takes their `keys_of`.

    Args:
        model: A table, or a module that holds tables. It stays as it is.
        root_rank: If given, only this rank builds the copy.
        dtype: How the copy stores its rows: `torch.float32`, `torch.float16`, or `torch.int8` with
            a scale for each row. Its results are float32.

    Returns:
        The copy, or None on the ranks that build none.

    Raises:
        ValueError: An argument is invalid, a row does not fit the dtype, or a table has a
            `forward` or forward hooks of its own.
    """
    while isinstance(model := uncompiled(model), nn.parallel.DistributedDataParallel):
        model = model.module
    _require_replaceable(model)
    builds = root_rank in (None, _native.rank())
    collections = [m for m in model.modules() if isinstance(m, ShardedEmbeddingCollection)]
    shared = {id(table): each._compression for each in collections for table in each.values()}
    replacements: dict[int, nn.Module] = {}
    for table in (module for module in model.modules() if isinstance(module, Table)):
        shard = table._shard
        whole = shard.gather_as(shard.own_rows(), name_of_dtype(dtype), root_rank)
        if builds:
            local = _local(table, whole, shared.get(id(table), table._compression))
            vars(local).setdefault("embedding_dim", table.embedding_dim)
            vars(local).setdefault("num_embeddings", table.num_embeddings)
            replacements[id(table)] = local.to(shard.gauge.device)
    if not builds:
        return None
    for each in collections:
        replacements[id(each)] = LocalEmbeddingCollection(
            {key: replacements[id(table)] for key, table in each.items()}
        )
    return copy.deepcopy(model, replacements).eval()
