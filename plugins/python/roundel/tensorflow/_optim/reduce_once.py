"""Reduces each gradient exactly once, whether a tape or the optimizer sees it first.

A gradient computed from reduced gradients counts as reduced, and checksums verify that the ranks
still agree on it. Any other gradient is reduced now. If that could sum it twice, we raise.
"""

import functools
from collections.abc import Sequence

import tensorflow as tf

from roundel import _native
from roundel.common._keras.variables import is_of_table
from roundel.common._lists import at, put
from roundel.common._ops import Average, Product, Sum
from roundel.common._policy import Policy
from roundel.common._process_sets import Ranks
from roundel.common._variables import anchor_of, name_of
from roundel.tensorflow._graph.call_hooks import note_on
from roundel.tensorflow._graph.control_flow import choose, refuse
from roundel.tensorflow._graph.origins import (
    LOCAL,
    Origin,
    awaits_call,
    decide,
    follow_if,
    is_total,
    note_totals,
    origin_of,
    tag_total,
    tracking_optimizers,
)
from roundel.tensorflow._graph.table_gradients import scaled
from roundel.tensorflow._ops.checksums import are_equal
from roundel.tensorflow._optim.clipping import reduce_then_clip
from roundel.tensorflow._optim.gradients import is_sent_sparse, reduce_gradients, scale_local
from roundel.tensorflow._tables.edits import keep_unedited
from roundel.tensorflow._tables.shard import shard_of
from roundel.tensorflow._types import Gradient, Gradients, Tensor, Variable
from roundel.tensorflow._xla.ffi import is_compiling

_REMEDY = "Wrap only the tape or only the optimizer, or use op=Average"
_ALL_PASSES = "With backward_passes_per_step, clip all passes or none"
_MIXED = (
    "Roundel cannot tell whether the gradient of {!r} has been summed: it is a mix of summed and "
    f"local gradients. {_REMEDY}. {_ALL_PASSES}"
)
_CHANGED = (
    "These gradients were made of reduced ones, but differ between the ranks, so Roundel cannot "
    f"tell which part is still to be reduced. {_REMEDY} with dense gradients. "
    f"{_ALL_PASSES}. The variables:"
)
_ROWS_AS_ARGUMENTS = (
    "Under jit_compile=True, reduced sparse gradients cannot be a function's arguments. Wrap only "
    "the tape or only the optimizer, or pass sparse_as_dense=True. The variables:"
)
_NOT_FROM_TAPE = (
    "These variables were local to a distributed tape, but their gradients do not come from it. "
    "Call optimizer.register_local_var for them, or reduce them with another distributed tape:"
)


def sums(policy: Policy) -> bool:
    """Whether a second reduction would change a total."""
    return policy.reduces and policy.op in (Sum, Product)


def local_to_tape(variable: Variable, ranks: Ranks) -> bool | None:
    """Whether it was local to the last distributed tape that met it; None if none has."""
    is_local: bool | None = getattr(anchor_of(variable), "_roundel_taped", {}).get(ranks)
    return is_local


def is_kept_local(variable: Variable, policy: Policy) -> bool:
    return policy.is_local(variable) or bool(local_to_tape(variable, policy.ranks))


def reduce_early(
    gradients: Sequence[Gradient | None], sources: Sequence[Variable], policy: Policy
) -> Gradients:
    """Reduces gradients, and tags them so that an optimizer will not reduce them again."""
    if not policy.includes_this_rank():
        return list(gradients)
    local = list(map(policy.is_local, sources))
    for source, is_local in zip(sources, local, strict=True):
        if hasattr(source, "assign"):
            note_on(anchor_of(source), "_roundel_taped", {})[policy.ranks] = is_local
    shared = [i for i, is_local in enumerate(local) if not (is_local or is_of_table(sources[i]))]
    totals = [_unreduced(*pair, policy) for pair in zip(gradients, sources, strict=True)]
    put(totals, shared, reduce_gradients(at(shared, gradients), at(shared, sources), policy))
    follow_if(tracking_optimizers)
    note_totals(at(shared, gradients), at(shared, totals), policy.ranks)
    return [tag_total(total, policy.ranks) for total in totals]


def _unreduced(gradient: Gradient | None, source: Variable, policy: Policy) -> Gradient | None:
    """Scales the gradient of a local variable or of a table. Neither needs an allreduce."""
    if (shard := shard_of(source)) is None:
        return scale_local(gradient, policy) if policy.is_local(source) else gradient
    policy.require_fit_for_tables(shard.name)
    shard.tape_averages = policy.op == Average
    if gradient is None or is_total(gradient, policy.ranks):
        return gradient
    # The wrapped tape has counted this gradient as a plain one, so undo that.
    shard.plain_gradients = max(0, shard.plain_gradients - 1)
    shard.require_sum_of_lookups(gradient)
    if not shard.tape_averages:
        return gradient
    return keep_unedited(gradient, scaled(gradient, 1 / _native.size()))


class LateReduction:
    """Reduces those of an optimizer's gradients that no distributed tape has reduced."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._sums = sums(policy)
        tracking_optimizers.add(self)

    def __call__(
        self, gradients: Sequence[Gradient | None], variables: Sequence[Variable]
    ) -> Gradients:
        policy, totals = self._policy, list(gradients)
        due, taped = [], []
        for index, variable in enumerate(variables):
            if is_total(totals[index], policy.ranks) or is_of_table(variable):
                continue
            if local_to_tape(variable, policy.ranks):
                taped += [] if policy.is_local(variable) or totals[index] is None else [index]
            elif policy.is_local(variable):
                totals[index] = scale_local(totals[index], policy)
            else:
                due.append(index)
        if taped:
            origins = list(map(origin_of, at(taped, totals)))
            is_stale = decide(origins, lambda known: any(policy.ranks not in o for o in known))
            refuse(is_stale, _NOT_FROM_TAPE, at(taped, variables))
        for group, are_reduced in self._groups(due, gradients, variables):
            put(totals, group, self._settle(at(group, totals), at(group, variables), are_reduced))
        return totals

    def _groups(
        self, due: list[int], gradients: Sequence[Gradient | None], variables: Sequence[Variable]
    ) -> list[tuple[list[int], bool | Tensor]]:
        """Groups the positions by whether their gradients have been reduced.

        The answer is a tensor for gradients that are a function's arguments, since calls may
        differ.
        """
        origins = {i: origin_of(gradients[i]) for i in due if gradients[i] is not None}
        given = [
            i for i, o in origins.items()
            if awaits_call(o) and (self._sums or LOCAL not in o)
        ]  # fmt: skip
        static = sorted(origins.keys() - set(given))
        reduced = [i for i in static if self._are_reduced([origins[i]], [variables[i]])]
        rest = sorted(set(due).difference(given, reduced))
        # A distributed tape returns None only for a gradient that is None on all ranks.
        is_taped = reduced or any(is_total(g, self._policy.ranks) for g in gradients)
        if is_taped and origins.keys().isdisjoint(rest):
            rest = []
        theirs = at(given, variables)
        at_call = decide([origins[i] for i in given], lambda o: self._are_reduced(o, theirs))
        return [pair for pair in ((reduced, True), (given, at_call), (rest, False)) if pair[0]]

    def _are_reduced(self, origins: list[Origin], variables: list[Variable]) -> bool:
        ranks = self._policy.ranks
        if all(ranks in origin and LOCAL not in origin for origin in origins):
            return True
        for origin, variable in zip(origins, variables, strict=True) if self._sums else ():
            if ranks in origin:
                raise ValueError(_MIXED.format(name_of(variable)))
        return False

    def _settle(
        self, gradients: Gradients, variables: list[Variable], are_reduced: bool | Tensor
    ) -> Gradients:
        policy = self._policy
        reduce = functools.partial(reduce_then_clip, gradients, variables, policy)
        if are_reduced is False:
            return reduce()
        # The forms must be those of the totals, since either may come out of a cond.
        kept = [g if is_sent_sparse(g, policy) else tf.convert_to_tensor(g) for g in gradients]
        # XLA's branches cannot give different numbers of rows.
        is_fixed = is_compiling() and any(isinstance(g, tf.IndexedSlices) for g in kept)

        def keep() -> Gradients:
            agree = are_equal(kept, policy.ranks)
            if not (self._sums or is_fixed):
                again = functools.partial(reduce_gradients, kept, variables, policy)
                return choose(tf.reduce_all(agree), lambda: kept, again)
            with tf.control_dependencies([refuse(~agree, _CHANGED, variables)]):
                return list(map(tf.identity, kept))

        if are_reduced is True:
            return keep()
        if is_fixed:
            refuse(are_reduced, _ROWS_AS_ARGUMENTS, variables)
            return reduce()
        return choose(are_reduced, keep, reduce)
