"""The gradients that one process set is reducing, and how its ranks agree that they are done.

At the end of a *round* the ranks agree on the names of the gradients that any of them has started.
So a parameter that only some ranks used is reduced too, and one that none used keeps `grad=None`.
"""

import collections
import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import torch

from roundel import _native
from roundel.common._gradients.buckets import Bucket
from roundel.common._mirroring.key_agreement import agree_on_keys
from roundel.common._mirroring.verification import describe_differences, find_differences
from roundel.common._ops import Average, Request, synchronize_all
from roundel.common._policy import GRADIENTS
from roundel.common._process_sets import Ranks, members_of, place_in
from roundel.common._totals import REMEDY
from roundel.common.exceptions import HorovodInternalError
from roundel.torch._compat import write_count
from roundel.torch._ops import user_reductions
from roundel.torch._ops.cuda import take_over_from
from roundel.torch._ops.submit import start_into
from roundel.torch._optim.flat_buckets import start_bucket
from roundel.torch._optim.gradient import GradientState, OptimizerPolicy, Origin, Tracked
from roundel.torch._optim.hyperparameters import Hyperparameters
from roundel.torch._optim.versions import checksum_of, is_zero, stored

_NOBODY = -1
_SPARSE_MARK = "\0"
_CHANGED = (
    "Mismatched gradients: the ranks step different optimizers, or have changed reduced gradients "
    "in different ways, which only op=Average can mend:\n"
)
_CLIPPED_EARLY = (
    "Mismatched gradients: clipping has read gradients that differ between the ranks. Clip only "
    "the optimizer's parameters, and call optimizer.synchronize() between adding a rank's own term "
    "and clipping:\n"
)
_MAY_BE_SUMMED = (
    "The program has assigned gradients, and may have made them of totals, which this op would "
    f"count twice. {REMEDY}"
)


class _Status(NamedTuple):
    """The ranks take the maximum of each field. The first three are a rank, or _NOBODY."""

    in_backward: int = _NOBODY
    at_step_after_backward: int = _NOBODY
    skipped_backward: int = _NOBODY
    settings: int = 0
    negated_settings: int = 0
    changes: int = 0
    """A hash of what the program has done to reduced gradients."""
    negated_changes: int = 0
    may_be_summed: int = 0
    """Whether an assigned gradient may be a total already."""
    carries_totals: int = 0
    """Whether a gradient holds the result of an earlier round."""


def _may_be_summed(policy: OptimizerPolicy, tracked: Collection[Tracked]) -> bool:
    """Whether the program has assigned a gradient that may have been summed already."""
    if (reduced := policy.reduced) is None:
        return False
    largest = max((parameter.numel() for parameter, _ in tracked), default=0)
    return any(
        (grad := parameter.grad) is not None
        and gradient.is_assigned(grad)
        and (gradient.reduced_at > policy.stepped_at or reduced.may_hold(grad.numel(), largest))
        and not (user_reductions.is_local(grad) or is_zero(grad))
        for parameter, gradient in tracked
    )


def _note_sent(members: Iterable[Tracked]) -> None:
    for parameter, gradient in members:
        if (grad := parameter.grad) is not None:
            gradient.sent_count = write_count(grad)


class ReductionRound:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.optimizers = 0
        self.by_name: weakref.WeakValueDictionary[str, GradientState] = (
            weakref.WeakValueDictionary()
        )
        self.in_flight: dict[str, Tracked] = {}
        self._waiting = collections.defaultdict[Bucket, list[Tracked]](list)
        """Gradients in flight that wait for the rest of their bucket."""
        self._handles: dict[int, Tracked | None] = {}
        """Each operation, with its gradient unless it is a bucket's."""
        self.sparse: dict[str, int] = {}
        """Sparse gradients, with their numbers of sparse dimensions. They start only at the end of
        the round, since another rank may have the same gradient dense."""
        # Since the last synchronize().
        self._ran_backward = False
        self._reduced: set[str] = set()

    def start(self, members: Iterable[Tracked]) -> None:
        """Starts those that have a gradient, and are not in flight yet."""
        for member in members:
            parameter, gradient = member
            if (grad := parameter.grad) is None:
                continue
            if grad.is_sparse and not gradient.policy.sparse_as_dense:
                self.sparse[gradient.name] = grad.sparse_dim()
            elif gradient.name not in self.in_flight:
                self._start_dense(member)

    def _start_dense(self, member: Tracked) -> None:
        parameter, gradient = member
        if gradient.goes_in_bucket(parameter):
            bucket = gradient.bucket
            (waiting := self._waiting[bucket]).append(member)
            if len(waiting) == bucket.count:
                self._start_bucket(bucket)
        else:
            if gradient.stream is not None:
                take_over_from(gradient.stream, [parameter.grad])
            self._handles[gradient.start(parameter)] = member
            _note_sent([member])
        self.in_flight[gradient.name] = member

    def _start_bucket(self, bucket: Bucket) -> None:
        members = self._waiting.pop(bucket)
        try:
            self._handles.update(dict.fromkeys(start_bucket(members)))
        except BaseException:
            # The bucket did not start, as when the GPU is out of memory. Remove its gradients, or
            # the round's end would mark them as reduced.
            for _, gradient in members:
                self.in_flight.pop(gradient.name, None)
            raise
        _note_sent(members)

    def end_backward(self) -> None:
        self._ran_backward = True
        self._end_round(_Status(in_backward=_native.rank()))

    def synchronize(
        self, policy: OptimizerPolicy, tracked: Collection[Tracked], settings: Hyperparameters
    ) -> None:
        """Reduces what backward has not, and checks that the ranks are about to step alike."""
        may_be_summed = _may_be_summed(policy, tracked)
        rank, changes = _native.rank(), self._start_local(tracked)
        here = _Status(
            at_step_after_backward=rank if self._ran_backward else _NOBODY,
            settings=settings.digest,
            negated_settings=-settings.digest,
            changes=changes,
            negated_changes=-changes,
            may_be_summed=int(may_be_summed),
        )
        try:
            while (status := self._end_round(here)).in_backward != _NOBODY:
                here = here._replace(skipped_backward=rank)
            if status.skipped_backward != _NOBODY:
                self._copy_gradients_from(status.at_step_after_backward)
            elif status.changes != -status.negated_changes:
                self._average_changes(policy, tracked)
            elif policy.has_diverged and policy.op == Average and not policy.is_checked:
                # The ranks' gradients have differed before. Comparing them again would wait for
                # the GPU, so average those on it without comparing.
                on_gpu = [pair for pair in tracked if pair[0].is_cuda]
                if on_gpu:
                    self._average_again(on_gpu)
        finally:
            self._ran_backward = False
            self._reduced.clear()
        if status.may_be_summed:
            raise HorovodInternalError(_MAY_BE_SUMMED)
        if status.settings != -status.negated_settings:
            settings.reconcile(self.ranks)

    def _start_local(self, tracked: Iterable[Tracked]) -> int:
        """Starts reducing the gradients that are still local.

        Returns a hash of the program's changes to the other gradients.
        """
        changes = []
        for parameter, gradient in tracked:
            if (grad := parameter.grad) is None:
                gradient.origin = None
            elif gradient.is_unknown(grad):
                gradient.origin = Origin.ASSIGNED
            if gradient.origin:
                self.start([(parameter, gradient)])
            if grad is None or gradient.origin:
                changes.append(0)
            elif (grad.is_cuda and not gradient.policy.is_checked) or gradient.is_unchanged(grad):
                changes.append(1)
            else:
                changes.append(checksum_of(grad))
        return hash(tuple(changes)) >> 1

    def _end_round(self, here: _Status) -> _Status:
        started = [gradient for _, gradient in self.in_flight.values()]
        started += [self.by_name[name] for name in self.sparse]
        if any(gradient.earlier_total is not None for gradient in started):
            here = here._replace(carries_totals=1)
        sparse = [f"{name}{_SPARSE_MARK}{dims}" for name, dims in self.sparse.items()]
        try:
            agreement = agree_on_keys(GRADIENTS, [*self.in_flight, *sparse], here, self.ranks)
            if agreement.keys_by_rank is not None or sparse:
                self._start_missing(agreement.keys_by_rank or {_native.rank(): set(sparse)})
            # These buckets lack gradients that no rank has, so no rank has started them yet.
            for bucket in list(self._waiting):
                self._start_bucket(bucket)
        except torch.cuda.OutOfMemoryError:
            # The program may go on, so nothing may still write to its gradients, or hold them.
            synchronize_all(self._handles)
            raise
        finally:
            in_flight, handles = self.in_flight, self._handles
            self.in_flight, self._handles, self.sparse = {}, {}, {}
            self._waiting.clear()
        status = _Status(*agreement.maxima)
        carried = in_flight.items() if status.carries_totals else ()
        totals = {name: g.earlier_total for name, (_, g) in carried if g.earlier_total}
        for member, result in zip(handles.values(), synchronize_all(handles), strict=True):
            if member is not None:
                member[1].finish(member[0], result)
        for parameter, gradient in in_flight.values():
            gradient.mark_reduced(parameter.grad)
        self._reduced.update(in_flight)

        if _NOBODY not in (status.in_backward, status.at_step_after_backward):
            raise HorovodInternalError(
                f"Mismatched backward passes: rank {status.in_backward} ran more of them in this "
                f"step than rank {status.at_step_after_backward}. Run all but the last inside "
                "optimizer.no_sync(), use torch.autograd.grad for passes that are not training, "
                "and checkpoint with use_reentrant=False"
            )
        if status.carries_totals:
            self._check_totals(totals)
        return status

    def _start_missing(self, keys_by_rank: dict[int, set[str]]) -> None:
        holders = {item: rank for rank, items in keys_by_rank.items() for item in items}
        # A name sorts before its sparse form, so what is dense on one rank is dense on all.
        for item in sorted(holders):
            name, _, sparse_dims = item.partition(_SPARSE_MARK)
            if name in self.in_flight:
                continue
            gradient = self.by_name.get(name)
            if gradient is None or (parameter := gradient.parameter()) is None:
                raise HorovodInternalError(
                    f"Mismatched parameters: rank {holders[item]} reduces {name!r}, which rank "
                    f"{_native.rank()} lacks. All ranks must wrap the same optimizers, in the "
                    "same order"
                )
            if sparse_dims:
                member = self.in_flight[name] = parameter, gradient
                self._handles[gradient.start_sparse(parameter, int(sparse_dims))] = member
            else:
                self._start_dense((parameter, gradient))

    def _check_totals(self, sums: Mapping[str, object]) -> None:
        if differences := find_differences(sums, self.ranks):
            raise HorovodInternalError(_CHANGED + describe_differences(differences))
        # A rank that has joined would not bring its share of the earlier total.
        if len(_native.exchange(b"", GRADIENTS, members_of(self.ranks))) < place_in(self.ranks)[1]:
            raise HorovodInternalError(
                "gradients cannot be reduced twice in a step while a rank has joined: run all "
                "backward passes but the last inside optimizer.no_sync()"
            )

    def _average_changes(self, policy: OptimizerPolicy, tracked: Collection[Tracked]) -> None:
        """Finds the reduced gradients that ranks have changed differently, and averages them."""
        by_name = {gradient.name: (parameter, gradient) for parameter, gradient in tracked}
        checksums = {
            name: None if parameter.grad is None else checksum_of(parameter.grad)
            for name, (parameter, _) in by_name.items()
        }
        differences = find_differences(checksums, self.ranks)
        if not differences:
            return
        if any(
            name not in by_name or by_name[name][1].policy.op != Average for name in differences
        ):
            raise HorovodInternalError(_CHANGED + describe_differences(differences))
        members = members_of(self.ranks)
        if _native.maxima([int(policy.is_clipped_early)], GRADIENTS, members)[0]:
            raise HorovodInternalError(_CLIPPED_EARLY + describe_differences(differences))
        policy.has_diverged = True
        self._average_again(map(by_name.__getitem__, differences))

    def _average_again(self, tracked: Iterable[Tracked]) -> None:
        for parameter, gradient in tracked:
            if parameter.grad is not None:
                gradient.origin = Origin.ASSIGNED
                self.start([(parameter, gradient)])
        self._end_round(_Status(carries_totals=1))

    def _copy_gradients_from(self, root: int) -> None:
        """Broadcasts the gradients of a rank that ran backward.

        A rank that skipped backward got the totals only in step(), after the others clipped theirs.
        """
        parameters = {name: self.by_name[name].parameter() for name in sorted(self._reduced)}
        kept = bytes(p is not None and p.grad is not None for p in parameters.values())
        kept = _native.exchange(kept, GRADIENTS, members_of(self.ranks))[root]
        handles = []
        for (name, parameter), keep in zip(parameters.items(), kept, strict=True):
            if parameter is not None and not keep:
                parameter.grad = None
            elif parameter is not None and (grad := parameter.grad) is not None:
                values = [stored(grad)]
                request = Request("broadcast", name, self.ranks, root=root)
                handles.append(start_into(request, values, values, list))
        synchronize_all(handles)
