"""The modules of sharded tables."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from roundel import _native
from roundel.common._compression import Compressor, table_compression
from roundel.common._types import StateDict
from roundel.sparse._initializers import Initializer, Normal
from roundel.sparse._optimizers import FusedOptimizer
from roundel.sparse._shard import plan_of, pooling_of_bags
from roundel.torch._compat import (
    APPLY,
    LOAD_STATE,
    SAVE_STATE,
    as_module,
    as_ordinary_tensors,
    uncompiled,
)
from roundel.torch._compression import Compression
from roundel.torch._ops.dlpack import from_dlpack
from roundel.torch._ops.tensors import check_tensor, to_host_capsule
from roundel.torch._shard_tensor.tensor import require_whole
from roundel.torch._tables.shard import TorchShard
from roundel.torch.sparse._ddp import cover_ddp
from roundel.torch.sparse._input import Input
from roundel.torch.sparse._lookup import lookup, watch_penalties
from roundel.torch.sparse._sharded_rows import array_of
from roundel.torch.sparse._state_dict import (
    NoAttribute,
    cover_optimizers,
    entry_names,
    load_entries,
)
from roundel.torch.sparse._strings import is_text, keys_of
from roundel.torch.sparse._whole_table import cover_tools

_T = TypeVar("_T", bound="Table")


def _pair(rows: _native.sparse.Rows) -> tuple[Tensor, Tensor]:
    return from_dlpack(rows.keys), from_dlpack(rows.values)


def name_of_dtype(dtype: torch.dtype | str) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def _prepare_pytorch() -> None:
    """Patches DDP, optimizers and other tools of PyTorch, when the first table is made."""
    cover_ddp()
    cover_optimizers()
    cover_tools()


@as_module
class Table(nn.Module):
    """The base of `ShardedEmbedding` and `ShardedEmbeddingBag`.

    All ranks must create the same tables in the same order. See docs/embeddings.md.

    Args:
        num_embeddings: The number of rows, or None for a dynamic table, which takes any int64 key.
        embedding_dim: The width of a row.
        name: Names the table in errors, plans and checkpoints.
        placement: "auto", "rows", "modulo", "replicated", or "rank:R" for all rows on rank R.
        seed: Seeds the initial rows.
        optimizer: A fused optimizer, which runs in the engine. A dynamic table needs one.
        initializer: A number, `Normal`, `TruncatedNormal` or `Uniform`.
        padding_idx: An id that gives zeros, and counts in no bag.
        compression: `Compression.fp16` or `bf16` rounds the rows that a lookup returns.
        admit_after: How often a dynamic table must see a key before it gives the key a row.
        capacity: How many rows a dynamic table keeps, on all ranks together.
        eviction: Which rows go when it is full: "lru" or "lfu".
        expire_after: After how many steps an unused key is removed.
        dtype: How rows are stored. With a fused optimizer it may be `torch.bfloat16` or
            `torch.float16`, whose updates are rounded stochastically. Results stay float32.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument is invalid.
    """

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        *,
        name: str | None = None,
        placement: str = "auto",
        seed: int = 0,
        optimizer: FusedOptimizer | None = None,
        initializer: Initializer = Normal(),  # noqa: B008, RUF100
        padding_idx: int | None = None,
        compression: Compressor = Compression.none,
        admit_after: int = 1,
        capacity: int | None = None,
        eviction: str = "lru",
        expire_after: int | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        if num_embeddings is None and optimizer is None:
            raise ValueError("a dynamic table needs a fused optimizer, such as sparse.Adagrad(0.1)")
        if padding_idx is not None and num_embeddings and -num_embeddings <= padding_idx < 0:
            padding_idx += num_embeddings
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self._compression = table_compression(compression)
        self._shard = shard = TorchShard(
            num_embeddings, embedding_dim, initializer, name=name, placement=placement, seed=seed,
            optimizer=optimizer, padding=padding_idx, admit_after=admit_after, capacity=capacity,
            eviction=eviction, expire_after=expire_after, dtype=name_of_dtype(dtype),
        )  # fmt: skip
        _prepare_pytorch()
        watch_penalties(shard)
        if shard.is_external:
            self.weight = shard.weight
        self.gauge = shard.gauge

    @classmethod
    def from_pretrained(cls: type[_T], weights: Tensor, *, keys: Any = None, **options: Any) -> _T:
        """Creates a trainable table from given rows. Every rank must pass all of them.

        Args:
            weights: A matrix with the rows.
            keys: The key of each row, as a tensor or strings. With them, the table is dynamic.
            **options: The constructor's arguments.

        Returns:
            The table.

        Raises:
            ValueError: `weights` is not a matrix, or does not fit `num_embeddings`.
        """
        check_tensor(weights, "weights")
        require_whole(weights, "fill another table from it")
        if weights.dim() != 2:
            raise ValueError(f"weights must be a matrix, not of shape {list(weights.shape)}")
        count = options.pop("num_embeddings", len(weights) if keys is None else None)
        if count is not None:
            if keys is not None or count != len(weights):
                raise ValueError(f"a static table needs its {count} rows in order, without keys")
            options.setdefault("initializer", 0.0)
        table = (ShardedEmbedding if cls is Table else cls)(count, weights.shape[1], **options)
        shard, weights = table._shard, weights.detach()
        if count is not None:
            weights = weights[shard.own_ids]
            keys = torch.tensor(range(count)[shard.own_ids], dtype=torch.int64, device="cpu")
        if shard.is_external:
            with as_ordinary_tensors():
                shard.weight.detach().copy_(weights)
        else:
            keys = torch.arange(len(weights), device="cpu") if keys is None else table._ids(keys)
            shard.native.assign(
                _native.sparse.Rows(to_host_capsule(keys, "keys"), to_host_capsule(weights.float()))
            )
        return table  # type: ignore[return-value]

    @property
    def name(self) -> str:
        """The table's name, as given or generated."""
        return self._shard.name

    @property
    def placement(self) -> str:
        """Where the rows are: "rows", "modulo", "replicated" or "rank:R"."""
        return str(self._shard.native.placement)

    @property
    def optimizer(self) -> FusedOptimizer | None:
        """The fused optimizer, if any. Its `lr` may be changed between steps."""
        return self._shard.optimizer

    def gather(self) -> tuple[Tensor, Tensor]:
        """Reads the whole table. All ranks must call it.

        Returns:
            All keys in ascending order, and their rows.

        Raises:
            HorovodInternalError: The ranks disagree, or one has failed.
        """
        return _pair(_native.sparse.gather(self._shard.native, self._shard.own_rows()))

    def extra_repr(self) -> str:
        """Returns the text that `repr` shows for the table."""
        fused = "" if self.optimizer is None else f", optimizer={self.optimizer}"
        shape = f"{self.num_embeddings}, {self.embedding_dim}"
        return f"{shape}, name={self.name!r}, placement={self.placement!r}{fused}"

    def _input(self, *args: Any, **kwargs: Any) -> Input:
        raise NotImplementedError("use ShardedEmbedding or ShardedEmbeddingBag")

    def _ids(self, given: Any) -> Tensor:
        if isinstance(given, Tensor) or not is_text(given):
            check_tensor(given, "input")
            ids: Tensor = given
            return ids
        if self.num_embeddings is not None:
            raise TypeError(f"table {self.name!r} is static: strings need num_embeddings=None")
        return keys_of(given)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            shard = vars(self).get("_shard")
            if shard is None or shard.is_external or name not in entry_names(shard):
                raise
        return NoAttribute(shard.name, name)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """Yields the buffers. Without `recurse`, a fused table's state_dict entries count as such.

        That is where `set_state_dict` looks for the keys that need a wrapper's prefix.

        Args:
            prefix: Comes before each name.
            recurse: Whether those of submodules count.
            remove_duplicate: Whether a shared buffer comes only once.

        Returns:
            Each buffer with its name.
        """
        yield from super().named_buffers(prefix, recurse, remove_duplicate)
        if not recurse and not self._shard.is_external:
            for name in entry_names(self._shard):
                yield f"{prefix}.{name}".removeprefix("."), array_of(self._shard, name)

    def __setattr__(self, name: str, value: Tensor | nn.Module) -> None:
        if name in ("weight", "gauge") and value is not getattr(self._shard, name):
            raise ValueError(
                f"the {name} of table {self.name!r} cannot be replaced: write into it, use "
                "from_pretrained, or share the whole table"
            )
        super().__setattr__(name, value)

    def _convert_tensors(self: _T, *args: Any, **kwargs: Any) -> _T:
        # Moving to another device must not count as a write to the table.
        with as_ordinary_tensors():
            getattr(super(), APPLY)(*args, **kwargs)
        return self

    def _save_own_entries(self, destination: StateDict, prefix: str, keep_vars: bool) -> None:
        getattr(super(), SAVE_STATE)(destination, prefix, keep_vars)
        for name in entry_names(self._shard):
            if not (keep_vars and self._shard.is_external):
                destination[prefix + name] = array_of(self._shard, name)
        if not keep_vars:
            destination[prefix + "gauge"] = gauge = torch.zeros_like(self.gauge)
            self._shard.mark(gauge)

    def _load_own_entries(
        self,
        state: StateDict,
        prefix: str,
        metadata: dict[str, object],
        strict: bool,
        missing: list[str],
        *problems: Any,
    ) -> None:
        shard = self._shard
        gauge = state.pop(prefix + "gauge", shard.gauge)  # It holds nothing worth loading.
        if not shard.is_external and gauge is not shard.gauge and gauge.any():
            raise ValueError(
                f"this state_dict has been filled from parameters(), which lack the rows of fused "
                f"table {shard.name!r}: copy or average the entries of state_dict() instead"
            )
        shard.forget_gradient()
        names = [name for name in entry_names(shard) if prefix + name in state]
        given = {name: state.pop(prefix + name) for name in names}
        load_entries(shard, {name: v for name, v in given.items() if v is not shard.weight})
        # PyTorch runs the hooks, loads what a subclass has added, and lists the unexpected keys.
        others: list[str] = []
        with as_ordinary_tensors():
            getattr(super(), LOAD_STATE)(state, prefix, metadata, strict, others, *problems)
        missing += [key for key in others if key not in (prefix + "weight", prefix + "gauge")]
        if "weight" not in given:
            missing.append(prefix + "weight")


class ShardedEmbedding(Table):
    """A sharded `nn.Embedding`. It takes the arguments of `Table`."""

    def forward(self, input: Tensor) -> Tensor:
        """Looks up a row for each id. All ranks must call it, and run backward through it.

        Args:
            input: This rank's ids, in any shape. It may be empty. A dynamic table also takes
                nested lists or a NumPy array of strings.

        Returns:
            A tensor with the shape of `input`, and `embedding_dim` as one more dimension.

        Raises:
            ValueError: An id is out of range on any rank.
        """
        return lookup([self._input(input)], self._compression)[0]

    def _input(self, input: Tensor) -> Input:
        return Input(self._shard, self.training, self._ids(input))


class ShardedEmbeddingBag(Table):
    """A sharded `nn.EmbeddingBag`. Every mode takes weights.

    Args:
        num_embeddings: The number of rows, or None for a dynamic table, which takes any int64 key.
        embedding_dim: The width of a row.
        mode: How to pool a bag: "sum", "mean" or "sqrtn".
        include_last_offset: Whether `offsets` ends with the number of ids.
        **options: The further arguments of `Table`.

    Raises:
        ValueError: An argument is invalid.
    """

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        mode: str = "mean",
        *,
        include_last_offset: bool = False,
        **options: Any,
    ) -> None:
        pooling_of_bags(mode, "mode")  # Check it before the table is created.
        super().__init__(num_embeddings, embedding_dim, **options)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Looks up ids, and pools each bag. All ranks must call it, and run backward through it.

        Args:
            input: A matrix with one bag in each row, or a vector of the ids of all bags. A dynamic
                table also takes strings.
            offsets: For a vector, where each bag starts.
            per_sample_weights: A weight for each id.

        Returns:
            A row for each bag. An empty bag gives zeros.

        Raises:
            ValueError: The shapes do not match, or an id is out of range on any rank.
        """
        return lookup([self._input(input, offsets, per_sample_weights)], self._compression)[0]

    def _input(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Input:
        input = self._ids(input)
        if input.dim() == 2 and offsets is None:
            # Not `is_on_gpu`, since older compilers cannot trace code that touches the weight.
            device = input.device if self._shard.is_external and self.gauge.is_cuda else "cpu"
            offsets = torch.arange(len(input) + 1, device=device) * input.shape[1]
        elif input.dim() != 1 or offsets is None or offsets.dim() != 1:
            raise ValueError("input must be a matrix of bags, or a vector with a vector of offsets")
        elif not self.include_last_offset:
            offsets = torch.cat([offsets, offsets.new_full((1,), len(input))])
        weights = per_sample_weights
        if weights is not None:
            if weights.shape != input.shape:
                raise ValueError(f"per_sample_weights must have the shape {list(input.shape)}")
            weights = weights.reshape(-1).float()
        pooling = pooling_of_bags(self.mode, "mode")
        return Input(self._shard, self.training, input, pooling, offsets, weights)


class ShardedEmbeddingCollection(nn.ModuleDict):
    """A dict of tables that looks up rows in all of them with one exchange.

    Args:
        tables: The tables, by key.
        compression: `Compression.fp16` or `bf16` rounds the rows that a lookup returns.

    Raises:
        TypeError: A value is not a table.
        ValueError: A table has a different compression of its own.
    """

    def __init__(
        self, tables: Mapping[str, Table], *, compression: Compressor = Compression.none
    ) -> None:
        self._compression = table_compression(compression)
        for key, table in tables.items():
            if not isinstance(table, Table):
                raise TypeError(f"{key!r} must be a sharded table, not {type(table).__name__}")
            if table._compression not in (table_compression(Compression.none), self._compression):
                raise ValueError(f"{key!r} has a compression: give it to the collection instead")
        super().__init__(tables)

    def forward(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """Looks up rows. All ranks must call it, with the same keys.

        Args:
            inputs: For each table to use, its input or a tuple of its arguments.

        Returns:
            The output of each of those tables.

        Raises:
            KeyError: A key names no table.
        """
        if unknown := [key for key in inputs if key not in self]:
            raise KeyError(f"the collection has no tables {unknown}, but {list(self)}")
        tables: dict[str, Any] = {key: table for key, table in self.items() if key in inputs}
        given = [
            table._input(*inputs[key])
            if isinstance(inputs[key], tuple | list) and not is_text(inputs[key])
            else table._input(inputs[key])
            for key, table in tables.items()
        ]
        return dict(zip(tables, lookup(given, self._compression) if given else (), strict=True))


def tables_of(model: nn.Module) -> dict[str, TorchShard]:
    """Returns the tables by name. An unnamed one goes by its path in the model."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    shards: dict[str, TorchShard] = {}
    for path, module in uncompiled(model).named_modules():
        if isinstance(module, Table):
            name = module._shard.given_name or path or "table"
            if shards.setdefault(name, module._shard) is not module._shard:
                raise ValueError(f"two tables are called {name!r}")
    return shards


def plan(model: nn.Module) -> str:
    """Describes where tables are placed, and estimates each rank's memory and traffic.

    Args:
        model: A table, or a module that holds tables.

    Returns:
        Lines of text.

    Raises:
        TypeError: `model` is not a module.
        ValueError: Two tables have the same name.
    """
    return plan_of(list(tables_of(model).values()))
