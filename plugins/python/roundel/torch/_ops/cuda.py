"""Handles the CUDA streams of tensors on a GPU."""

import contextlib
import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from roundel import _native
from roundel.torch._compat import current_raw_stream

# An operation starts after the work in the current stream. Waiting for it makes the stream that is
# current at that time wait too.
_native.take_streams_from(current_raw_stream)


def keep_for_current_stream(tensors: Iterable[Tensor]) -> None:
    """Keeps the allocator from reusing tensors from another stream while this one uses them."""
    for tensor in tensors:
        if tensor.is_cuda:
            tensor.record_stream(torch.cuda.current_stream(tensor.device))


def stream_of(tensor: Tensor) -> torch.cuda.Stream | None:
    """Returns the current stream of the tensor's device, or None for a tensor on the host."""
    return torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None


def within(stream: torch.cuda.Stream | None) -> contextlib.AbstractContextManager[object]:
    if stream is None or stream == torch.cuda.current_stream(stream.device):
        return contextlib.nullcontext()
    return torch.cuda.stream(stream)


@functools.cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    """Returns a stream for waits that must not block the program's streams."""
    return torch.cuda.Stream(device, priority=-1)
