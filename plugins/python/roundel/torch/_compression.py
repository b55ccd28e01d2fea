"""Ways to shrink a tensor for the time of a reduction."""

import torch
from torch import Tensor

from roundel.common._compression import Compressor as Compressor
from roundel.common._compression import Unchanged, require_compressor
from roundel.common._ops import AS_BFLOAT16, AS_FLOAT16, UNCOMPRESSED


class _Float16:
    """The engine does this itself while it copies. The methods are for subclasses and scripts."""

    _dtype = torch.float16

    @classmethod
    def compress(cls, tensor: Tensor) -> tuple[Tensor, torch.dtype]:
        shrinks = tensor.is_floating_point() and tensor.element_size() > 2
        return tensor.to(cls._dtype) if shrinks else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: Tensor, context: torch.dtype) -> Tensor:
        return tensor.to(context)


class _BFloat16(_Float16):
    _dtype = torch.bfloat16


class Compression:
    """The built-in compressors. Any object with `compress` and `decompress` serves too."""

    none: Compressor = Unchanged
    fp16: Compressor = _Float16
    bf16: Compressor = _BFloat16


def split_compressor(compression: Compressor) -> tuple[int, Compressor | None]:
    """What the engine is to do, and the compressor that must run before it, if any."""
    if compression is Unchanged:
        return UNCOMPRESSED, None
    if compression is _Float16:
        return AS_FLOAT16, None
    if compression is _BFloat16:
        return AS_BFLOAT16, None
    require_compressor(compression)
    return UNCOMPRESSED, compression
