"""Makes some of PyTorch's host tensors pose as CUDA's, with the stand-in's streams.

An op on them first runs its stream, so it sees only what that stream has waited for. Mixing them
with host tensors is an error, as on a GPU, and each wait of the host's for the GPU is counted.
Memory that the program has dropped is overwritten as early as a caching allocator could reuse it.

As a program, it runs a script that way: fake_gpu.py SCRIPT [ARGUMENT...]
"""

import contextlib
import ctypes
import os
import runpy
import sys
import threading
import weakref

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_runtime = ctypes.CDLL(os.environ["ROUNDEL_CUDA_PLUGIN"])
_INDEX = int(os.environ.get("ROUNDEL_LOCAL_RANK", "0"))
GPU = torch.device("cuda", _INDEX)
_HOST = torch.device("cpu")
_aten = torch.ops.aten
_CROSSING = {_aten.copy_, _aten._to_copy, _aten.index, _aten.index_put_, _aten._foreach_copy_}
_WAITING = {_aten._local_scalar_dense, _aten.nonzero, _aten.equal, _aten._coalesce}
_COPYING = {_aten.copy_, _aten._foreach_copy_, _aten.clone, _aten.cat}

# The stream in which each was allocated, and then those that record_stream() has named.
_storages = weakref.WeakKeyDictionary()
# The storages that the engine has seen. The host's allocator would reuse their memory at once.
_exported = set()
_reused = []
# Those whose memory is Roundel's. They are freed as soon as they are dropped.
_imported = weakref.WeakSet()
_thread = threading.local()
host_waits = _copies = _copied_bytes = 0


def _storage_of(tensor):
    with torch._C._DisableTorchDispatch():
        return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def _on_gpu(tensor):
    return _storage_of(tensor) in _storages


def _placed(tensor):
    _storages.setdefault(_storage_of(tensor), [current_stream()])
    return tensor


def _call(name, *arguments):
    _runtime.cudaSetDevice(_INDEX)
    return getattr(_runtime, name)(*arguments)


class Event:
    def __init__(self, stream):
        self.handle = ctypes.c_void_p()
        _call("cudaEventCreateWithFlags", ctypes.byref(self.handle), 0)
        _call("cudaEventRecord", self.handle, stream.handle)

    def query(self):
        return _call("cudaEventQuery", self.handle) == 0

    def synchronize(self):
        _count_wait()


class Stream:
    device = GPU

    def __init__(self, device=None, priority=0):
        self.handle = ctypes.c_void_p()
        _call("cudaStreamCreateWithPriority", ctypes.byref(self.handle), 0, 0)

    def record_event(self):
        return Event(self)

    def wait_event(self, event):
        _call("cudaStreamWaitEvent", self.handle, event.handle, 0)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def is_idle(self):
        return _call("cudaStreamQuery", self.handle) == 0

    def synchronize(self):
        assert _call("cudaStreamSynchronize", self.handle) == 0


_default_stream = Stream()


def current_stream(device=None):
    return getattr(_thread, "stream", _default_stream)


@contextlib.contextmanager
def _within(stream):
    before, _thread.stream = current_stream(), stream
    yield
    _thread.stream = before


def _set_device(index):
    """PyTorch keeps its modes for each thread, and Roundel allocates outputs in new ones."""
    assert index in (_INDEX, GPU)
    if threading.current_thread() is not threading.main_thread():
        _thread.allocates_outputs = True
        _Gpu().__enter__()


def _count_wait():
    global host_waits
    host_waits += 1


def _reuse_dropped_memory():
    for storage in [s for s in list(_exported) if torch._C._storage_Use_Count(s._cdata) == 1]:
        own, *others = _storages[storage]
        if all(stream.is_idle() for stream in others):
            _exported.remove(storage)
            _reused.append(storage)
            address, length = ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes())
            _call("cudaMemsetAsync", address, 0xFF, length, own.handle)


def _count_copy(written):
    global _copies, _copied_bytes
    _copies += 1
    _copied_bytes += sum(tensor.nbytes for tensor in tree_leaves(written) if not tensor.is_sparse)


def work_done():
    """The launches and the copied bytes so far: of PyTorch's copies, and of Roundel's plugin."""
    current_stream().synchronize()
    return _copies + _runtime.stand_in_launches(), _copied_bytes + _runtime.stand_in_copied_bytes()


def registered_calls():
    return _runtime.stand_in_registered_calls()


def allocations():
    """Those that are not PyTorch's."""
    return _runtime.stand_in_allocations()


class _Gpu(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "roundel":
            with self:  # It is off while it handles an op, and this one runs the adapter.
                return sys.modules["roundel.torch._ops.custom_op"]._compute(*args)
        kwargs = dict(kwargs or {})
        tensors = [item for item in tree_leaves((args, kwargs)) if isinstance(item, Tensor)]
        ours = [tensor for tensor in tensors if _on_gpu(tensor)]
        is_ours, kind = bool(ours), op.overloadpacket
        if ours and not op.is_view:
            _reuse_dropped_memory()
            current_stream().synchronize()
            if kind not in _CROSSING and any(t.dim() and not _on_gpu(t) for t in tensors):
                raise RuntimeError(
                    f"{op} got tensors on two devices: {list(map(_on_gpu, tensors))}"
                )
        if kind in _WAITING and ours:
            _count_wait()
        # PyTorch's own code passes the true device along.
        if kwargs.get("device") is not None and kwargs["device"].type == "cuda":
            kwargs["device"], is_ours = _HOST, True
        result = op(*args, **kwargs)
        if ours and kind in _COPYING:
            _count_copy(args[0] if op._schema.is_mutable else result)
        is_ours |= kind is _aten.zeros and torch._C._current_graph_task_id() >= 0
        if is_ours and not (kind in _CROSSING and op._schema.is_mutable):
            for tensor in tree_leaves(result):
                if isinstance(tensor, Tensor):
                    _placed(tensor)
        if hasattr(_thread, "allocates_outputs"):
            _exported.add(_storage_of(result))
        return result


class _Crossing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, to_gpu):
        ctx.to_gpu = to_gpu
        copy = tensor.clone()
        _storages.pop(_storage_of(copy), None)
        return _placed(copy) if to_gpu else copy

    @staticmethod
    def backward(ctx, gradient):
        return _Crossing.apply(gradient, not ctx.to_gpu), None


def _to(tensor, *args, **kwargs):
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
    tensor = torch._C.TensorBase.to(tensor, dtype or tensor.dtype)
    if device is None or (device.type == "cuda") == _on_gpu(tensor):
        return tensor
    if not non_blocking:
        _count_wait()
    return _Crossing.apply(tensor, device.type == "cuda")


def _tolist(tensor):
    return torch._C.TensorBase.tolist(tensor.detach().to("cpu"))


def _device_of(capsule):
    """The type and the index in DLPack's struct."""
    find = ctypes.pythonapi.PyCapsule_GetPointer
    find.restype, find.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
    return (ctypes.c_int32 * 2).from_address(find(capsule, b"dltensor") + 8)


def _patch_dlpack(dlpack):
    export, adopt = dlpack.to_dlpack, torch._C._from_dlpack

    def to_dlpack(tensor):
        capsule = export(tensor)
        if _on_gpu(tensor):
            _device_of(capsule)[:] = (2, _INDEX)
            _exported.update({_storage_of(tensor)}.difference(_imported))
        return capsule

    def from_dlpack(capsule):
        was_on_gpu = _device_of(capsule)[0] == 2
        _device_of(capsule)[:] = (1, 0)
        tensor = adopt(capsule)
        if was_on_gpu:
            _imported.add(_storage_of(_placed(tensor)))
        return tensor

    dlpack.to_dlpack, torch._C._from_dlpack = to_dlpack, from_dlpack


def begin():
    """Call it before Roundel's adapter is imported."""
    _patch_dlpack(torch.utils.dlpack)
    Tensor.__dlpack_c_exchange_api__ = None  # It would show the true device.
    Tensor.is_cuda = property(_on_gpu)
    Tensor.is_cpu = property(lambda tensor: not _on_gpu(tensor))
    Tensor.device = property(lambda tensor: GPU if _on_gpu(tensor) else _HOST)
    Tensor.get_device = lambda tensor: _INDEX if _on_gpu(tensor) else -1
    Tensor.to, Tensor.tolist = _to, _tolist
    Tensor.cpu = lambda tensor: tensor.to("cpu")
    Tensor.record_stream = lambda tensor, stream: _storages[_storage_of(tensor)].append(stream)
    torch.cuda._lazy_init, torch.cuda.set_device = lambda: None, _set_device
    torch.cuda.device_count = lambda: _INDEX + 1
    torch.cuda.synchronize = lambda: current_stream().synchronize()
    torch.cuda.get_allocator_backend = lambda: "native"
    torch.cuda.Stream, torch.cuda.current_stream, torch.cuda.stream = (
        Stream,
        current_stream,
        _within,
    )
    torch._C._cuda_getCurrentRawStream = lambda index: current_stream().handle.value
    _Gpu().__enter__()


if __name__ == "__main__":
    begin()
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
