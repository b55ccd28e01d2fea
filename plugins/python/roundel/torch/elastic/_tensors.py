"""Pickles a tensor without copying it."""

import ctypes
import pickle

import torch
from torch import Tensor

from roundel.torch._ops.tensors import memory_order, unpermute


def reduce(tensor: Tensor) -> object:
    tensor = tensor.detach()
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_meta:
        return tensor.__reduce_ex__(5)
    order = memory_order(tensor)
    block = tensor if order is None else tensor.permute(order)
    block = block.resolve_conj().resolve_neg().contiguous().cpu()
    # NumPy lacks some of the dtypes, and may be missing.
    view = (ctypes.c_char * (block.numel() * block.element_size())).from_address(block.data_ptr())
    vars(view).update(owner=block, is_copied_on_load=True)
    dtype = str(block.dtype).removeprefix("torch.")
    return rebuild, (pickle.PickleBuffer(view), dtype, tuple(block.shape), order, tensor.is_cuda)


def rebuild(
    data: memoryview, dtype: str, shape: tuple[int, ...], order: list[int] | None, is_cuda: bool
) -> Tensor:
    """Pickled commits refer to this function, so do not move it or change its signature."""
    block = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    if data:
        block.view(-1).view(torch.uint8).copy_(torch.frombuffer(data, dtype=torch.uint8))
    block = block.cuda() if is_cuda and torch.cuda.is_available() else block
    return block if order is None else unpermute(block, order)
