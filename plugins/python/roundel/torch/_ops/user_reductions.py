"""Notes the program's own reductions, whose results an optimizer must not sum again."""

import itertools
from collections.abc import Iterable

from torch import Tensor

now = itertools.count(1).__next__
is_watching = False
"""Set by the first optimizer that sums."""

_KINDS = ("allreduce", "reducescatter", "allgather")
"""The program may add up what it gathers."""
_last: dict[int, int] = {}
"""When a tensor of so many elements was last reduced."""


def note(kind: str, name: str | None, tensors: Iterable[object]) -> None:
    if is_watching and kind in _KINDS and not str(name).startswith("roundel."):
        _last.update({tensor.numel(): now() for tensor in tensors if isinstance(tensor, Tensor)})


def sizes_since(moment: int) -> set[int]:
    return {size for size, last in _last.items() if last > moment}
