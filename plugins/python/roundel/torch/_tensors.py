"""Hands tensors to the engine and takes them from it, through DLPack."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from roundel import _native

_DTYPES = {getattr(torch, name): name for name in _native.dtypes() if hasattr(torch, name)}
_SUPPORTED = ", ".join(_DTYPES.values())


def check_tensor(tensor: object, name: str | None) -> None:
    what = "the tensor" if name is None else f"tensor {name!r}"
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{what} must be a torch.Tensor, not {type(tensor).__name__}")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise ValueError(f"{what} is sparse or nested, but collectives take dense tensors")
    if not tensor.is_cpu:
        raise ValueError(f"{what} is on {tensor.device}, but this build serves only the CPU")
    if tensor.dtype not in _DTYPES:
        raise ValueError(f"{what} is {tensor.dtype}, but collectives take {_SUPPORTED}")


def as_input(tensor: Tensor, name: str | None) -> Tensor:
    """The tensor itself if the engine can read it where it lies, and otherwise a copy."""
    try:
        # DLPack would drop the lazy sign of a negative view.
        if tensor.is_contiguous() and tensor.dtype in _DTYPES and tensor.is_cpu:
            return tensor.resolve_neg() if tensor.is_neg() else tensor
    except (AttributeError, RuntimeError):
        pass
    check_tensor(tensor, name)
    return tensor.detach().resolve_neg().contiguous()


def copying_back_to(tensor: Tensor) -> Callable[[Tensor], Tensor]:
    """Completes an in-place operation that had to run on a copy."""

    def finish(copy: Tensor) -> Tensor:
        tensor.detach().copy_(copy)
        return tensor

    return finish


def empty(shape: int | Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """An uninitialised tensor in the arena, where a host's ranks reduce it without copies.

    When the arena is full, this warns once and gives ordinary memory.
    """
    dtype = torch.get_default_dtype() if dtype is None else dtype
    if dtype not in _DTYPES:
        raise ValueError(f"dtype {dtype!r} is not supported: the arena holds {_SUPPORTED}")
    extents = (shape,) if isinstance(shape, int) else shape
    return from_dlpack(_native.empty(extents, _DTYPES[dtype]))


def in_arena(tensor: Tensor) -> bool:
    """Whether the tensor's memory lies in this rank's arena."""
    check_tensor(tensor, None)
    return _native.in_arena(tensor.untyped_storage().data_ptr())
