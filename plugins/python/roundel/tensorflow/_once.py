"""Reduces each gradient exactly once, whether a tape or the optimizer meets it first.

A gradient that may have been reduced has been if all ranks hold the same bits. A second Average
changes nothing, so doubt about one leads to that. Doubt about a Sum is an error.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from roundel import _native
from roundel.common._keras.variables import is_of_table, name_of
from roundel.common._lists import at, put
from roundel.common._ops import Average, Product, Sum
from roundel.common._policy import Policy
from roundel.tensorflow import _marks
from roundel.tensorflow._checksums import are_equal, checksum
from roundel.tensorflow._flow import after, choose, require
from roundel.tensorflow._gradients import is_sent_sparse, reduce_gradients, scale_local
from roundel.tensorflow._library import Tensor
from roundel.tensorflow._shard import scaled, shard_of
from roundel.tensorflow._xla import is_compiling, refuse_if

_UNCLEAR = (
    "Roundel cannot tell whether these gradients have been summed: a distributed tape has summed "
    "gradients of the same variables, but these differ between the ranks, or are applied a second "
    "time. Wrap only the tape or only the optimizer, or use op=Average. The variables:"
)
_NOT_FROM_TAPE = (
    "These variables were local to a distributed tape, but their gradients do not come from it. "
    "Call optimizer.register_local_var for them, or reduce them with another distributed tape:"
)


def is_kept_local(variable: Any, policy: Policy) -> bool:
    return policy.is_local(variable) or _marks.is_local_to_tape(variable, policy.ranks)


def reduce_early(gradients: Sequence[Any], sources: Sequence[Any], policy: Policy) -> list[Any]:
    """For gradients that an optimizer may be given later."""
    if not policy.includes_this_rank():
        return list(gradients)
    variables = [source for source in sources if hasattr(source, "assign")]
    stamped = _marks.mark_variables(variables, list(map(policy.is_local, variables)), policy.ranks)
    local = list(map(policy.is_local, sources))
    shared = [i for i, is_local in enumerate(local) if not (is_local or is_of_table(sources[i]))]
    with after(stamped):
        totals = [_unreduced(*pair, policy) for pair in zip(gradients, sources, strict=True)]
        put(totals, shared, reduce_gradients(at(shared, gradients), at(shared, sources), policy))
        return [_marks.mark_total(total, policy.ranks) for total in totals]


def _unreduced(gradient: Any, source: Any, policy: Policy) -> Any:
    """A table's gradient is the sum over the ranks already."""
    if (shard := shard_of(source)) is None:
        return scale_local(gradient, policy) if policy.is_local(source) else gradient
    policy.require_fit_for_tables(shard.name)
    shard.tape_averages = policy.op == Average
    if gradient is None or not shard.tape_averages:
        return gradient
    shard.require_sum_of_lookups(gradient)
    return scaled(gradient, 1 / _native.size())


def _refuse(wrong: Tensor, variables: Sequence[Any], message: str) -> Any:
    if is_compiling():
        return refuse_if(wrong, message, list(map(name_of, variables)))
    names = tf.boolean_mask(list(map(name_of, variables)), wrong)
    return require(tf.logical_not(tf.reduce_any(wrong)), message, names)


class LateReduction:
    """Of the gradients that one optimizer is about to apply."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._stamps = _marks.Reader(policy.ranks)

    def __call__(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        policy, totals = self._policy, list(gradients)
        if not totals:
            return totals
        with after([g.values if isinstance(g, tf.IndexedSlices) else g for g in gradients]):
            met = self._stamps.take(variables)
        due, taped = [], []
        for index, variable in enumerate(variables):
            if _marks.is_total(totals[index], policy.ranks) or is_of_table(variable):
                continue
            if _marks.is_local_to_tape(variable, policy.ranks) and not policy.is_local(variable):
                taped.append(index)
            elif not policy.is_local(variable):
                due.append(index)
            elif not _marks.is_local_to_tape(variable, policy.ranks):
                totals[index] = scale_local(totals[index], policy)
        if taped:
            stale = tf.not_equal(tf.gather(met, taped), _marks.SINCE_LAST_STEP)
            _refuse(stale, at(taped, variables), _NOT_FROM_TAPE)
        # A tape leaves None only what is None on all ranks.
        from_tape = any(_marks.is_total(gradient, policy.ranks) for gradient in gradients)
        if due and not (from_tape and all(totals[index] is None for index in due)):
            put(totals, due, self._reduce(at(due, totals), at(due, variables), tf.gather(met, due)))
        return totals

    def _reduce(self, gradients: list[Any], variables: list[Any], met: Tensor) -> list[Any]:
        policy, is_recent = self._policy, tf.equal(met, _marks.SINCE_LAST_STEP)
        if tf.executing_eagerly():
            is_likely = bool(tf.reduce_any(is_recent))
        else:
            is_likely = any(_marks.is_reduced_in_this_graph(v, policy.ranks) for v in variables)
        # The forms must be those of the totals, since either may come out of a cond.
        gradients = [
            g if g is None or is_sent_sparse(g, policy) else tf.convert_to_tensor(g)
            for g in gradients
        ]
        # A second Average repeats sparse rows, and optimizers tell that from the same values.
        changed = [
            index
            for index, gradient in enumerate(gradients)
            if policy.op in (Sum, Product) or isinstance(gradient, tf.IndexedSlices)
        ]
        _marks.claim_for_optimizer(at(changed, variables), policy.ranks)
        if is_compiling():
            return reduce_gradients(gradients, variables, policy)

        def reduce() -> list[Any]:
            totals = reduce_gradients(gradients, variables, policy)
            if not changed:
                return totals
            given, sums, when = at(changed, gradients), at(changed, totals), tf.gather(met, changed)
            chosen = choose(
                tf.reduce_any(when > _marks.NEVER),
                lambda: _keep_reduced(given, sums, at(changed, variables), when, policy),
                lambda: sums,
            )
            put(totals, changed, chosen)
            return totals

        if not is_likely:
            return reduce()
        are_reduced = tf.reduce_all(_are_equal(gradients, policy) & is_recent)
        return choose(are_reduced, lambda: gradients, reduce)


def _are_equal(gradients: list[Any], policy: Policy) -> Tensor:
    return are_equal([tf.zeros([0]) if g is None else g for g in gradients], policy.ranks)


def _keep_reduced(
    gradients: list[Any], totals: list[Any], variables: list[Any], met: Tensor, policy: Policy
) -> list[Any]:
    """Takes each gradient as it was given if a tape had reduced it, and otherwise its total."""
    equal, is_recent = _are_equal(gradients, policy), tf.equal(met, _marks.SINCE_LAST_STEP)
    check = None
    if policy.op in (Sum, Product):
        matters = [
            gradient is not None and tf.not_equal(checksum(gradient), checksum(total))
            for gradient, total in zip(gradients, totals, strict=True)
        ]
        unclear = tf.where(equal, tf.equal(met, _marks.EARLIER) & tf.stack(matters), is_recent)
        check = _refuse(unclear, variables, _UNCLEAR)
    with after(check):
        keeps = tf.identity(equal & is_recent)
    return [
        choose(keeps[index], lambda i=index: [gradients[i]], lambda i=index: [totals[i]])[0]
        for index in range(len(totals))
    ]
