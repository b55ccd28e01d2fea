"""What roundel.keras needs of a back end, on JAX."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import jax
import keras

import roundel.jax
from roundel.common._keras._compat import trained_indices
from roundel.common._keras._types import Gradient
from roundel.common._keras.hyperparameters import hyperparameters_of
from roundel.common._keras.optimizer import Update
from roundel.common._keras.variables import innermost
from roundel.common._lists import at, put
from roundel.common._ops import Adasum
from roundel.common._policy import Policy
from roundel.common._process_sets import ProcessSet, place_in
from roundel.common._types import Function
from roundel.common._variables import name_of
from roundel.jax import _checks
from roundel.jax._mirror import checksum
from roundel.jax._optimizer import reduce_with_digest
from roundel.keras._backends import jax_guard
from roundel.keras._backends.shared import (
    errors,
    evaluate,
    extended,
    fit_backend,
    flagged,
    session,
    step_backends_of,
)

if TYPE_CHECKING:
    from keras import Model, Optimizer, Variable

__all__ = [
    "FIT",
    "StepBackend",
    "adapter",
    "errors",
    "evaluate",
    "session",
    "tables_of",
    "to_tensor",
]

to_tensor = keras.ops.convert_to_tensor


def tables_of(variables: list[Variable], optimizers: list[Optimizer]) -> None:
    """Finds no tables, since sharded tables do not support JAX."""


class StepBackend:
    def __init__(self, policy: Policy) -> None:
        if policy.op == Adasum:
            raise ValueError("on Keras's JAX back end, an optimizer cannot use op=Adasum")
        if policy.passes > 1:
            raise ValueError(
                "on Keras's JAX back end a step has nowhere to keep the sums of "
                "backward_passes_per_step: use the optimizer's gradient_accumulation_steps"
            )
        self.policy = policy
        self.is_watched = False
        """Whether the model's `train_function` is running. The guard then checks after it."""
        self._optimizer: Optimizer | None = None
        self._state: Mapping[int, jax.Array] = {}
        """In a stateless step, the values of the optimizer's variables."""

    @functools.cached_property
    def guard(self) -> jax_guard.JaxGuard:
        """The guard.

        It is created on first use, since one rank may load a model that it never trains.
        """
        return jax_guard.JaxGuard(self.policy, FIT)

    def note_state(self, optimizer: Optimizer, values: Mapping[int, jax.Array]) -> None:
        self._optimizer, self._state = optimizer, values

    def expect_backward(self, variables: Sequence[Variable]) -> None:
        """Does nothing: all gradients are sent as one group."""

    def take_tables(
        self,
        gradients: Sequence[Gradient],
        variables: Sequence[Variable],
        update: Update,
        optimizer: Optimizer,
    ) -> tuple[Sequence[Gradient], Update]:
        self._optimizer = optimizer
        return gradients, update

    def step(
        self,
        gradients: Sequence[Gradient],
        variables: Sequence[Variable],
        update: Update,
        counter: Variable,
    ) -> object:
        policy, state, self._state = self.policy, self._state, {}
        totals = [None if gradient is None else to_tensor(gradient) for gradient in gradients]
        if not policy.includes_this_rank():
            return update(totals)
        shared = [i for i, variable in enumerate(variables) if not policy.is_local(variable)]
        reduced = self._reduce(at(shared, totals), state)
        if policy.scales_local and len(shared) < len(totals):
            totals = jax.tree.map(lambda own: own / place_in(policy.ranks)[1], totals)
        put(totals, shared, reduced)
        steps = to_tensor(counter) + 1
        result = update(totals)
        values = list(map(to_tensor, variables)) if result is None else result[0]
        if self.is_watched:
            return result
        if result is None and not any(isinstance(value, jax.core.Tracer) for value in values):
            self.guard.note_step(self._optimizer, variables, values)
            self.guard.count_step()
        else:
            leaves = {f"{name_of(variables[i])} (#{i})": values[i] for i in shared}

            def compare() -> None:
                short = {name: _checks.condensed(leaf) for name, leaf in leaves.items()}
                _checks.compare_leaves(short, steps, policy.ranks)

            _checks.run_if(_checks.is_due(to_tensor(steps, "int32")) & bool(leaves), compare)
        return result

    def _reduce(self, gradients: list[Gradient], state: Mapping[int, jax.Array]) -> list[Gradient]:
        """Reduces the gradients, together with a digest of the hyperparameters."""
        policy, held = self.policy, hyperparameters_of(self._optimizer)
        numbers = {name: to_tensor(state.get(id(v), v), "float32") for name, v in held.items()}
        totals, digest_bits = reduce_with_digest(
            gradients, _checks.digest_bits_of([*numbers.values()]), policy
        )
        if isinstance(ranks_differ := _checks.ranks_differ(digest_bits), jax.core.Tracer):
            _checks.run_if(ranks_differ, lambda: _checks.compare_numbers(numbers, policy.ranks))
        elif ranks_differ:
            self.guard.reconcile(self._optimizer, {n: float(v) for n, v in numbers.items()})
        return list(totals)


class _WatchedStep:
    """Wraps a model's `train_function`, so that the guards check the weights outside jit."""

    def __init__(self, model: Model, optimizers: list[Optimizer], step: Function) -> None:
        self._model, self._step, self._optimizers = model, step, step_backends_of(optimizers)
        self._variables: list[Variable] = []
        for step_backend, optimizer in self._optimizers.items():
            step_backend.guard.follow(model, optimizer)

    def __call__(self, state: object, batches: object) -> object:
        with flagged(self._optimizers, "is_watched"):
            logs, (trainable, *rest) = self._step(state, batches)
        values = list(trainable)
        if len(values) != len(self._variables):  # Cached, since Keras takes long to list them.
            self._variables = self._model.trainable_variables
        for step_backend, optimizer in self._optimizers.items():
            self._count(step_backend.guard, optimizer, values)
        return logs, (values, *rest)

    def _count(
        self, guard: jax_guard.JaxGuard, optimizer: Optimizer, values: list[jax.Array]
    ) -> None:
        """Counts the steps, and checks the weights if that is due. A check may repair `values`."""
        variables, trained = self._variables, trained_indices(innermost(optimizer))
        positions = [index for index, variable in enumerate(variables) if id(variable) in trained]
        is_checked = guard.is_check_due(self._model.steps_per_execution)
        guard.steps += self._model.steps_per_execution
        guard.note_step(optimizer, at(positions, variables), at(positions, values))
        if is_checked:
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)
            guard.check()
            values[:] = [variable.value for variable in variables]


def _overwrite(variables: list[Variable], root_rank: int, process_set: ProcessSet) -> None:
    own = [variable.value for variable in variables]
    values = roundel.jax.broadcast(own, root_rank, process_set=process_set)
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


adapter = extended(roundel.jax, _overwrite, lambda variable: checksum(variable.value))
FIT = fit_backend(adapter.join, _overwrite, StepBackend, _WatchedStep)
