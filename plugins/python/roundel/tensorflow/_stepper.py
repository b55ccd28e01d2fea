"""One step of a distributed optimizer."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from roundel.common._keras.optimizer import Update
from roundel.common._keras.variables import anchor_of, is_mirrored
from roundel.common._lifecycle import settings
from roundel.common._ops import Adasum, Max, Request
from roundel.common._policy import Policy
from roundel.tensorflow._checksums import assert_mirrored
from roundel.tensorflow._flow import after, branch, choose, copy_of, in_v1_graph
from roundel.tensorflow._gradients import reduce_gradients
from roundel.tensorflow._library import Tensor, run
from roundel.tensorflow._marks import mark_total
from roundel.tensorflow._once import LateReduction, is_kept_local, reduce_early
from roundel.tensorflow._table_stepper import TableStepper
from roundel.tensorflow._window import Tally, Window


def _increment(counter: Any) -> Any:
    return None if counter is None else counter.assign_add(1)


class Stepper:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._reduce_late = LateReduction(policy)
        self.take_tables = TableStepper(policy).intercept
        self._windows: dict[tuple[int, ...], Window] = {}
        self._last_passes: dict[int, Tensor] = {}
        """By variable, for the windows that reduce() has filled: whether this pass ends it."""

    def expect_backward(self, variables: Sequence[Any]) -> None:
        """A graph needs no notice to send gradients as they come."""

    def reduce(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        policy = self.policy
        if policy.op == Adasum or (policy.passes > 1 and not in_v1_graph()):
            return list(gradients)
        if policy.passes == 1:
            return reduce_early(gradients, variables, policy)
        # A v1 program clips what it gets here, and tests it for overflow.
        window, is_last = self._add_to_window(gradients, variables)
        self._last_passes.update({id(anchor_of(variable)): is_last for variable in variables})
        totals = choose(
            is_last,
            lambda: reduce_early(window.take_sums(policy.window_divisor), variables, policy),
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
        self, gradients: Sequence[Any], variables: Sequence[Any], update: Update, counter: Any
    ) -> Any:
        if self.policy.passes == 1 or not variables:
            return self._update(gradients, variables, update)
        filled = [self._last_passes.pop(id(anchor_of(v)), None) for v in variables]
        if all(is_last is not None for is_last in filled):
            window, is_last = None, filled[0]
        else:
            window, is_last = self._add_to_window(gradients, variables)

        def close() -> Any:
            if window is None:
                totals = [mark_total(gradient, self.policy.ranks) for gradient in gradients]
                return self._update(totals, variables, update)
            return self._update(window.take_sums(self.policy.window_divisor), variables, update)

        done = branch(is_last, close, lambda: _increment(counter))
        return done if in_v1_graph() else counter

    def _add_to_window(
        self, gradients: Sequence[Any], variables: Sequence[Any]
    ) -> tuple[Window, Tensor]:
        key = tuple(id(anchor_of(variable)) for variable in variables)
        if key not in self._windows:
            self._windows[key] = Window(variables, self.policy.passes)
        others = [w for k, w in self._windows.items() if k != key and not set(k).isdisjoint(key)]
        with after([window.require_closed() for window in others]):
            return self._windows[key], self._windows[key].add(gradients)

    def _update(self, gradients: Sequence[Any], variables: Sequence[Any], update: Update) -> Any:
        policy = self.policy
        if not policy.includes_this_rank():
            return update(list(gradients))
        if policy.op == Adasum:
            result = self._combine_steps(gradients, variables, update)
        else:
            result = update(self._reduce_late(gradients, variables))
        if not settings.verify_every:
            return result
        with after(result):
            verified = self._verify_if_due(self._shared(variables))
        return verified if in_v1_graph() else result

    def _shared(self, variables: Sequence[Any]) -> list[Any]:
        return [v for v in variables if is_mirrored(v) and not is_kept_local(v, self.policy)]

    def _combine_steps(
        self, gradients: Sequence[Any], variables: Sequence[Any], update: Update
    ) -> Any:
        """Adasum weighs the ranks' steps, and not their gradients."""
        shared = self._shared(variables)
        before = list(map(copy_of, shared))
        with after(before):
            result = update(list(gradients))
        with after(result):
            steps = [tf.identity(new) - old for new, old in zip(shared, before, strict=True)]
        totals = reduce_gradients(steps, shared, self.policy)
        assigned = [v.assign(old + t) for v, old, t in zip(shared, before, totals, strict=True)]
        return tf.group(assigned) if in_v1_graph() else result

    @functools.cached_property
    def _steps(self) -> Tally:
        return Tally()

    def _verify_if_due(self, variables: list[Any]) -> Any:
        ranks = self.policy.ranks
        # A rank that has joined takes no steps meanwhile.
        [steps] = run(Request("allreduce", "roundel.steps", ranks, Max), [self._steps.add(1)])
        with after(self._steps.set(steps)):
            is_due = tf.equal(steps % settings.verify_every, 0)
        return branch(is_due, lambda: assert_mirrored(variables, ranks, "by step", steps), tf.no_op)
