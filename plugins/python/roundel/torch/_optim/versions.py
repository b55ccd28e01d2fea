"""Tells whether a gradient has been replaced or written."""

import weakref

import torch
from torch import Tensor

from roundel import _native
from roundel.torch._compat import sparse_indices, sparse_values, write_count
from roundel.torch._ops.tensors import memory_order, to_host_capsule


def stored(grad: Tensor) -> Tensor:
    return sparse_values(grad) if grad.is_sparse else grad


def address_of(grad: Tensor | None) -> int:
    """Returns a number that is the same for a gradient and its detached aliases."""
    return grad.data_ptr() if type(grad) is Tensor and grad.layout is torch.strided else id(grad)


def is_zero(grad: Tensor) -> bool:
    return not stored(grad).count_nonzero()


def checksum_of(grad: Tensor) -> int:
    """Returns a checksum of the gradient's bits, in memory order. It waits for a GPU."""
    if grad.is_sparse:
        return _native.checksum(
            [to_host_capsule(sparse_indices(grad)), to_host_capsule(sparse_values(grad))]
        )
    order = memory_order(grad)
    return _native.checksum(to_host_capsule(grad if order is None else grad.permute(order)))


class Version:
    """A gradient as it was at one moment."""

    __slots__ = ("_checksum", "_count", "_tensor")

    def __init__(self, grad: Tensor, with_checksum: bool) -> None:
        self._tensor = weakref.ref(grad)
        self._count = write_count(grad)
        self._checksum = checksum_of(grad) if with_checksum else None

    def is_of(self, grad: Tensor) -> bool:
        return self._tensor() is grad

    def is_current(self, grad: Tensor) -> bool:
        """Whether this is the same tensor, and PyTorch has counted no write to it since."""
        return self._tensor() is grad and self._count == write_count(grad)

    def has_uncounted_writes(self, grad: Tensor) -> bool:
        """Whether the checksum shows a write that PyTorch missed, as one through `.data`."""
        return self._checksum is not None and self._checksum != checksum_of(grad)
