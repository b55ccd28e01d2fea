"""Ways to shrink a tensor for the time of an allreduce."""

from typing import Any, Protocol

import torch
from torch import Tensor


class Compressor(Protocol):
    def compress(self, tensor: Tensor, /) -> tuple[Tensor, Any]: ...

    def decompress(self, tensor: Tensor, context: Any, /) -> Tensor: ...


class _Unchanged:
    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, None]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Tensor, context: None) -> Tensor:
        return tensor


class _Float16:
    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, torch.dtype]:
        shrinks = tensor.is_floating_point() and tensor.element_size() > 2
        return tensor.half() if shrinks else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: Tensor, context: torch.dtype) -> Tensor:
        return tensor.to(context)


class Compression:
    """The built-in compressors. Any object with `compress` and `decompress` serves too."""

    none: Compressor = _Unchanged
    fp16: Compressor = _Float16


def check_compressor(compression: object) -> None:
    if not (hasattr(compression, "compress") and hasattr(compression, "decompress")):
        raise TypeError(
            "compression must be Compression.none, Compression.fp16 or an object with compress "
            f"and decompress, not {compression!r}"
        )
