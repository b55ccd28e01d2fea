"""Tensors that stand for a whole table in a state_dict, while each rank holds only its own rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, SupportsIndex

import torch
import torch.distributed as dist
from torch import Tensor

from roundel import _native
from roundel.common._ops import Request
from roundel.torch._compat import (
    NO_TORCH_FUNCTION,
    TO_COPY,
    Operator,
    as_ordinary_tensors,
    tensor_without_data,
)
from roundel.torch._ops.dlpack import from_dlpack
from roundel.torch._ops.submit import start
from roundel.torch._shard_tensor.tensor import SAVE_REMEDY
from roundel.torch._tables.shard import TorchShard

_COPIES = ("alias", "detach", "clone", TO_COPY)
_FILLS = ("copy_", "fill_", "zero_", "zeros_like", "empty_like")


def _within(ids: range, first: int, end: int) -> slice:
    """Returns the positions of those ids that are at least `first` and below `end`."""
    return slice(*(len(range(ids.start, min(id_, ids.stop), ids.step)) for id_ in (first, end)))


def _slice_of(ids: range) -> slice:
    return slice(ids.start, ids.stop, ids.step)


class _Entry(Tensor):
    __torch_function__ = NO_TORCH_FUNCTION
    table: str

    def __new__(cls, shard: TorchShard | _Entry, shape: tuple[int, ...], like: Tensor) -> Any:
        self = tensor_without_data(cls, shape, like)
        if isinstance(shard, TorchShard):
            shard.mark(self)
            self.table = shard.name
        else:
            vars(self).update(vars(shard))
        return self

    def refuse(self, action: str) -> NoReturn:
        raise RuntimeError(
            f"this rank holds only a part of table {self.table!r}, so it cannot {action}. "
            f"{SAVE_REMEDY}"
        )

    def _refuse_memory(self, *_args: object, **_kwargs: object) -> NoReturn:
        self.refuse("hand it to another library, such as NumPy or safetensors")

    numpy = tolist = storage = data_ptr = _refuse_memory

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(table={self.table!r}, shape={list(self.shape)})"


class ShardedRows(_Entry):
    """An array of a static table. It can be copied, and computed with element by element."""

    own: Tensor
    ids: range
    """Which rows `own` holds."""
    _block: Tensor | None = None

    @classmethod
    def of(cls, shard: TorchShard | _Entry, own: Tensor, ids: range, rows: int) -> ShardedRows:
        self: ShardedRows = cls(shard, (rows, *own.shape[1:]), own)
        self.own, self.ids, self._block = own, ids, None
        return self

    @property
    def is_whole(self) -> bool:
        return len(self.ids) == len(self)

    def own_part_of(self, value: Any) -> Any:
        """Returns the rows of an operand that belong with this rank's."""
        if isinstance(value, ShardedRows):
            if value.ids != self.ids and not value.is_whole:
                value.refuse("combine it with a table of another placement")
            return value.own if value.ids == self.ids else value.own[_slice_of(self.ids)]
        has_all_rows = isinstance(value, Tensor) and value.dim() == 2 and len(value) == len(self)
        return value[_slice_of(self.ids)] if has_all_rows else value

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Operator, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> object:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        self = next((x for x in args if isinstance(x, cls)), None)
        if self is None:
            raise RuntimeError(f"{name} cannot take a sharded table. {SAVE_REMEDY}")
        if name == "slice":
            return self._slice(*args[1:])
        is_elementwise = name in _COPIES + _FILLS or torch.Tag.pointwise in op.tags
        writes_plain = name.endswith("_") and args[0] is not self
        if torch.Tag.nondeterministic_seeded in op.tags:
            self.refuse("fill it at random: give the table an initializer")
        if not is_elementwise or "out" in kwargs or (writes_plain and not self.is_whole):
            self.refuse(f"compute {name}")
        result = op(*map(self.own_part_of, args), **kwargs)
        return args[0] if name.endswith("_") else cls.of(self, result, self.ids, len(self))

    def _slice(
        self, dim: int = 0, first: int | None = None, end: int | None = None, step: int = 1
    ) -> ShardedRows:
        if dim % 2:
            return self.of(self, self.own[:, first:end:step], self.ids, len(self))
        if step != 1:
            self.refuse("slice it with a step")
        wanted = range(len(self))[first:end]
        ids = self.ids[positions := _within(self.ids, wanted.start, wanted.stop)]
        moved = range(ids.start - wanted.start, ids.stop - wanted.start, ids.step) or range(0)
        return self.of(self, self.own[positions], moved, len(wanted))

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if not self.is_whole:
            self.refuse("save it alone")
        return self.own.__reduce_ex__(protocol)

    # torch.distributed.checkpoint calls the three methods below.

    def __create_write_items__(self, name: str, _: object) -> list[object]:
        from torch.distributed.checkpoint import metadata, planner

        if not self.is_whole and not (dist.is_initialized() and dist.get_world_size() > 1):
            self.refuse('save it alone: first call torch.distributed.init_process_group("roundel")')
        first, self._block = self._exchange_blocks(name) if self.ids.step > 1 else (0, self.own)
        chunk = metadata.ChunkStorageMetadata(torch.Size([first, 0]), self._block.shape)
        properties = metadata.TensorProperties.create_from_tensor(self._block)
        item = planner.WriteItem(
            metadata.MetadataIndex(name, chunk.offsets),
            planner.WriteItemType.SHARD,
            tensor_data=planner.TensorWriteData(chunk, properties, self.shape),
        )
        return [item] if len(self._block) else []

    def __create_chunk_list__(self) -> list[object]:
        """Each rank reads all blocks, and keeps its own rows."""
        from torch.distributed.checkpoint import metadata

        self._block = None
        return [metadata.ChunkStorageMetadata(torch.Size([0, 0]), self.shape)] if self.ids else []

    def __get_tensor_shard__(self, index: object) -> Tensor:
        return self if self._block is None else self._block

    def _exchange_blocks(self, name: str) -> tuple[int, Tensor]:
        """Returns the first id and the rows of this rank's block.

        A checkpoint stores each table as blocks of adjacent rows.
        """
        size, rank = _native.size(), _native.rank()
        edges = [len(self) * place // size for place in range(size + 1)]
        splits = [len(self.ids[_within(self.ids, *edges[r : r + 2])]) for r in range(size)]
        request = Request("alltoall", f"roundel.tables.blocks.{name}", ())
        rows, counts = _native.synchronize(start(request, [self.own.cpu()], list, splits))
        block = torch.empty_like(rows)
        for owner, part in enumerate(rows.split(counts.tolist())):
            block[(owner - edges[rank]) % size :: size] = part
        return edges[rank], block


class KeyedRows(_Entry):
    """A dynamic table. A copy holds this rank's keys and rows as they were, to be loaded again."""

    read: Callable[[], _native.sparse.Rows]
    placement: str

    @classmethod
    def of(cls, shard: TorchShard) -> KeyedRows:
        self: KeyedRows = cls(shard, (0, shard.width), shard.gauge.detach())
        self.read, self.placement = shard.native.local_rows, shard.native.placement
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Operator, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> object:
        name = op.overloadpacket.__name__
        if name not in _COPIES:
            raise RuntimeError(f"{name} cannot take a dynamic table. {SAVE_REMEDY}")
        [self] = args
        copy = cls(self, self.shape, self)
        if name in ("clone", TO_COPY):
            rows = self.read()
            copy.read = lambda: rows
        return copy

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise RuntimeError(f"a state_dict cannot save dynamic table {self.table!r}. {SAVE_REMEDY}")

    def __create_write_items__(self, *_: object) -> NoReturn:
        self.__reduce_ex__(None)

    __create_chunk_list__ = __create_write_items__


def entry_for(shard: TorchShard, own: Tensor) -> Tensor:
    """Wraps an array that has a row for each of this rank's ids, and shares its memory."""
    with as_ordinary_tensors():
        own = own.detach()
    if shard.is_mirrored or _native.size() == 1 or own.dim() == 0:
        shard.mark(own)
        return own
    rows = shard.rows or 0
    return ShardedRows.of(shard, own, range(rows)[shard.own_ids], rows)


def array_of(shard: TorchShard, name: str) -> Tensor:
    """Returns the table's "weight", its "steps", or an array of its fused optimizer's."""
    if shard.rows is None:
        return KeyedRows.of(shard)
    own = shard.weight if shard.is_external else from_dlpack(shard.native.local_array(name))
    return entry_for(shard, own)
