"""What roundel.keras needs of a back end, on JAX."""

from collections.abc import Sequence
from typing import Any

import jax
import keras

import roundel.jax
from roundel.common._keras.optimizer import Update
from roundel.common._keras.variables import name_of
from roundel.common._lifecycle import settings
from roundel.common._lists import at, put
from roundel.common._ops import Adasum
from roundel.common._policy import Policy
from roundel.common._process_sets import ProcessSet, place_in
from roundel.jax._mirror import assert_mirrored, checksum
from roundel.jax._optimizer import reduce_gradients
from roundel.keras._adapter import errors, evaluate, extended, session

__all__ = ["Stepper", "adapter", "errors", "evaluate", "session", "tables_of", "to_tensor"]

to_tensor = keras.ops.convert_to_tensor


def tables_of(variables: list[Any], optimizers: list[Any]) -> None:
    """JAX has none."""


class Stepper:
    def __init__(self, policy: Policy) -> None:
        if policy.op == Adasum:
            raise ValueError("on Keras's JAX back end, an optimizer cannot use op=Adasum")
        if policy.passes > 1:
            raise ValueError(
                "on Keras's JAX back end a step has nowhere to keep the sums of "
                "backward_passes_per_step: use the optimizer's gradient_accumulation_steps"
            )
        self.policy = policy

    def expect_backward(self, variables: Sequence[Any]) -> None:
        """All gradients go as one group."""

    def take_tables(
        self, gradients: Sequence[Any], variables: Sequence[Any], update: Update, optimizer: Any
    ) -> tuple[Sequence[Any], Update]:
        return gradients, update

    def step(
        self, gradients: Sequence[Any], variables: Sequence[Any], update: Update, counter: Any
    ) -> Any:
        policy = self.policy
        totals = [None if gradient is None else to_tensor(gradient) for gradient in gradients]
        if not policy.includes_this_rank():
            return update(totals)
        shared = [i for i, variable in enumerate(variables) if not policy.is_local(variable)]
        reduced = reduce_gradients(at(shared, totals), policy)
        if policy.scales_local and len(shared) < len(totals):
            totals = jax.tree.map(lambda own: own / place_in(policy.ranks)[1], totals)
        put(totals, shared, reduced)
        steps = to_tensor(counter) + 1
        result = update(totals)
        if settings.verify_every:
            values = list(map(to_tensor, variables)) if result is None else result[0]
            leaves = {f"{name_of(variables[i])} (#{i})": values[i] for i in shared}
            is_due = steps % settings.verify_every == 0
            jax.lax.cond(is_due, lambda: assert_mirrored(leaves, policy.ranks), lambda: None)
        return result


def _overwrite(variables: list[Any], root_rank: int, process_set: ProcessSet) -> None:
    own = [variable.value for variable in variables]
    values = roundel.jax.broadcast(own, root_rank, process_set=process_set)
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


adapter = extended(roundel.jax, _overwrite, lambda variable: checksum(variable.value))
