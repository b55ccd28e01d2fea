"""Notes the program's own reductions, whose results an optimizer must not sum again."""

import itertools
from collections.abc import Iterable

import torch
from torch import Tensor

from roundel.common._totals import ReducedSizes, note_everywhere
from roundel.torch._compat import StorageWeakRef, write_count

now = itertools.count(1).__next__
is_watching = False
"""Whether an optimizer that sums has been made."""

_KINDS = ("allreduce", "reducescatter", "allgather")
"""Allgather counts too, since the program may add up what it gathers."""
_LOCAL = "_roundel_local"

_overwritten: set[StorageWeakRef] = set()
"""Memory that has been reduced in place, which PyTorch does not count as a write."""


def watch() -> ReducedSizes:
    """Returns a record of the reductions from now on, for as long as the caller keeps it."""
    global is_watching
    is_watching = True
    return ReducedSizes()


def note(kind: str, name: str | None, tensors: Iterable[object], in_place: bool = False) -> None:
    if not is_watching or kind not in _KINDS or str(name).startswith("roundel."):
        return
    for tensor in tensors:
        if isinstance(tensor, Tensor):
            note_everywhere(tensor.numel(), _LOCAL in vars(tensor))
            if in_place and tensor.layout is torch.strided:
                _overwritten.difference_update([each for each in _overwritten if each.expired()])
                _overwritten.add(StorageWeakRef(tensor.untyped_storage()))


def tag_as_local(grad: Tensor) -> None:
    """Tags a tensor that autograd has just computed. `torch.autograd.grad` may return it."""
    vars(grad)[_LOCAL] = write_count(grad)


def is_local(grad: Tensor) -> bool:
    """Whether autograd has computed it, and nothing has written it since."""
    if vars(grad).get(_LOCAL) != write_count(grad):
        return False
    return grad.is_sparse or StorageWeakRef(grad.untyped_storage()) not in _overwritten
