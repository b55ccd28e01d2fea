"""A tensor that holds this rank's part of an unfused table, or of what is computed from it."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple, NoReturn, Protocol, SupportsIndex

import torch
from torch import Tensor, nn

from roundel import _native
from roundel.torch._compat import (
    as_ordinary_tensors,
)

SAVE_REMEDY = (
    "On all ranks, call roundel.torch.sparse.save for a checkpoint, or to_local for a whole model"
)
READ_REMEDY = (
    "On all ranks, call table(ids) for some rows, or table.gather() for a copy of all. A layer "
    "that is tied to it can score table(torch.arange(table.num_embeddings))"
)


def name_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_DIM_ARGUMENTS = {
    "topk": (2, -1), "kthvalue": (2, -1), "sort": (1, -1), "argsort": (1, -1), "cumsum": (1, 0),
    "softmax": (1, -1), "normalize": (2, 1), "cosine_similarity": (2, 1), "renorm": (2, 0),
    "unsqueeze": (1, 0), "squeeze": (1, 0),
}  # fmt: skip
"""The position of `dim` among a function's arguments, and its default."""


def dim_of(kind: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    place, default = _DIM_ARGUMENTS[kind]
    dim: int = args[place] if len(args) > place else kwargs.get("dim", default)
    return dim


class OwningShard(Protocol):
    """The shard whose parameters these tensors stand for."""

    weight: nn.Parameter
    gauge: nn.Parameter
    native: _native.sparse.Table


class RowLayout(NamedTuple):
    """Where a table's rows lie. It may outlive the table."""

    shard: weakref.ref[OwningShard]
    name: str
    rows: int
    ids: range
    """The ids of this rank's rows."""
    placement: str
    is_fused: bool


class NonScalingEdit:
    """An edit of a gradient other than a scaling. No two of them are equal."""


class Squaring(NonScalingEdit):
    pass


class ShardInfo(NamedTuple):
    """What a ShardTensor stands for."""

    layout: RowLayout
    role: str
    """"weight" if it shares the rows' memory, "row" for one of them, "gauge", or "other"."""
    length: int | None
    """The first dimension of the whole. None if unknown, as for a sparse tensor's values."""
    edits: list[object] | None = None
    """For a gradient, what the program has done to it since backward. Views share the list."""
    row_id: int | None = None
    """For the role "row", which row it is."""

    @property
    def has_rows(self) -> bool:
        return self.length == self.layout.rows

    def refuse(self, action: str, remedy: str = READ_REMEDY) -> NoReturn:
        raise RuntimeError(
            f"this rank holds only a part of table {self.layout.name!r}, so it cannot {action}. "
            f"{remedy}"
        )


class ShardTensor(Tensor):
    """Its operations are in `dispatch`, which builds on this class."""

    part: ShardInfo

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a shard of table {self.part.layout.name!r}; table.gather() gives its rows>"

    def __format__(self, _: str) -> str:
        return repr(self)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        with as_ordinary_tensors():
            if not is_whole(self):
                self.part.refuse("save it alone", SAVE_REMEDY)
            return self.detach().__reduce_ex__(protocol)


class ShardParameter(ShardTensor, nn.Parameter):
    pass


def covered(tensor: Tensor, part: ShardInfo) -> Tensor:
    """Turns this very object into a ShardTensor."""
    tensor.__class__ = ShardTensor
    vars(tensor)["part"] = part
    return tensor


def require_whole(tensor: object, action: str) -> None:
    if isinstance(tensor, ShardTensor):
        tensor.part.refuse(action)


def edits_of(gradient: Tensor | None) -> list[object]:
    if gradient is None:
        return []
    part: ShardInfo | None = vars(gradient).get("part")
    return [NonScalingEdit()] if part is None or part.edits is None else part.edits


def is_whole(tensor: ShardTensor) -> bool:
    return tensor.dim() > 0 and tensor.part.length == len(tensor) and tensor.part.role != "row"


def whole_shape(tensor: ShardTensor) -> torch.Size:
    length = tensor.part.length
    return tensor.shape if length is None else torch.Size([length, *tensor.shape[1:]])


def note_write(part: ShardInfo, edit: object) -> None:
    if part.edits is not None:
        part.edits.append(edit)
    elif part.role in ("weight", "row") and (shard := part.layout.shard()) is not None:
        shard.native.count_load()  # The next lookup raises unless all ranks have written.


def derived(result: Any, part: ShardInfo, *edits: object) -> Any:
    if not isinstance(result, Tensor) or isinstance(result, ShardTensor):
        return result
    role = "gauge" if part.role == "gauge" else "other"
    history = None if part.edits is None else [*part.edits, *edits]
    return covered(result, ShardInfo(part.layout, role, part.length, history))


def view_of(result: Tensor, part: ShardInfo, length: int | None) -> Tensor:
    if isinstance(result, ShardTensor):
        return result
    return covered(result, ShardInfo(part.layout, part.role, length, part.edits))
