"""What tensors on a GPU need beyond those in host memory: their streams."""

import contextlib
import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from roundel import _native
from roundel.torch._compat import current_raw_stream

# Operations follow the current stream, and the stream that is current in a wait follows them.
_native.take_streams_from(current_raw_stream)


def keep_for_current_stream(tensors: Iterable[Tensor]) -> None:
    """For tensors that were allocated when an operation started, perhaps in another stream."""
    for tensor in tensors:
        if tensor.is_cuda:
            tensor.record_stream(torch.cuda.current_stream(tensor.device))


def stream_of(tensor: Tensor) -> torch.cuda.Stream | None:
    """The current one of its device, or None on the host."""
    return torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None


def within(stream: torch.cuda.Stream | None) -> contextlib.AbstractContextManager[object]:
    if stream is None or stream == torch.cuda.current_stream(stream.device):
        return contextlib.nullcontext()
    return torch.cuda.stream(stream)


@functools.cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    """For waits that must not hold up the program's streams."""
    return torch.cuda.Stream(device, priority=-1)
