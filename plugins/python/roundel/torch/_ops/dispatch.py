"""Runs a request eagerly, or through the operator where autograd or the compiler must see it.

Calls go one way: a public function -> this module -> `custom_op`, if needed -> `submit` -> engine.
"""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from roundel import _native
from roundel.common._compression import Compressor, Unchanged, split_compressor
from roundel.common._horovod import is_horovod_script
from roundel.common._ops import Request
from roundel.torch._compat import is_compiling
from roundel.torch._compression import Compression
from roundel.torch._ops import user_reductions
from roundel.torch._ops.custom_op import apply
from roundel.torch._ops.submit import Deliver, Splits, start_eager, start_into
from roundel.torch._ops.tensors import check_tensor, with_layouts_of


class FinishedHandle:
    """The handle that compiled code gets. There an asynchronous call runs to its end at once."""

    def __init__(self, result: object) -> None:
        self.result = result


Handle: TypeAlias = int | FinishedHandle
"""What an asynchronous call returns, for `poll` and `synchronize`."""
NOT_SIMPLE = -1
"""What the native module's short path returns for a tensor that it leaves to this module."""


def only(results: list[Tensor]) -> Tensor:
    return results[0]


def pair(results: list[Tensor]) -> tuple[Tensor, Tensor]:
    return results[0], results[1]


def as_group(tensors: Iterable[Tensor]) -> list[Tensor]:
    if isinstance(tensors, Tensor):
        raise TypeError("tensors must be a list of tensors, not a tensor")
    return list(tensors)


def _traced(request: Request, tensors: Sequence[Tensor], splits: Splits) -> list[Tensor]:
    if splits is not None and not isinstance(splits, Tensor):
        splits = torch.tensor(splits, device="cpu")
    return with_layouts_of(tensors, apply(request, tensors, splits))


def begin(
    request: Request, tensors: Sequence[Tensor], deliver: Deliver, splits: Splits = None
) -> Handle:
    """Starts the collective. Its results will have the memory layouts of the inputs."""
    if is_compiling():
        return FinishedHandle(
            deliver(_traced(request, [tensor.detach() for tensor in tensors], splits))
        )
    return start_eager(request, tensors, deliver, splits)


class _Overwritten(torch.autograd.Function):
    """Marks an activation that a collective has overwritten, so that a backward through it raises.

    Otherwise autograd would take the collective for the identity.
    """

    @staticmethod
    def forward(context: FunctionCtx, tensor: Tensor) -> Tensor:
        context.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(_context: FunctionCtx, _grad: Tensor) -> Tensor:
        raise RuntimeError(
            "this backward passes through an in-place collective, which has no gradient: use the "
            "form that returns a new tensor, as in x = hvd.allreduce(x)"
        )


def _note_overwritten(tensor: Tensor) -> None:
    # A single number is usually the loss, which scripts average for their log before backward.
    if not (tensor.is_leaf or tensor.numel() == 1 or is_horovod_script()):
        with contextlib.suppress(RuntimeError):  # Autograd cannot follow writes to some views.
            _Overwritten.apply(tensor)
    torch.autograd.graph.increment_version(tensor)  # A backward that needs the old values raises.


def begin_in_place(request: Request, tensors: list[Tensor], deliver: Deliver) -> Handle:
    if not is_compiling():
        user_reductions.note(request.kind, request.name, tensors, in_place=True)
        handle = start_into(request, tensors, tensors, deliver)
        for tensor in tensors:
            if tensor.requires_grad:
                _note_overwritten(tensor)
        return handle
    with torch.no_grad():
        results = apply(request, tensors)
        for index, tensor in enumerate(tensors):
            tensor.copy_(results[index])
    return FinishedHandle(deliver(tensors))


def run(request: Request, tensors: Sequence[Tensor], splits: Splits = None) -> list[Tensor]:
    """Runs the collective to its end. Autograd can differentiate it."""
    if is_compiling():
        return _traced(request, tensors, splits)
    if not (torch.is_grad_enabled() and any(getattr(t, "requires_grad", False) for t in tensors)):
        results: list[Tensor] = _native.synchronize(start_eager(request, tensors, list, splits))
        return results
    for tensor in tensors:
        check_tensor(tensor, request.name)
    return _traced(request, tensors, splits)


def run_reduction(request: Request, tensors: list[Tensor], compression: Compressor) -> list[Tensor]:
    if compression is Compression.none:
        return run(request, tensors)
    in_engine, custom = split_compressor(compression)
    if custom is Unchanged:
        kind, name, ranks, op, prescale, postscale = request[:6]
        return run(Request(kind, name, ranks, op, prescale, postscale, in_engine), tensors)
    for tensor in tensors:
        check_tensor(tensor, request.name)
    packed = [custom.compress(tensor) for tensor in tensors]
    results = run(request, [compressed for compressed, _ in packed])
    return [custom.decompress(results[index], packed[index][1]) for index in range(len(packed))]


def poll(handle: Handle) -> bool:
    """Checks whether an asynchronous operation has ended, without waiting.

    Args:
        handle: What the call returned.

    Returns:
        Whether `synchronize(handle)` would return without waiting for another rank.
    """
    return isinstance(handle, FinishedHandle) or _native.poll(handle)


def synchronize(handle: Any) -> Any:
    """Waits for an asynchronous operation.

    Args:
        handle: What the call returned. It can be used once.

    Returns:
        The operation's result, or None for an unknown handle.

    Raises:
        HorovodInternalError: The ranks disagree, or one has failed.
    """
    return handle.result if handle.__class__ is FinishedHandle else _native.synchronize(handle)
