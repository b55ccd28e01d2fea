"""Weak references that last as long as a tensor's memory does."""

import weakref

import torch
from torch import Tensor

from roundel.common._mirroring.dropped import Reference
from roundel.torch._compat import StorageWeakRef, storage_behind
from roundel.torch._tables.shard import is_replicated


class WeakTensor:
    """Gives the tensor, or another on its memory while an alias lives, as in a `state_dict()`."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._storage = weakref.ref(tensor), StorageWeakRef(tensor.untyped_storage())
        self._dtype = tensor.dtype
        self._layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def __call__(self) -> Tensor | None:
        if (tensor := self._tensor()) is not None:
            return tensor
        if (storage := storage_behind(self._storage)) is None:
            return None
        return torch.empty(0, dtype=self._dtype, device=storage.device).set_(storage, *self._layout)


def weak_reference(part: object) -> Reference[object]:
    if isinstance(part, Tensor) and is_replicated(part):
        return WeakTensor(part)
    return weakref.ref(part)
