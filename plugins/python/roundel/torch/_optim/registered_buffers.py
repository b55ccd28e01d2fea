"""Gives each bucket of gradients memory that is registered with NCCL, and reuses it in each step.

PyTorch's allocator does not know that memory. So this module keeps the allocator's promise: reuse
comes after the work in the allocating stream, and in those that `record_stream` has named.
"""

import contextlib
import functools
import weakref

import torch
from torch import Tensor

from roundel import _native
from roundel.common._gradients.buckets import Bucket
from roundel.common._lifecycle import before_shutdown
from roundel.torch._ops.dlpack import from_dlpack
from roundel.torch._ops.tensors import DTYPES


class _Buffer:
    def __init__(self, like: Tensor, length: int) -> None:
        self.length = length
        self.device = like.device
        self.memory = _native.registered_buffer(length, DTYPES[like.dtype], like.device.index)
        self.streams: set[torch.cuda.Stream] = set()
        """The streams that may use the tensor that was lent last."""
        weakref.finalize(self, _free, self.memory).atexit = False

    def lend(self, length: int) -> Tensor | None:
        if self.memory is None or (capsule := self.memory.lend(length)) is None:
            return None
        flat, current = from_dlpack(capsule), torch.cuda.current_stream(self.device)
        for stream in self.streams - {current}:
            current.wait_stream(stream)
        self.streams = {current}
        _watch_record_stream()
        _by_address[flat.data_ptr()] = self
        return flat


_by_bucket = weakref.WeakKeyDictionary[Bucket, dict[tuple[torch.dtype, torch.device], _Buffer]]()
_by_address = weakref.WeakValueDictionary[int, _Buffer]()
_dropped: list[_native.RegisteredBuffer | None] = []


def _free(memory: _native.RegisteredBuffer | None) -> None:
    """Frees the memory, or defers that while a CUDA graph is being captured.

    Freeing waits for the GPU, which capture forbids, and garbage collection can run at any time.
    """
    _dropped.append(memory)
    if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        _dropped.clear()


@before_shutdown
def _forget_buffers() -> None:
    """Drops the buffers, since they would not be registered with the next engine."""
    _by_bucket.clear()


@functools.cache
def _watch_record_stream() -> None:
    original = Tensor.record_stream

    @functools.wraps(original)
    def record_stream(tensor: Tensor, s: torch.cuda.Stream) -> None:
        original(tensor, s)
        # Sparse tensors and a tracer's tensors have no storage whose address could be looked up.
        if type(tensor) is Tensor:
            with contextlib.suppress(RuntimeError, KeyError):
                _by_address[tensor.untyped_storage().data_ptr()].streams.add(s)

    Tensor.record_stream = record_stream  # type: ignore[method-assign,assignment]


def registered_empty(bucket: Bucket, like: Tensor, length: int) -> Tensor | None:
    """Returns the bucket's buffer, unless there is none or the program holds an old gradient."""
    # PyTorch's other allocators refuse `record_stream` for memory that is not theirs.
    if torch.cuda.get_allocator_backend() != "native":
        return None
    buffers, key = _by_bucket.setdefault(bucket, {}), (like.dtype, like.device)
    # A bucket is shorter in a step that leaves parameters unused.
    if key not in buffers or buffers[key].length < length:
        buffers[key] = _Buffer(like, length)
    return buffers[key].lend(length)
