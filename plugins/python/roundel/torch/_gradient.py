"""The reduction of one parameter's gradient."""

import dataclasses
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.dlpack import from_dlpack, to_dlpack

from roundel import _native
from roundel.common._ops import Sum
from roundel.torch._async import allreduce_async_
from roundel.torch._compression import Compression, Compressor
from roundel.torch._tensors import as_input


@dataclasses.dataclass(eq=False)
class Policy:
    """How one optimizer's gradients are reduced, and when."""

    op: int
    predivide_factor: float
    compression: Compressor
    sparse_as_dense: bool
    passes_per_step: int
    passes: int = 0
    """Backward passes since the last step."""
    last_pass: int | None = None


def _memory_order(tensor: Tensor) -> list[int] | None:
    """The dimensions from outermost to innermost, or None if that is their own order."""
    if tensor.is_contiguous():
        return None
    strides = tensor.stride()
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def _to_arena(values: Tensor, parameter: Tensor, name: str) -> Tensor:
    """A copy with the parameter's layout, which autograd and fused optimizers expect."""
    order = _memory_order(parameter)
    block = as_input(values if order is None else values.permute(order), name)
    copy = from_dlpack(_native.copy_to_arena(to_dlpack(block)))
    if order is None:
        return copy
    return copy.permute([order.index(dim) for dim in range(len(order))]).detach()


class Gradient:
    """Tracks whether `parameter.grad` is this rank's own or the same on all ranks."""

    def __init__(self, parameter: Tensor, name: str, policy: Policy) -> None:
        self.name = name
        self.policy = policy
        self.parameter = weakref.ref(parameter)  # The parameter's hooks own this object.
        self.nbytes = 0 if is_lazy(parameter) else parameter.numel() * parameter.element_size()
        self.unreduced = False
        self._reduced_since_step = False
        self._last_result: weakref.ref[Tensor] | None = None
        self._version_at_step = -1
        self.made_by_autograd = False
        self.earlier_total: Tensor | None = None
        self._compressed: tuple[Tensor, Any] | None = None

    def before_adding_to(self, parameter: Tensor) -> None:
        grad = parameter.grad
        self.earlier_total = grad.clone() if grad is not None and self._repeats_sum(grad) else None

    def remove_earlier_total(self, parameter: Tensor) -> None:
        total, self.earlier_total = self.earlier_total, None
        if total is not None and parameter.grad is not None and not self.made_by_autograd:
            parameter.grad.sub_(total)

    def notice_assignment(self, parameter: Tensor) -> None:
        """Marks a gradient that the program wrote itself, where no hook could see it."""
        grad = parameter.grad
        if grad is None:
            self.unreduced = False
        elif not self._reduced_since_step:
            untouched = self._is_last_result(grad) and grad._version == self._version_at_step
            self.unreduced |= not untouched

    def note_step(self, parameter: Tensor) -> None:
        self._reduced_since_step = False
        self._version_at_step = -1 if parameter.grad is None else parameter.grad._version

    def start(self, parameter: Tensor) -> int:
        """Starts the allreduce. A rank without a gradient adds zeros."""
        policy = self.policy
        wire = self._place(parameter)
        if policy.compression is not Compression.none:
            self._compressed = policy.compression.compress(wire)
            wire = self._compressed[0]
        order = _memory_order(parameter)
        if order is not None and wire.shape == parameter.shape:
            # The extra dimension makes ranks with different layouts disagree, and not mix them up.
            wire = wire.permute(order)[None]
        factor = policy.predivide_factor
        return allreduce_async_(wire, None, self.name, policy.op, 1 / factor, factor)

    def finish(self, parameter: Tensor) -> None:
        """Call when the allreduce has succeeded."""
        grad = parameter.grad
        if grad is not None and self._compressed is not None:
            grad.copy_(self.policy.compression.decompress(*self._compressed))
        self._compressed = None
        self._last_result = None if grad is None else weakref.ref(grad)
        self._reduced_since_step = True
        self.unreduced = False

    def _place(self, parameter: Tensor) -> Tensor:
        """Makes `parameter.grad` a dense tensor that holds this rank's contribution."""
        grad = parameter.grad
        movable, self.made_by_autograd = self.made_by_autograd, False
        if grad is None:
            grad = torch.zeros_like(parameter)
        elif grad.is_sparse:
            if not self.policy.sparse_as_dense:
                raise ValueError(
                    f"{self.name} is sparse: pass sparse_as_dense=True to DistributedOptimizer"
                )
            grad = grad.to_dense()
        elif self._repeats_sum(grad):
            return grad.zero_()
        elif not movable:
            return grad  # The program may hold this tensor, or it is in the arena already.
        parameter.grad = grad = _to_arena(grad, parameter, self.name)
        return grad

    def _is_last_result(self, grad: Tensor) -> bool:
        return self._last_result is not None and self._last_result() is grad

    def _repeats_sum(self, grad: Tensor) -> bool:
        """Whether `grad` is an earlier total, which only rank 0 may bring to the next Sum."""
        return (
            self.policy.op == Sum
            and not self.unreduced
            and (self._reduced_since_step or self._is_last_result(grad))
            and _native.rank() != 0
        )
