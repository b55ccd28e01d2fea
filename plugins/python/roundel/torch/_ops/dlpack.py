"""PyTorch's fastest ways to and from DLPack capsules."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils import dlpack

from roundel import _native
from roundel.common._types import Capsule
from roundel.torch._compat import from_capsule


def _carries_bool() -> bool:
    try:
        dlpack.to_dlpack(torch.zeros(1, dtype=torch.bool, device="cpu"))
    except RuntimeError:
        return False
    return True


def _export_through_bytes(tensor: Tensor) -> Capsule:
    if tensor.dtype is not torch.bool:
        return dlpack.to_dlpack(tensor)
    capsule = dlpack.to_dlpack(tensor.view(torch.uint8))
    _native.relabel(capsule, "uint8", "bool")
    return capsule


def _import_through_bytes(capsule: Capsule) -> Tensor:
    is_bool = _native.relabel(capsule, "bool", "uint8")
    tensor = dlpack.from_dlpack(capsule)
    return tensor.view(torch.bool) if is_bool else tensor


to_dlpack: Callable[[Tensor], Capsule] = dlpack.to_dlpack
from_dlpack: Callable[[Capsule], Tensor] = from_capsule
if not _carries_bool():  # PyTorch 2.1
    to_dlpack, from_dlpack = _export_through_bytes, _import_through_bytes
_native.take_tensors_of(Tensor, to_dlpack)
