"""The reduction of one parameter's gradient."""

import dataclasses
import enum
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.dlpack import from_dlpack, to_dlpack

from roundel import _native
from roundel.common._ops import Product, Sum
from roundel.torch._async import allreduce_async_
from roundel.torch._compression import Compression, Compressor
from roundel.torch._tensors import as_input

when_backward_ends = torch.autograd.Variable._execution_engine.queue_callback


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


def _overlaps_itself(tensor: Tensor) -> bool:
    return any(
        n > 1 and stride == 0 for n, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )


class News(enum.Enum):
    """How this rank's own values came into `parameter.grad`."""

    CREATED = enum.auto()
    """By backward, in a tensor that the program has not seen."""
    ADDED = enum.auto()
    """By backward, to a tensor that the program may hold."""
    ASSIGNED = enum.auto()
    """By the program, in a tensor that may share its memory with other gradients."""


class Gradient:
    """Tracks whether `parameter.grad` is this rank's own or the same on all ranks."""

    def __init__(self, parameter: Tensor, name: str, policy: Policy) -> None:
        self.name = name
        self.policy = policy
        self.parameter = weakref.ref(parameter)  # The parameter's hooks own this object.
        self.nbytes = 0 if is_lazy(parameter) else parameter.numel() * parameter.element_size()
        self.news: News | None = None
        """None if nothing awaits reduction."""
        self.existed = False
        """Whether there was a gradient just before backward last reached the parameter."""
        self.set_aside: Tensor | None = None
        self._is_current = False
        self._last_result: weakref.ref[Tensor] | None = None
        self._last_version = -1
        self._reduced_apart: tuple[Tensor, Any] | None = None

    def set_total_aside(self, grad: Tensor) -> None:
        """Call before backward may add to `grad`. If it does, drop `set_aside`."""
        if not self._repeats_sum(grad):
            return
        self.set_aside = grad.clone()
        grad.zero_()
        self.news = News.ADDED

        def restore() -> None:  # torch.autograd.grad reaches a parameter without adding to it.
            if self.set_aside is not None:
                grad.copy_(self.set_aside)
                self.set_aside = self.news = None

        when_backward_ends(restore)

    def expire(self, parameter: Tensor) -> None:
        """After a step or zero_grad(), what is written to the gradient is this rank's own."""
        self._is_current = False
        self._last_version = -1 if parameter.grad is None else parameter.grad._version

    def notice_assignment(self, parameter: Tensor) -> None:
        """Finds a gradient that the program wrote itself, where no hook could see it.

        Averaging a reduced gradient again does no harm, so doubt leads to that. Summing does.
        """
        grad = parameter.grad
        if grad is None:
            self.news = None
        elif self.news is None:
            if self.policy.op in (Sum, Product):
                reduced = self._is_current or (
                    self._is_last_result(grad) and grad._version == self._last_version
                )
            else:
                reduced = self._is_current and self._is_last_result(grad)
            self.news = None if reduced else News.ASSIGNED

    def start(self, parameter: Tensor) -> int:
        """Starts the allreduce. A rank without a gradient adds zeros."""
        policy = self.policy
        grad = self._place(parameter)
        wire, context = policy.compression.compress(grad)
        if self.news is News.ASSIGNED and wire is grad:
            wire = _to_arena(grad, parameter, self.name)
        in_place = wire is grad and policy.compression is Compression.none
        self._reduced_apart = None if in_place else (wire, context)

        order = _memory_order(parameter)
        if order is not None and wire.shape == parameter.shape:
            # The extra dimension makes ranks with different layouts disagree, and not mix them up.
            wire = wire.permute(order)[None]
        factor = policy.predivide_factor
        return allreduce_async_(wire, None, self.name, policy.op, 1 / factor, factor)

    def finish(self, parameter: Tensor) -> None:
        """Call when the allreduce has succeeded."""
        grad = parameter.grad
        if grad is not None and self._reduced_apart is not None:
            grad.copy_(self.policy.compression.decompress(*self._reduced_apart))
        self._last_result = None if grad is None else weakref.ref(grad)
        self._is_current = True
        self._reduced_apart = self.news = None

    def _place(self, parameter: Tensor) -> Tensor:
        """Makes `parameter.grad` a dense tensor that holds this rank's contribution."""
        grad = parameter.grad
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
        elif self.news is News.CREATED:
            if grad.requires_grad:
                return grad  # A copy would lose the graph that create_graph=True asked for.
        elif not _overlaps_itself(grad):
            return grad
        parameter.grad = grad = _to_arena(grad, parameter, self.name)
        return grad

    def _is_last_result(self, grad: Tensor) -> bool:
        return self._last_result is not None and self._last_result() is grad

    def _repeats_sum(self, grad: Tensor) -> bool:
        """Whether `grad` is an earlier total, which only rank 0 may bring to the next Sum."""
        return (
            self.policy.op == Sum
            and self.news is None
            and (self._is_current or self._is_last_result(grad))
            and _native.rank() != 0
        )
