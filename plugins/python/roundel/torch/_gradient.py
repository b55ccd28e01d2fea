"""The reduction of one parameter's gradient."""

import dataclasses
import enum
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from roundel import _native
from roundel.common import _policy
from roundel.common._ops import Product, Sum
from roundel.common._process_sets import members_of, place_in
from roundel.torch._calls import only
from roundel.torch._compression import split_compressor
from roundel.torch._cuda import keep_for_current_stream
from roundel.torch._dlpack import from_dlpack, to_dlpack
from roundel.torch._fingerprints import are_equal, fingerprint, sample, stored
from roundel.torch._sparse import start_sparse
from roundel.torch._start import start_into
from roundel.torch._tensors import as_block, is_plain, memory_order, overlaps_itself, unpermute

when_backward_ends = torch.autograd.Variable._execution_engine.queue_callback


@dataclasses.dataclass(eq=False)
class Policy(_policy.Policy):
    """Also says where its optimizer is in a step."""

    passes_run: int = 0
    """Backward passes since the last step."""
    last_pass: int | None = None
    paused: bool = False
    """Inside no_sync()."""
    has_local_passes: bool = False
    """Whether a pass has left gradients unreduced."""
    steps: int = 0


def _set_apart(values: Tensor, order: list[int] | None, name: str) -> Tensor:
    """A copy in the parameter's memory order, which autograd and fused optimizers expect.

    Backward may still use the original for other tensors. On the host, the copy is in the arena.
    """
    block = as_block(values, order, name)
    if block.is_cuda:
        copy = block.detach().clone(memory_format=torch.contiguous_format)
    else:
        copy = from_dlpack(_native.copy_to_arena(to_dlpack(block)))
    return copy if order is None else unpermute(copy, order).detach()


def is_zero(grad: Tensor) -> bool:
    return not stored(grad).count_nonzero()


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
        self.stream: Any = None
        """The one in which backward last wrote it, on a GPU."""
        self.undo: Callable[[], None] | None = None
        self.is_current = False
        """Whether it has been reduced since the last step or zero_grad()."""
        self.local_state: tuple[int, int, int | Tensor] | None = None
        """What the gradient was like after a pass that left it unreduced."""
        self.earlier_total: int | None = None
        """The fingerprint of a reduced gradient that is being added to."""
        self._last_result: weakref.ref[Tensor] | None = None
        self._last_version = -1
        self._reduced_apart: tuple[Tensor, Any] | None = None

    def prepare_addition(self, grad: Tensor) -> None:
        """Call before backward may add to `grad`. If it does, drop `undo`."""
        if not self._note_total(grad):
            return
        kept = None if self._brings_totals() else grad.clone()
        if kept is not None:
            grad.zero_()
        self.news = News.ADDED

        def undo() -> None:  # torch.autograd.grad reaches a parameter without adding to it.
            if kept is not None:
                grad.copy_(kept)
            self.undo = self.earlier_total = self.news = None

        self.undo = undo
        when_backward_ends(lambda: self.undo and self.undo())

    def expire(self, parameter: Tensor, zeroed: bool) -> None:
        """After a step or zero_grad(), what is written to the gradient is this rank's own."""
        self.is_current = False
        self.local_state = self.earlier_total = None
        self._last_version = -1 if parameter.grad is None else parameter.grad._version
        if zeroed:
            self._last_result = None

    def was_written(self, grad: Tensor) -> bool:
        """Since the last reduction or step, as far as PyTorch counts writes."""
        return grad._version != self._last_version or not self._is_last_result(grad)

    def remember_local(self, grad: Tensor) -> None:
        # GradScaler, and writes through `.data`, leave the version as it is.
        self.local_state = (grad._cdata, grad._version, sample(grad))

    def require_untouched(self, grad: Tensor | None, at_step: bool) -> None:
        """Clipping or unscaling a rank's own part is not the same as doing so to the total."""
        before, self.local_state = self.local_state, None
        if grad is None or before is None or _native.size() == 1:
            return
        is_same = before[:2] == (grad._cdata, grad._version)
        if is_same and (at_step or not grad.is_cuda):  # Between passes, nothing waits for a GPU.
            is_same = are_equal(before[2], sample(grad))
        if not is_same and not is_zero(grad):
            raise RuntimeError(
                f"{self.name!r} was changed after a local backward pass, before it was reduced: "
                "call optimizer.synchronize() before clipping or unscaling"
            )

    def notice_assignment(self, parameter: Tensor) -> None:
        """Finds a gradient that the program wrote itself, where no hook could see it.

        Averaging a reduced gradient again does no harm, so doubt leads to that. Summing does.
        """
        grad = parameter.grad
        if grad is None:
            self.news = None
        elif self.news is None:
            if self.policy.op in (Sum, Product):
                reduced = self.is_current or not self.was_written(grad)
            else:
                reduced = self.is_current and self._is_last_result(grad)
            self.news = None if reduced else News.ASSIGNED

    def start(self, parameter: Tensor) -> int:
        """Starts the allreduce. A rank without a gradient adds zeros."""
        policy, order = self.policy, memory_order(parameter)
        wire = grad = self._place(parameter, order)
        in_engine, custom = split_compressor(policy.compression)
        context = None
        if custom is not None:
            wire, context = custom.compress(grad)
        if wire is grad and self.news is News.ASSIGNED:
            wire = _set_apart(grad, order, self.name)
        self._reduced_apart = None if wire is grad and custom is None else (wire, context)

        if order is not None and wire.shape == parameter.shape:
            # The extra dimension makes ranks with different layouts disagree, and not mix them up.
            wire = wire.permute(order)[None]
        if is_plain(wire):
            factor = policy.predivide_factor
            return _native.allreduce(
                to_dlpack(wire), None, self.name, members_of(policy.ranks), wire, None,
                policy.op, 1 / factor, factor, in_engine,
            )  # fmt: skip
        request = policy.request(self.name)._replace(compression=in_engine)
        alone = [wire]
        return start_into(request, alone, alone, only)

    def start_sparse(self, parameter: Tensor, sparse_dims: int) -> int:
        grad = parameter.grad
        if grad is None or not grad.is_sparse or self._repeats_sum(grad):
            # A dense one is an earlier total, zeroed or not; others are started before the census.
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
        """Call when the reduction has succeeded."""
        grad = parameter.grad
        if self.stream is not None and not result.is_sparse:
            keep_for_current_stream([result])
        if result.is_sparse:
            grad = parameter.grad = result
        elif grad is not None and self._reduced_apart is not None:
            grad.copy_(self._decompressed(*self._reduced_apart))
        self._last_result = None if grad is None else weakref.ref(grad)
        self._last_version = -1 if grad is None else grad._version
        self.is_current = True
        self._reduced_apart = self.news = self.local_state = self.earlier_total = None

    def _decompressed(self, wire: Tensor, context: Any) -> Tensor:
        custom = split_compressor(self.policy.compression)[1]
        return wire if custom is None else custom.decompress(wire, context)

    def _place(self, parameter: Tensor, order: list[int] | None) -> Tensor:
        """Makes `parameter.grad` a dense tensor that holds this rank's contribution."""
        grad = parameter.grad
        if grad is None:
            grad = torch.zeros_like(parameter)
        elif grad.is_sparse:
            grad = torch.zeros_like(parameter) if self._repeats_sum(grad) else grad.to_dense()
        elif self._repeats_sum(grad):
            return grad.zero_()
        elif self.news is News.CREATED:
            if grad.requires_grad:
                return grad  # A copy would lose the graph that create_graph=True asked for.
        elif not overlaps_itself(grad):
            return grad
        parameter.grad = grad = _set_apart(grad, order, self.name)
        return grad

    def _is_last_result(self, grad: Tensor) -> bool:
        return self._last_result is not None and self._last_result() is grad

    def _note_total(self, grad: Tensor) -> bool:
        """Whether `grad` is the result of an earlier reduction."""
        sums = self.policy.op == Sum
        if self.news is not None or not (self.is_current or (sums and self._is_last_result(grad))):
            return False
        if self.was_written(grad) and is_zero(grad):
            return False
        # Averaging comes out right even if ranks have changed their totals in different ways.
        self.earlier_total = fingerprint([grad], whole=True) if sums else 0
        return True

    def _brings_totals(self) -> bool:
        """Only one rank may bring an earlier total to a Sum."""
        return self.policy.op != Sum or place_in(self.policy.ranks)[0] == 0

    def _repeats_sum(self, grad: Tensor) -> bool:
        return self._note_total(grad) and not self._brings_totals()
