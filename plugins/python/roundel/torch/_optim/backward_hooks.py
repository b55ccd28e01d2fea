"""Starts the reduction of gradients while backward runs, and completes it when backward ends.

One instance serves all optimizers. With one each, ranks could end their rounds in different orders.
"""

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Collection

import torch
from torch import Tensor

from roundel import _native
from roundel.common._compression import Unchanged
from roundel.common._gradients.buckets import EAGER_BYTES
from roundel.common._process_sets import Ranks
from roundel.torch._compat import (
    WeakIdKeyDictionary,
    current_backward_pass,
    eager,
    eager_hook,
    when_backward_ends,
)
from roundel.torch._ops.cuda import stream_of
from roundel.torch._ops.user_reductions import tag_as_local
from roundel.torch._optim.gradient import GradientState, OptimizerPolicy, Origin, Tracked
from roundel.torch._optim.hyperparameters import Hyperparameters
from roundel.torch._optim.reduction_round import ReductionRound
from roundel.torch._optim.user_hooks import watch_hooks


class BackwardHooks:
    def __init__(self) -> None:
        self._by_parameter = WeakIdKeyDictionary()
        self._rounds: dict[Ranks, ReductionRound] = {}
        self._lock = threading.RLock()
        """Autograd has one thread for the host's parameters, and another for a GPU's."""
        self._due: set[OptimizerPolicy] = set()
        self._ready: list[Tracked] = []
        """The gradients that backward has made, and that the round has not been given yet."""
        self._ready_bytes = 0
        self._is_worth_starting = False
        """Whether the ready gradients complete a GPU's bucket, or those without one have enough
        bytes."""
        self._local: list[Tracked] = []
        """The gradients that this pass leaves unreduced."""
        self._watched_pass: int | None = None
        self._callback: Callable[[], object] = lambda: None
        """A weak reference to what that pass calls when it ends."""

    def prefix_for(self, ranks: Ranks) -> str:
        """Gives the prefix for the names of a new optimizer's gradients."""
        round_ = self._rounds.setdefault(ranks, ReductionRound(ranks))
        round_.optimizers += 1
        return "gradient." if round_.optimizers == 1 else f"gradient{round_.optimizers - 1}."

    def track(self, parameter: Tensor, name: str, policy: OptimizerPolicy) -> GradientState:
        """A parameter that several optimizers share is reduced once, by the newest policy."""
        gradient: GradientState | None = self._by_parameter.get(parameter)
        if gradient is None:
            gradient = self._by_parameter[parameter] = GradientState(parameter, name, policy)
            self._hook(parameter, gradient)
        else:
            self.end_backward()
            if gradient.policy.ranks != policy.ranks:
                gradient.name = name
            gradient.bucket.count -= 1
            gradient.policy, gradient.bucket = policy, policy.buckets.add(gradient.nbytes)
        self._rounds[policy.ranks].by_name[gradient.name] = gradient
        return gradient

    @torch.inference_mode(False)  # Inference tensors have no version counter.
    @torch.no_grad()
    def synchronize(
        self, policy: OptimizerPolicy, tracked: Collection[Tracked], settings: Hyperparameters
    ) -> None:
        """Reduces what backward has not. Returns once all ranks have come here."""
        self.end_backward()
        for parameter, gradient in tracked:
            if gradient.policy.ranks != policy.ranks:
                raise ValueError(
                    f"a newer optimizer reduces {gradient.name!r} in another process set"
                )
            if gradient.local_version is not None:
                gradient.require_untouched(parameter.grad)
            if gradient.is_damaged:
                gradient.require_undamaged(parameter.grad)
        self._rounds[policy.ranks].synchronize(policy, tracked, settings)
        policy.has_local_passes = False

    @eager
    @torch.no_grad()
    def end_backward(self) -> None:
        """Autograd calls this. If backward raised, it must be called before gradients are used."""
        self._check_failed_pass()
        self._watched_pass = None
        local, self._local = self._local, []
        for parameter, gradient in local:
            if parameter.grad is not None:
                gradient.local_version = gradient.policy.version_of(parameter.grad)
        due, self._due = self._due, set()
        if not due:
            return
        try:
            self._start_ready()
            if any(policy.has_local_passes for policy in due):
                self._start_earlier_passes(due)
        finally:  # Otherwise the next pass would skip the gradients that are in flight.
            for policy in due:
                policy.last_pass = None  # The rest of an outer pass needs a round of its own.
                policy.has_local_passes = False
                policy.buckets.end_pass()
            for ranks in sorted({policy.ranks for policy in due}):
                self._rounds[ranks].end_backward()

    def _check_failed_pass(self) -> None:
        """If the last pass raised, notes any writes to the gradients that it left in flight.

        Autograd drops the callback of such a pass, which is how we can tell.
        """
        if self._watched_pass is not None and self._callback() is None:
            for round_ in self._rounds.values():
                for parameter, gradient in round_.in_flight.values():
                    gradient.note_writes_in_flight(parameter.grad)

    def _hook(self, parameter: Tensor, gradient: GradientState) -> None:
        if not (parameter.is_floating_point() or parameter.is_complex()):
            return
        # A frozen parameter takes no hooks, but may be unfrozen later.
        trainable = parameter.requires_grad
        parameter.requires_grad_(True)
        parameter.register_hook(functools.partial(self._before_accumulation, gradient))
        parameter.register_post_accumulate_grad_hook(
            functools.partial(self._after_accumulation, gradient)
        )
        watch_hooks(parameter, gradient)
        parameter.requires_grad_(trainable)

    # The two hooks run with cold caches between large kernels, where each call is many times slower
    # than in a loop. So they only take notes, and gradients are started a bucket at a time.

    @eager_hook
    def _before_accumulation(self, gradient: GradientState, incoming: Tensor | None) -> None:
        parameter = gradient.parameter()
        gradient.existed = existed = parameter is not None and parameter.grad is not None
        if (existed or gradient.origin or gradient.policy.sums) and not gradient.is_left_to_ddp:
            with self._lock:
                self._prepare_accumulation(gradient, parameter, incoming)

    def _prepare_accumulation(
        self, gradient: GradientState, parameter: Tensor | None, incoming: Tensor | None
    ) -> None:
        if gradient.policy.sums and incoming is not None:
            tag_as_local(incoming)
        if gradient.name in self._rounds[gradient.policy.ranks].in_flight:
            # The gradient is already in flight. Either nested backward passes reached it twice, as
            # in checkpointing, or the last pass raised.
            self.end_backward()
        if parameter is not None and parameter.grad is not None and _native.is_initialized():
            if gradient.local_version is not None:
                gradient.require_untouched(parameter.grad)
            if gradient.is_damaged:
                gradient.require_undamaged(parameter.grad)
            gradient.prepare_addition(parameter.grad)

    @eager_hook
    def _after_accumulation(self, gradient: GradientState, parameter: Tensor) -> None:
        if gradient.is_left_to_ddp:
            return
        policy, this_pass = gradient.policy, current_backward_pass()
        gradient.undo, gradient.stream = None, stream_of(parameter)
        with self._lock:
            if not gradient.existed:
                gradient.origin, gradient.is_damaged = Origin.CREATED, False
                gradient.local_version = gradient.earlier_total = None
            elif gradient.origin is None:
                gradient.origin = Origin.ADDED
            if policy.last_pass != this_pass:
                self._begin_pass(policy, this_pass)
            if policy in self._due:
                # This gradient must wait, since the program's own hooks may yet write to it.
                if self._is_worth_starting:
                    self._start_ready()
                self._ready.append((parameter, gradient))
                if gradient.stream is None or policy.compressor is not Unchanged:
                    self._ready_bytes += gradient.nbytes
                    self._is_worth_starting = self._ready_bytes >= EAGER_BYTES
                else:
                    bucket = gradient.bucket
                    bucket.made += 1
                    self._is_worth_starting = bucket.made == bucket.count
            elif _native.is_initialized():
                self._local.append((parameter, gradient))

    def _begin_pass(self, policy: OptimizerPolicy, this_pass: int) -> None:
        if not _native.is_initialized():
            return
        policy.last_pass = this_pass
        policy.passes_run += 1
        if policy.paused or policy.passes_run < policy.passes:
            policy.has_local_passes = True
        else:
            self._due.add(policy)
        if self._watched_pass != this_pass:
            self._check_failed_pass()
            self._watched_pass = this_pass
            when_backward_ends(callback := self.end_backward)
            self._callback = weakref.ref(callback)

    def _start_ready(self) -> None:
        ready, self._ready = self._ready, []
        self._ready_bytes, self._is_worth_starting = 0, False
        for policy, members in itertools.groupby(ready, lambda member: member[1].policy):
            self._rounds[policy.ranks].start(members)

    def _start_earlier_passes(self, due: set[OptimizerPolicy]) -> None:
        for parameter, gradient in list(self._by_parameter.items()):
            if gradient.origin and gradient.policy in due:
                self._rounds[gradient.policy.ranks].start([(parameter, gradient)])


backward_hooks = BackwardHooks()
