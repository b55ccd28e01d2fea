"""Handles the CUDA streams and the memory of tensors on a GPU."""

import contextlib
import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from roundel import _native
from roundel.torch._compat import count_calls_on, current_raw_stream

# An operation starts after the work in the current stream. Waiting for it makes the stream that is
# current at that time wait too.
_native.take_streams_from(current_raw_stream)
if torch.distributed.is_available():
    _native.refuse_overlap_with(functools.partial(count_calls_on, "nccl", "cuda"))


def keep_for_current_stream(tensors: Iterable[Tensor]) -> None:
    """Keeps the allocator from reusing tensors from another stream while this one uses them."""
    for tensor in tensors:
        if (stream := stream_of(tensor)) is not None:
            tensor.record_stream(stream)


def take_over_from(stream: torch.cuda.Stream | None, tensors: Iterable[Tensor | None]) -> None:
    """Lets the current stream use tensors that were made in `stream`, and then drop them."""
    if stream is None:
        return
    index = stream.device.index
    if (current := _stream_at(index, current_raw_stream(index))) is not stream:
        current.wait_stream(stream)
        keep_for_current_stream(t for t in tensors if t is not None and not t.is_sparse)


def stream_of(tensor: Tensor) -> torch.cuda.Stream | None:
    """Returns the current stream of the tensor's device, or None for a tensor on the host."""
    if not tensor.is_cuda:
        return None
    index = tensor.get_device()
    return _stream_at(index, current_raw_stream(index))


@functools.lru_cache(maxsize=256)
def _stream_at(index: int, _address: int) -> torch.cuda.Stream:
    """Cached, since making the object takes longer than the rest of a gradient's hook."""
    return torch.cuda.current_stream(index)


def within(stream: torch.cuda.Stream | None) -> contextlib.AbstractContextManager[object]:
    if stream is None or stream == torch.cuda.current_stream(stream.device):
        return contextlib.nullcontext()
    return torch.cuda.stream(stream)


@functools.cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    """Returns a stream for waits that must not block the program's streams."""
    return torch.cuda.Stream(device, priority=-1)


@functools.cache
def _output_stream(index: int) -> torch.cuda.Stream:
    """Returns a stream without work. Memory from a busy one would make the collective wait."""
    return torch.cuda.Stream(index)


def _new_output(shape: list[int], dtype: str, index: int) -> tuple[Tensor, int, int] | None:
    """Allocates an output whose length the other ranks have decided, in a new thread."""
    torch.cuda.set_device(index)  # Otherwise this thread would start a context on GPU 0.
    try:
        with within(_output_stream(index)):
            output = torch.empty(shape, dtype=getattr(torch, dtype), device=f"cuda:{index}")
            return output, output.data_ptr(), current_raw_stream(index)
    except torch.cuda.OutOfMemoryError:
        return None


_native.take_outputs_from(_new_output)
