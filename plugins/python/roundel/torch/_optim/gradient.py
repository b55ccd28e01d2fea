"""One parameter's gradient, which is local, in flight or reduced.

Backward's hooks say when it becomes local. The tensor's identity and version say what the program
has done to it since.
"""

import dataclasses
import enum
import weakref
from collections.abc import Callable
from typing import TypeGuard

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from roundel import _native
from roundel.common._compression import Unchanged, split_compressor
from roundel.common._gradients.buckets import Bucket, BucketPlan
from roundel.common._ops import Product, Sum
from roundel.common._policy import Policy
from roundel.common._process_sets import members_of, place_in
from roundel.common._totals import ReducedSizes
from roundel.torch._compat import when_backward_ends, write_count
from roundel.torch._ops import user_reductions
from roundel.torch._ops.cuda import keep_for_current_stream
from roundel.torch._ops.dispatch import only
from roundel.torch._ops.dlpack import from_dlpack, to_dlpack
from roundel.torch._ops.sparse_allreduce import start_sparse
from roundel.torch._ops.submit import start_into
from roundel.torch._ops.tensors import (
    DTYPES,
    as_block,
    is_plain,
    memory_order,
    overlaps_itself,
    unpermute,
)
from roundel.torch._optim.versions import Version, checksum_of, is_zero

# On the host, each gradient has its own place in the arena, and the engine fuses without copies.
_BUCKETS_ON_HOST = False


@dataclasses.dataclass(eq=False)
class OptimizerPolicy(Policy):
    """The shared policy, with how far its optimizer has come in the current step."""

    buckets: BucketPlan = dataclasses.field(default_factory=BucketPlan)
    passes_run: int = 0
    """Backward passes since the last step."""
    last_pass: int | None = None
    paused: bool = False
    """Whether the program is inside no_sync()."""
    has_local_passes: bool = False
    """Whether a pass has left gradients unreduced."""
    is_checked: bool = False
    """Whether the guard checks this step. Its gradients then get whole checksums too."""
    has_uncounted_writes: bool = False
    """Whether checksums have shown writes that PyTorch's version counters miss. If so, gradients
    in host memory get checksums in every step."""
    has_diverged: bool = False
    """Whether ranks have changed reduced gradients in different ways."""
    is_clipped_early: bool = False
    """Whether this step's clipping has read gradients that may differ between the ranks."""
    stepped_at: int = 0
    """The value of `user_reductions.now()` at the last step."""
    reduced: ReducedSizes | None = None
    """What the program has reduced since then, if a second reduction could do harm."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.sums = self.op in (Sum, Product)
        """Whether a second reduction would change a gradient."""
        self.in_engine, self.compressor = split_compressor(self.compression)
        """The engine's code for the compression, and the compressor that Python must run."""

    def begin_step(self) -> None:
        self.stepped_at = user_reductions.now()
        if self.sums and place_in(self.ranks)[1] > 1:
            self.reduced = user_reductions.watch()

    def wants_checksum(self, grad: Tensor) -> bool:
        return self.is_checked or (self.has_uncounted_writes and not grad.is_cuda)

    def version_of(self, grad: Tensor) -> Version:
        return Version(grad, self.wants_checksum(grad))


def _private_copy(values: Tensor, order: list[int] | None, name: str) -> Tensor:
    """A copy in the parameter's memory order, which autograd and fused optimizers expect.

    Backward may still use the original for other tensors. On the host, the copy is in the arena.
    """
    block = as_block(values, order, name)
    if block.is_cuda:
        copy = block.detach().clone(memory_format=torch.contiguous_format)
    else:
        copy = from_dlpack(_native.copy_to_arena(to_dlpack(block)))
    return copy if order is None else unpermute(copy, order).detach()


def _is_usual(grad: Tensor | None) -> TypeGuard[Tensor]:
    return grad is not None and grad.is_cpu and not grad.requires_grad and is_plain(grad)


class Origin(enum.Enum):
    """How this rank's own values came into `parameter.grad`."""

    CREATED = enum.auto()
    """By backward, in a tensor that the program has not seen."""
    ADDED = enum.auto()
    """By backward, to a tensor that the program may hold."""
    ASSIGNED = enum.auto()
    """By the program, in a tensor that may share its memory with other gradients."""


class GradientState:
    def __init__(self, parameter: Tensor, name: str, policy: OptimizerPolicy) -> None:
        self.name = name
        self.policy = policy
        self.parameter = weakref.ref(parameter)  # The parameter's hooks own this object.
        self.nbytes = 0 if is_lazy(parameter) else parameter.numel() * parameter.element_size()
        self.bucket: Bucket = policy.buckets.add(self.nbytes)
        self.origin: Origin | None = None
        """None unless it is local or in flight."""
        self.is_reduced = False
        """Whether it has been reduced since the last step or zero_grad()."""
        self.is_left_to_ddp = False
        """Whether DistributedDataParallel may write it in backward, until the next step."""
        self.existed = False
        """Whether there was a gradient just before backward last reached the parameter."""
        self.stream: torch.cuda.Stream | None = None
        """The CUDA stream in which backward last wrote it."""
        self.undo: Callable[[], None] | None = None
        self.local_version: Version | None = None
        """Its version after the last backward pass, if that left it unreduced."""
        self.earlier_total: int | None = None
        """The checksum of a reduced gradient that is being added to."""
        self.sent_count: int | None = None
        """Its write count when the engine got it, while that reduces it in place."""
        self.is_damaged = False
        """Whether the program and the engine have written to it at the same time."""
        self._result: Version | None = None
        self.reduced_at = 0
        """The value of `user_reductions.now()` at its last reduction."""
        self._reduced_copy: tuple[Tensor, object] | None = None

    def prepare_addition(self, grad: Tensor) -> None:
        """Prepares for backward to add to `grad`, which may hold an earlier total.

        Under Sum, only one rank may keep that total. Set `undo` to None once backward has added.
        """
        if not self._note_total(grad):
            return
        kept = None if self._brings_totals() else grad.clone()
        if kept is not None:
            grad.zero_()
        self.origin = Origin.ADDED

        def undo() -> None:  # torch.autograd.grad reaches a parameter without adding to it.
            if kept is not None:
                grad.copy_(kept)
            self.undo = self.earlier_total = self.origin = None

        self.undo = undo
        when_backward_ends(lambda: self.undo and self.undo())

    def expire(self, parameter: Tensor, zeroed: bool) -> None:
        """Ends the gradient's step. Whatever is written to it from now on is this rank's own."""
        grad = None if zeroed or self.origin else parameter.grad
        if grad is None or not (self.is_reduced or self._holds_result(grad)):
            self._result = None
        elif self.policy.wants_checksum(grad) or not (
            self._result and self._result.is_current(grad)
        ):
            self._result = self.policy.version_of(grad)
        self.is_reduced = self.is_damaged = False
        self.local_version = self.earlier_total = None

    def leave_to_ddp(self) -> None:
        """Lets DDP reduce the gradient.

        It then counts as assigned, so `synchronize` averages it.
        """
        self.is_left_to_ddp, self.is_reduced = True, False
        self.origin = self._result = self.local_version = self.earlier_total = None

    def is_unchanged(self, grad: Tensor) -> bool:
        """Whether nothing has written it since it was reduced, or since the step that used it."""
        return self._is_as_in(self._result, grad)

    def is_assigned(self, grad: Tensor) -> bool:
        """Whether the program wrote the gradient itself, so that no backward hook saw it."""
        return self.origin is None and not self.is_reduced and not self.is_unchanged(grad)

    def is_unknown(self, grad: Tensor) -> bool:
        """Whether a step must reduce it, although backward has not written it.

        One that is left from the last step may have been written through `.data`, so it is reduced
        again where that does no harm.
        """
        if self.origin is not None or self.is_reduced:
            return False
        return not (self.policy.sums and self.is_unchanged(grad))

    def awaits_reduction(self, grad: Tensor) -> bool:
        """Whether the gradient is unreduced: accumulated locally, or written by the program."""
        if self.local_version is not None:
            return True
        # Between checks, a GPU's gradients have no checksums that would show a write.
        may_be_written = grad.is_cuda and self.policy.has_uncounted_writes and self.is_unknown(grad)
        return (may_be_written or self.is_assigned(grad)) and not is_zero(grad)

    def require_untouched(self, grad: Tensor | None) -> None:
        """Raises if the program has changed a gradient that a local pass left unreduced.

        Clipping each rank's part gives another result than clipping the total.
        """
        before, self.local_version = self.local_version, None
        if grad is None or before is None or _native.size() == 1:
            return
        if not self._is_as_in(before, grad) and not is_zero(grad):
            raise RuntimeError(
                f"{self.name!r} was changed after a local backward pass, before it was reduced: "
                "call optimizer.synchronize() before clipping or unscaling"
            )

    def note_writes_in_flight(self, grad: Tensor | None) -> None:
        if grad is not None and self.sent_count not in (None, write_count(grad)):
            self.is_damaged = True

    def require_undamaged(self, grad: Tensor | None) -> None:
        """Raises unless the program has cleared the gradient since it was damaged."""
        if grad is not None and not is_zero(grad):
            raise RuntimeError(
                f"{self.name!r} was changed in place while a backward pass that had raised was "
                "still reducing it: after such an error, clear the gradients with "
                "optimizer.zero_grad(), or with set_to_none=True"
            )
        self.is_damaged = False

    def goes_in_bucket(self, parameter: Tensor) -> bool:
        """Whether it is reduced with its bucket, and not alone. All ranks answer alike."""
        return (
            (parameter.is_cuda or _BUCKETS_ON_HOST)
            and parameter.dtype in DTYPES
            and self.policy.compressor is Unchanged
        )

    def contribution(self, parameter: Tensor) -> Tensor:
        """Returns `parameter.grad` as a dense tensor. A rank without a gradient adds zeros."""
        self._reduced_copy, grad = None, parameter.grad
        if self.origin is Origin.CREATED and grad is not None and not grad.is_sparse:
            return grad
        return self._place(parameter, memory_order(parameter))

    def start(self, parameter: Tensor) -> int:
        """Starts an allreduce of this gradient alone. A rank without a gradient adds zeros."""
        policy, grad = self.policy, parameter.grad
        in_engine, custom = policy.in_engine, policy.compressor
        order = memory_order(parameter)
        if self.origin is Origin.CREATED and custom is Unchanged and not order and _is_usual(grad):
            # Nearly all come this way, between large kernels that leave the caches cold.
            parameter.grad = wire = from_dlpack(_native.copy_to_arena(to_dlpack(grad)))
            self._reduced_copy = None
            return self._submit(wire, in_engine)
        grad = self._place(parameter, order)
        wire, context = custom.compress(grad)
        if wire is grad and self.origin is Origin.ASSIGNED:
            wire = _private_copy(grad, order, self.name)
        self._reduced_copy = None if wire is grad and custom is Unchanged else (wire, context)

        if order is not None and wire.shape == parameter.shape:
            # Add a dimension, so that ranks with different layouts get a shape mismatch, and not
            # a sum of unrelated elements.
            wire = wire.permute(order)[None]
        if is_plain(wire):
            return self._submit(wire, in_engine)
        request = policy.request(self.name)._replace(compression=in_engine)
        alone = [wire]
        return start_into(request, alone, alone, only)

    def _submit(self, wire: Tensor, compression: int) -> int:
        policy = self.policy
        return _native.allreduce(
            to_dlpack(wire), None, self.name, members_of(policy.ranks), wire, None,
            policy.op, 1 / policy.predivide_factor, policy.predivide_factor, compression,
        )  # fmt: skip

    def start_sparse(self, parameter: Tensor, sparse_dims: int) -> int:
        grad = parameter.grad
        if grad is None or not grad.is_sparse or self._repeats_sum(grad):
            # A dense gradient here is an earlier total, possibly zeroed. The reduction of any other
            # dense gradient has already started.
            if grad is not None and not grad.is_sparse and not is_zero(grad):
                raise RuntimeError(
                    f"{self.name!r} was dense, but is now sparse on another rank: "
                    "pass sparse_as_dense=True"
                )
            indices = torch.empty(sparse_dims, 0, dtype=torch.int64, device=parameter.device)
            values = parameter.new_empty((0, *parameter.shape[sparse_dims:]))
            grad = torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)
        return start_sparse(grad, self.name, self.policy.op, self.policy.ranks)

    def finish(self, parameter: Tensor, result: Tensor) -> None:
        """Stores the result of `start` or `start_sparse`."""
        grad = parameter.grad
        if self.stream is not None and not result.is_sparse:
            keep_for_current_stream([result])
        if result.is_sparse:
            parameter.grad = result
        elif grad is not None and self._reduced_copy is not None:
            grad.copy_(self.policy.compressor.decompress(*self._reduced_copy))

    def mark_reduced(self, grad: Tensor | None) -> None:
        self._result = None if grad is None else self.policy.version_of(grad)
        self.is_reduced, self.reduced_at = True, user_reductions.now()
        self._reduced_copy = self.origin = self.local_version = self.earlier_total = None
        self.sent_count = None

    def _place(self, parameter: Tensor, order: list[int] | None) -> Tensor:
        """Makes `parameter.grad` a dense tensor that holds this rank's contribution."""
        grad = parameter.grad
        if grad is None:
            grad = torch.zeros_like(parameter)
        elif grad.is_sparse:
            grad = torch.zeros_like(parameter) if self._repeats_sum(grad) else grad.to_dense()
        elif self._repeats_sum(grad):
            return grad.zero_()
        elif self.origin is Origin.CREATED:
            if grad.requires_grad:
                return grad  # A copy would lose the graph that create_graph=True asked for.
        elif not overlaps_itself(grad):
            return grad
        parameter.grad = grad = _private_copy(grad, order, self.name)
        return grad

    def _is_as_in(self, version: Version | None, grad: Tensor) -> bool:
        if version is None or not version.is_current(grad):
            return False
        if version.has_uncounted_writes(grad):
            self.policy.has_uncounted_writes = True
            return False
        return True

    def _holds_result(self, grad: Tensor | None) -> bool:
        return grad is not None and self._result is not None and self._result.is_of(grad)

    def _note_total(self, grad: Tensor) -> bool:
        """Whether `grad` is the result of an earlier reduction."""
        sums = self.policy.op == Sum
        if self.origin is not None or not (self.is_reduced or (sums and self._holds_result(grad))):
            return False
        if not self.is_unchanged(grad) and is_zero(grad):
            return False
        # Averaging comes out right even if ranks have changed their totals in different ways.
        self.earlier_total = checksum_of(grad) if sums else 0
        return True

    def _brings_totals(self) -> bool:
        """Whether this rank adds an earlier total to the reduction. Under Sum, only one may."""
        return self.policy.op != Sum or place_in(self.policy.ranks)[0] == 0

    def _repeats_sum(self, grad: Tensor) -> bool:
        return self._note_total(grad) and not self._brings_totals()


Tracked = tuple[Tensor, GradientState]
