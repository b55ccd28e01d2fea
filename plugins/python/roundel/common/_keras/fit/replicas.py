"""Which ranks train a model together, and which of its variables they keep the same."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from roundel.common._keras.adapted import mirroring
from roundel.common._keras.fit.forwarding import FitBackend
from roundel.common._keras.layers import attach_variables, layers_in, retrace
from roundel.common._keras.local import (
    batch_statistics,
    ids_of,
    local_weights,
    policy_of,
)
from roundel.common._keras.mirror import state_of
from roundel.common._keras.optimizer import hooks_of
from roundel.common._keras.slots import mirror_deferred, slots_for
from roundel.common._keras.variables import optimizers_of, trained_positions
from roundel.common._process_sets import ProcessSet, Ranks, global_process_set, ranks_of, registry
from roundel.common._variables import key_of, variables_of

if TYPE_CHECKING:
    from keras import Model, Optimizer, Variable


class BroadcastSettings:
    """What the broadcast callback tells `fit`."""

    root_rank: int
    _process_set: ProcessSet
    _local: list[Variable]
    _is_done_by_fit = False


def process_set_of(ranks: Ranks) -> ProcessSet:
    for process_set in (global_process_set, *registry.sets.values()):
        if ranks_of(process_set) == ranks:
            return process_set
    raise ValueError(f"the optimizer's process set, of ranks {list(ranks)}, has been removed")


def mirror_model(
    model: Model,
    optimizers: Sequence[Optimizer],
    local: Sequence[Variable],
    root_rank: int,
    process_set: ProcessSet,
    backend: FitBackend,
) -> None:
    """Mirrors the model, except `local`, the optimizers' local variables, and their slots."""
    attach_variables(model)
    ranks, layers = ranks_of(process_set), layers_in(model)
    own = [*local, *local_weights(layers, optimizers)]
    session = backend.session()
    with backend.errors(), mirroring(layers if session is None else [], root_rank, ranks):
        state = state_of(model, list(optimizers), ranks)
        kept = ids_of(own + [slot for each in optimizers if own for slot in slots_for(each, own)])
        shared = [variable for variable in state if key_of(variable) not in kept]
        assigned = backend.overwrite(shared, root_rank, process_set)
        if session is not None:
            session.run(assigned)
        else:
            mirror_deferred(optimizers, root_rank, ranks)


class Replicas:
    """The ranks' copies of a model that has a distributed optimizer."""

    def __init__(self, model: Model, start: BroadcastSettings | None, backend: FitBackend) -> None:
        self.model, self.start, self.backend = model, start, backend
        self.optimizers = list(filter(policy_of, optimizers_of(model)))
        policies = filter(None, map(policy_of, self.optimizers))
        self.policy = min(policies, key=lambda policy: len(policy.ranks) or float("inf"))
        self.process_set = process_set_of(self.policy.ranks)
        self.keeps_statistics = False
        """Whether each rank keeps its BatchNormalization statistics when the model is mirrored."""
        self._optimizer_hooks = list(filter(None, map(hooks_of, self.optimizers)))
        self.has_stepped = any(hooks.has_been_called for hooks in self._optimizer_hooks)

    def adopt_local_variables(self) -> None:
        """Marks the broadcast callback's local variables as local in the optimizers too."""
        policies = [hooks.step_backend.policy for hooks in self._optimizer_hooks]
        named = self.start._local if self.start else []
        new = [(p, variable) for p in policies for variable in named if not p.is_local(variable)]
        for policy, variable in new:
            policy.keep_local(variable)
        if new:
            retrace(self.model)

    def mirror(self, root_rank: int) -> None:
        model = self.model
        local = batch_statistics(layers_in(model)) if self.keeps_statistics else []
        if self.start is None:
            optimizers, local = self.optimizers, local + self._trained_apart()
        else:
            optimizers, local = optimizers_of(model), local + self.start._local
        mirror_model(model, optimizers, local, root_rank, self.process_set, self.backend)
        self.backend.pair_guards(self.optimizers)

    def _trained_apart(self) -> list[Variable]:
        """Returns the weights that are trained only by optimizers that are not distributed."""
        weights = variables_of(self.model)
        shared = {p for each in self.optimizers for p in trained_positions(each, weights)}
        trained = {
            p for each in optimizers_of(self.model) for p in trained_positions(each, weights)
        }
        # Keras builds `model.optimizer` on all weights, also where the step never uses it.
        return [weights[position] for position in trained - shared] if shared else []
