"""A checksum of tensors on a GPU, which copies only a 2048th of their bytes to the host."""

import collections
import functools
import random
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from roundel import _native
from roundel.torch._ops.tensors import memory_order, to_host_capsule

_ROW_WORDS = 4096
_ROW_BYTES = 4 * _ROW_WORDS
_CHUNK_BYTES = 32 << 20
"""Tensors are summed in chunks, since the sums need three times a chunk's memory."""


@functools.cache
def _weights(device: torch.device) -> Tensor:
    """Returns fixed random weights. They are odd, so changing one word always changes the sum."""
    numbers = random.Random(0)
    weights = [numbers.getrandbits(63) | 1 for _ in range(_ROW_WORDS)]
    return torch.tensor(weights, device="cpu").to(device)


def _chunks(flats: Iterable[Tensor], length: int) -> Iterator[list[Tensor]]:
    """Cuts and groups the tensors, so that each group but the last has `length` elements."""
    chunk: list[Tensor] = []
    room = length
    for rest in flats:
        while rest.numel() > room:
            yield [*chunk, rest[:room]]
            rest, chunk, room = rest[room:], [], length
        chunk.append(rest)
        room -= rest.numel()
    yield chunk


def _row_sums(chunk: list[Tensor]) -> Tensor:
    """Views the chunk as rows of 32-bit words, and returns each row's weighted sum.

    Integers wrap around, so every kind of GPU gets the same sums in any order.
    """
    first, count = chunk[0], sum(map(Tensor.numel, chunk))
    padding = first.new_zeros(-count % (_ROW_BYTES // first.element_size()))
    words = torch.cat([*chunk, padding]).view(torch.int32).view(-1, _ROW_WORDS)
    return (words * _weights(first.device)).sum(1)


@torch.no_grad()
def gpu_checksum(tensors: Iterable[Tensor]) -> int:
    """Returns a checksum of one GPU's tensors' bits, in memory order. It waits for the GPU."""
    by_dtype = collections.defaultdict(list)
    for tensor in tensors:
        if tensor.numel():
            order = memory_order(tensor)
            by_dtype[tensor.dtype].append((tensor.permute(order) if order else tensor).flatten())
    sums = [
        _row_sums(chunk)
        for dtype, group in by_dtype.items()
        for chunk in _chunks(group, _CHUNK_BYTES // dtype.itemsize)
    ]
    return _native.checksum(to_host_capsule(torch.cat(sums))) if sums else 0
