"""Reduces gradients while backward runs, and completes them when it ends.

A *round* ends with a census of the gradients that each rank has started, so that a parameter which
only some ranks used is reduced too, and one that none used keeps its `grad` of None. One reducer
serves all optimizers, because ranks could take the rounds of separate ones in different orders.
"""

import functools
import weakref
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from roundel import _native
from roundel.common._ops import synchronize_all
from roundel.common.exceptions import HorovodInternalError
from roundel.torch._async import broadcast_async_
from roundel.torch._blocking import broadcast
from roundel.torch._census import take_census
from roundel.torch._gradient import Gradient, News, Policy, when_backward_ends

_NOBODY = -1
_BUCKET_BYTES = 8 << 20
_current_pass = torch._C._current_graph_task_id


class _Whereabouts(NamedTuple):
    """For each field, one rank that it is true of, or _NOBODY."""

    in_backward: int
    at_step_after_backward: int
    skipped_backward: int


class _Flight(NamedTuple):
    gradient: Gradient
    parameter: Tensor
    handle: int


class Reducer:
    def __init__(self) -> None:
        self._by_parameter = WeakIdKeyDictionary()
        self._by_name: weakref.WeakValueDictionary[str, Gradient] = weakref.WeakValueDictionary()
        self._in_flight: dict[str, _Flight] = {}
        self._due: set[Policy] = set()
        self._bucket: list[tuple[Gradient, Tensor]] = []
        self._bucket_bytes = 0
        self._watched_pass: int | None = None
        # Since the last synchronize().
        self._ran_backward = False
        self._reduced: set[str] = set()

    def track(self, parameter: Tensor, name: str, policy: Policy) -> Gradient:
        """A parameter that several optimizers share is reduced once, by the newest policy."""
        gradient: Gradient | None = self._by_parameter.get(parameter)
        if gradient is None:
            gradient = Gradient(parameter, name, policy)
            self._by_parameter[parameter] = self._by_name[name] = gradient
            self._hook(parameter, gradient)
        gradient.policy = policy
        return gradient

    @torch.no_grad()
    def synchronize(self, gradients: Iterable[tuple[Tensor, Gradient]]) -> None:
        """Reduces what backward has not. Returns once all ranks have come here."""
        self.end_backward()
        for parameter, gradient in gradients:
            gradient.notice_assignment(parameter)
            if gradient.news:
                self._start(gradient, parameter)
        skipped = False
        try:
            while (ranks := self._end_round(False, skipped)).in_backward != _NOBODY:
                skipped = True
            if ranks.skipped_backward != _NOBODY:
                self._copy_gradients_from(ranks.at_step_after_backward)
        finally:
            self._ran_backward = False
            self._reduced.clear()

    @torch.no_grad()
    def end_backward(self) -> None:
        """Autograd calls this, unless backward raised; then it is due before gradients are used."""
        self._watched_pass = None
        due, self._due = self._due, set()
        if not (due or self._in_flight):
            return
        for policy in due:
            policy.last_pass = None  # The rest of an outer pass needs a round of its own.
        self._start_bucket()
        if any(policy.passes_per_step > 1 for policy in due):
            self._start_earlier_passes(due)
        self._ran_backward = True
        self._end_round(in_backward=True, skipped=False)

    def _hook(self, parameter: Tensor, gradient: Gradient) -> None:
        if not (parameter.is_floating_point() or parameter.is_complex()):
            return
        # A frozen parameter takes no hooks, but may be unfrozen later.
        trainable = parameter.requires_grad
        parameter.requires_grad_(True)
        parameter.register_hook(functools.partial(self._before_accumulation, gradient))
        parameter.register_post_accumulate_grad_hook(
            functools.partial(self._after_accumulation, gradient)
        )
        parameter.requires_grad_(trainable)

    # The two hooks run with cold caches between large kernels, where each line is many times slower
    # than in a loop. So they only take notes, and gradients are started a bucket at a time.

    def _before_accumulation(self, gradient: Gradient, _incoming: Tensor) -> None:
        if gradient.name in self._in_flight:
            # Nested passes, as in checkpointing, can reach it twice; or the last pass raised.
            self.end_backward()
        parameter = gradient.parameter()
        grad = None if parameter is None else parameter.grad
        gradient.existed = grad is not None
        if grad is not None and _native.is_initialized():
            gradient.set_total_aside(grad)

    def _after_accumulation(self, gradient: Gradient, parameter: Tensor) -> None:
        gradient.set_aside = None
        if not gradient.existed:
            gradient.news = News.CREATED
        elif gradient.news is None:
            gradient.news = News.ADDED
        policy, this_pass = gradient.policy, _current_pass()
        if policy.last_pass != this_pass:
            self._begin_pass(policy, this_pass)
        if policy in self._due:
            self._bucket.append((gradient, parameter))
            self._bucket_bytes += gradient.nbytes
            if self._bucket_bytes >= _BUCKET_BYTES:
                self._start_bucket()

    def _begin_pass(self, policy: Policy, this_pass: int) -> None:
        if not _native.is_initialized():
            return
        policy.last_pass = this_pass
        policy.passes += 1
        if policy.passes < policy.passes_per_step:
            return
        self._due.add(policy)
        if self._watched_pass != this_pass:
            self._watched_pass = this_pass
            when_backward_ends(self.end_backward)

    def _start_bucket(self) -> None:
        bucket, self._bucket, self._bucket_bytes = self._bucket, [], 0
        for gradient, parameter in bucket:
            if parameter.grad is not None:
                self._start(gradient, parameter)

    def _start(self, gradient: Gradient, parameter: Tensor) -> None:
        if gradient.name not in self._in_flight:
            handle = gradient.start(parameter)
            self._in_flight[gradient.name] = _Flight(gradient, parameter, handle)

    def _start_earlier_passes(self, due: set[Policy]) -> None:
        for parameter, gradient in list(self._by_parameter.items()):
            if gradient.news and gradient.policy in due and parameter.grad is not None:
                self._start(gradient, parameter)

    def _end_round(self, in_backward: bool, skipped: bool) -> _Whereabouts:
        facts = (in_backward, not in_backward and self._ran_backward, skipped)
        claims = [_native.rank() if fact else _NOBODY for fact in facts]
        try:
            census = take_census("roundel.gradients", self._in_flight, claims)
            if census.names_by_rank is not None:
                self._join_other_ranks(census.names_by_rank)
        finally:
            flights, self._in_flight = self._in_flight, {}
        synchronize_all(flight.handle for flight in flights.values())
        for flight in flights.values():
            flight.gradient.finish(flight.parameter)
        self._reduced.update(flights)

        ranks = _Whereabouts(*census.maxima)
        if _NOBODY not in (ranks.in_backward, ranks.at_step_after_backward):
            raise HorovodInternalError(
                f"Mismatched backward passes: rank {ranks.in_backward} ran more of them in this "
                f"step than rank {ranks.at_step_after_backward}. Set backward_passes_per_step to "
                "the largest number, use torch.autograd.grad for passes that are not training, "
                "and checkpoint with use_reentrant=False"
            )
        return ranks

    def _join_other_ranks(self, names_by_rank: list[set[str]]) -> None:
        for rank, names in enumerate(names_by_rank):
            for name in sorted(names.difference(self._in_flight)):
                gradient = self._by_name.get(name)
                if gradient is None or (parameter := gradient.parameter()) is None:
                    raise HorovodInternalError(
                        f"Mismatched parameters: rank {rank} reduces {name!r}, which rank "
                        f"{_native.rank()} lacks. All ranks must wrap the same optimizers, in the "
                        "same order"
                    )
                self._start(gradient, parameter)

    def _copy_gradients_from(self, root: int) -> None:
        """A rank that skipped backward got the gradients too late for, say, its clipping."""
        parameters = {name: self._by_name[name].parameter() for name in sorted(self._reduced)}
        kept = [p is not None and p.grad is not None for p in parameters.values()]
        kept = broadcast(torch.tensor(kept, device="cpu"), root, "roundel.gradients").tolist()
        handles = []
        for (name, parameter), keep in zip(parameters.items(), kept, strict=True):
            if parameter is not None and not keep:
                parameter.grad = None
            elif parameter is not None and parameter.grad is not None:
                handles.append(broadcast_async_(parameter.grad, root, name))
        synchronize_all(handles)


reducer = Reducer()
