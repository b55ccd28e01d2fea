"""Notes the program's own allreduces, whose results an optimizer must not sum again."""

import itertools
from collections.abc import Iterable

from torch import Tensor

now = itertools.count(1).__next__
is_watching = False
"""Set by the first optimizer that sums."""

_last: dict[int, int] = {}
"""When a tensor of so many elements was last reduced."""


def note(tensors: Iterable[object]) -> None:
    _last.update({tensor.numel(): now() for tensor in tensors if isinstance(tensor, Tensor)})


def last_of(elements: int) -> int:
    return _last.get(elements, 0)
