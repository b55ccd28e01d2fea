"""One step of a distributed optimizer."""

import functools
from collections.abc import Sequence

import tensorflow as tf

from roundel.common._keras.optimizer import Update
from roundel.common._keras.variables import is_mirrored, is_of_table
from roundel.common._lists import at, put
from roundel.common._ops import Adasum, Max, Request
from roundel.common._policy import Policy
from roundel.common._variables import key_of
from roundel.tensorflow._graph.control_flow import (
    after,
    branch,
    choose,
    copy_of,
    in_v1_graph,
    require,
)
from roundel.tensorflow._graph.origins import is_total, origin_of, reductions_in, tag, tag_total
from roundel.tensorflow._ops.dispatch import run
from roundel.tensorflow._optim.accumulator import TensorFlowAccumulator, VariableSum
from roundel.tensorflow._optim.clipping import is_clipped_locally
from roundel.tensorflow._optim.gradients import reduce_gradients
from roundel.tensorflow._optim.guard_hooks import guarding
from roundel.tensorflow._optim.reduce_once import LateReduction, is_kept_local, reduce_early, sums
from roundel.tensorflow._optim.table_updater import TableUpdater
from roundel.tensorflow._optim.unknown_origin import UnknownOriginCheck
from roundel.tensorflow._types import Gradient, Gradients, Optimizer, Tensor, Variable

_OTHER_PASSES = (
    "The ranks clip their gradients in different passes of a backward_passes_per_step, so Roundel "
    "cannot clip each pass's total. Clip in the same passes on all ranks, or give the optimizer "
    "clipnorm, global_clipnorm or clipvalue"
)


def _increment(counter: Variable | None) -> Tensor | None:
    return None if counter is None else counter.assign_add(1)


class StepBackend:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._reduce_late = LateReduction(policy)
        self._unknown = UnknownOriginCheck(policy) if sums(policy) else None
        self._tables = TableUpdater(policy)
        self._optimizer: Optimizer = None
        self._accumulator = TensorFlowAccumulator(policy)
        self._last_passes: dict[int, Tensor] = {}
        """By variable, for the gradients that reduce() has added up: whether this pass is last."""

    def expect_backward(self, variables: Sequence[Variable]) -> None:
        """Does nothing: a graph sends each gradient when it is ready anyway."""

    def take_tables(
        self,
        gradients: Sequence[Gradient | None],
        variables: Sequence[Variable],
        update: Update,
        optimizer: Optimizer,
    ) -> tuple[Sequence[Gradient | None], Update]:
        self._optimizer = optimizer
        return self._tables.intercept(gradients, variables, update, optimizer)

    def reduce(
        self, gradients: Sequence[Gradient | None], variables: Sequence[Variable]
    ) -> Gradients:
        policy = self.policy
        if policy.op == Adasum or (policy.passes > 1 and not in_v1_graph()):
            return list(gradients)
        if policy.passes == 1:
            with guarding(gradients, variables, policy):
                return reduce_early(gradients, variables, policy)
        # A v1 program clips what it gets here, and tests it for overflow.
        is_last = self._accumulator.add(gradients, variables)
        self._last_passes.update({key_of(variable): is_last for variable in variables})
        totals = choose(
            is_last,
            lambda: reduce_early(self._accumulator.take(variables), variables, policy),
            lambda: [
                None if gradient is None else tf.zeros_like(variable)
                for gradient, variable in zip(gradients, variables, strict=True)
            ],
        )
        for total, variable in zip(totals, variables, strict=True):
            if total is not None:
                total.set_shape(variable.shape)
        return totals

    def step(
        self,
        gradients: Sequence[Gradient | None],
        variables: Sequence[Variable],
        update: Update,
        counter: Variable,
    ) -> object:
        policy = self.policy
        if self._unknown is not None and policy.includes_this_rank():
            self._unknown.before_step(gradients, variables)
        # A tape has counted the step whose gradients it has reduced.
        is_counted = policy.passes == 1 and any(
            is_total(gradient, policy.ranks) and not is_of_table(variable)
            for gradient, variable in zip(gradients, variables, strict=True)
        )
        with guarding(gradients, variables, policy, counts=not is_counted) as (guard, shared):
            if policy.passes == 1 or not variables:
                result = self._update(gradients, variables, update)
            else:
                result = self._pass(gradients, variables, update, counter)
        if guard is not None:
            # Under Adasum, ranks may step at rates of their own.
            guard.after_update(None if policy.op == Adasum else self._optimizer, shared)
        return result

    def _pass(
        self,
        gradients: Sequence[Gradient | None],
        variables: Sequence[Variable],
        update: Update,
        counter: Variable,
    ) -> object:
        filled = [self._last_passes.pop(key_of(v), None) for v in variables]
        is_reduced = all(is_last is not None for is_last in filled)
        if not is_reduced:
            gradients = self._reduce_if_clipped(gradients, variables)
        is_last = filled[0] if is_reduced else self._accumulator.add(gradients, variables)

        def close() -> object:
            if self._counts_passes():
                self._require_same_pass(0 * self._passes.take())
            if is_reduced:
                totals = [tag_total(gradient, self.policy.ranks) for gradient in gradients]
                return self._update(totals, variables, update)
            added = self._accumulator.take(variables)
            for total, gradient in zip(added, gradients, strict=True):
                if gradient is not None:
                    tag(total, origin_of(gradient) | reductions_in(origin_of(total)))
            return self._update(added, variables, update)

        done = branch(is_last, close, lambda: _increment(counter))
        return done if in_v1_graph() else counter

    def _reduce_if_clipped(
        self, gradients: Sequence[Gradient | None], variables: Sequence[Variable]
    ) -> Gradients:
        """Reduces a pass that the program has clipped, since one process would clip its total."""
        policy, totals, shared = self.policy, list(gradients), self._shared(variables)
        if policy.op == Adasum or not policy.includes_this_rank():
            return totals
        number = self._passes.add(1) if self._counts_passes() else None
        if any(is_clipped_locally(gradients[i], variables[i], policy) for i in shared):
            if number is not None:
                self._require_same_pass(number)
            reduced = self._reduce_late(at(shared, gradients), at(shared, variables))
            put(totals, shared, [tag_total(total, policy.ranks) for total in reduced])
        return totals

    def _counts_passes(self) -> bool:
        """Whether ranks must check that they are at the same pass.

        They need not if no pass is reduced, or in a v1 graph, which is the same in each pass.
        """
        return self.policy.op != Adasum and self.policy.includes_this_rank() and not in_v1_graph()

    @functools.cached_property
    def _passes(self) -> VariableSum:
        """Counts this step's passes.

        It is created on first use, since creating a variable freezes TensorFlow's device setup.
        """
        return VariableSum()

    def _require_same_pass(self, number: Tensor) -> None:
        """Checks that all ranks are at the same pass before they communicate.

        `number` is the pass number for a clipped pass, and 0 at the end of a step.
        """
        request = Request("allreduce", "roundel.pass", self.policy.ranks, Max)
        [extremes] = run(request, [tf.stack([number, -number])])
        require(tf.equal(extremes[0], -extremes[1]), _OTHER_PASSES)

    def _update(
        self, gradients: Sequence[Gradient | None], variables: Sequence[Variable], update: Update
    ) -> object:
        policy = self.policy
        if not policy.includes_this_rank():
            return update(list(gradients))
        if policy.op == Adasum:
            return self._combine_steps(gradients, variables, update)
        return update(self._reduce_late(gradients, variables))

    def _shared(self, variables: Sequence[Variable]) -> list[int]:
        """Returns the positions of the variables that the ranks train together."""
        policy = self.policy
        return [
            i for i, v in enumerate(variables) if is_mirrored(v) and not is_kept_local(v, policy)
        ]

    def _combine_steps(
        self, gradients: Sequence[Gradient | None], variables: Sequence[Variable], update: Update
    ) -> object:
        """Lets each rank step on its own gradients, and combines the steps with Adasum."""
        shared = at(self._shared(variables), variables)
        before = list(map(copy_of, shared))
        with after(before):
            result = update(list(gradients))
        with after(result):
            steps = [tf.identity(new) - old for new, old in zip(shared, before, strict=True)]
        totals = reduce_gradients(steps, shared, self.policy)
        assigned = [v.assign(old + t) for v, old, t in zip(shared, before, totals, strict=True)]
        return tf.group(assigned) if in_v1_graph() else result
