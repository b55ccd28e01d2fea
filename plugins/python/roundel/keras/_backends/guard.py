"""The guard against drift for one optimizer, on PyTorch and JAX."""

import abc
import functools
import weakref
from collections.abc import Mapping, Sequence

from keras import Model, Optimizer, Variable

from roundel import _native
from roundel.common._keras.fit.forwarding import FitBackend
from roundel.common._keras.fit.replicas import mirror_model, process_set_of
from roundel.common._keras.hyperparameters import hyperparameters_of
from roundel.common._keras.variables import innermost
from roundel.common._mirroring import hyperparameters
from roundel.common._mirroring.dropped import TrainedParts
from roundel.common._mirroring.guard import Guard
from roundel.common._policy import Policy
from roundel.common._process_sets import Ranks, members_of
from roundel.common._variables import name_of

# This is not stored in the guards: the garbage collector clears a guard's weak references before it
# finalizes the guard.
_followed: "weakref.WeakValueDictionary[object, Model]" = weakref.WeakValueDictionary()


def _copy(
    backend: FitBackend, local: list[Variable], parts: dict[str, object], root: int, ranks: Ranks
) -> None:
    if given := parts.get("model") or list(parts.values()):
        mirror_model(given, [], local, root, process_set_of(ranks), backend)


class KerasGuard(Guard[Variable]):
    def __init__(self, policy: Policy, backend: FitBackend) -> None:
        super().__init__(policy.ranks)
        self._policy, self._backend = policy, backend
        self._is_paired = False
        self._optimizer: Optimizer | None = None
        self._model_key = object()
        self._weights: list[Variable] = []
        """The model's weights, since the program may keep only some of its layers."""
        self._variables: dict[int, Variable] = {}
        self._versions: dict[int, object] = {}
        """Each variable's version after its last step."""

    @abc.abstractmethod
    def is_unchanged(self, variable: Variable, version: object) -> bool: ...

    def follow(self, model: Model, optimizer: Optimizer) -> None:
        """Remembers the model, so that a join copies all of it, also to a rank that took no
        step."""
        _followed[self._model_key], self._optimizer = model, optimizer
        self._weights = model.weights

    def pair(self) -> None:
        """Restarts the guard on all ranks if any has a new one, as after rank 0 has loaded a
        model."""
        is_new = self.steps == 0 and not self._is_paired
        if _native.maxima([int(is_new)], "roundel.guard", members_of(self.ranks))[0] and not is_new:
            self.restart()
        self._is_paired = True

    def note_step(
        self, optimizer: Optimizer, variables: Sequence[Variable], versions: Sequence[object]
    ) -> None:
        self._optimizer = optimizer
        self._variables.update(zip(map(id, variables), variables, strict=True))
        self._versions.update(zip(map(id, variables), versions, strict=True))

    def parameters(self) -> list[tuple[str, Variable]]:
        shared = [v for v in self._variables.values() if not self._policy.is_local(v)]
        return [
            (f"{name_of(variable)} (#{index})", variable) for index, variable in enumerate(shared)
        ]

    def unwritten(self) -> list[tuple[int, str, Variable]]:
        return [
            (index, label, variable)
            for index, (label, variable) in enumerate(self.parameters())
            if self.is_unchanged(variable, self._versions[id(variable)])
        ]

    def _all_variables(self) -> list[Variable]:
        return list({id(v): v for v in [*self._weights, *self._variables.values()]}.values())

    def trained_parts(self) -> TrainedParts[object]:
        shared = [v for v in self._all_variables() if not self._policy.is_local(v)]
        parts = {f"#{index}": weakref.ref(variable) for index, variable in enumerate(shared)}
        local = []
        if (model := _followed.get(self._model_key)) is not None:
            parts["model"] = weakref.ref(model)
            local = list(filter(self._policy.is_local, model.variables))
        return TrainedParts(parts, functools.partial(_copy, self._backend, local))

    def copy_from(self, root: int) -> None:
        model = _followed.get(self._model_key)
        variables = self._all_variables()
        local = list(filter(self._policy.is_local, variables))
        given = variables if model is None else model
        mirror_model(
            given, [self._optimizer], local, root, process_set_of(self.ranks), self._backend
        )

    def reconcile(self, optimizer: Optimizer, values: Mapping[str, float]) -> None:
        """Repairs rounding, or raises. All ranks call it once their digests have differed."""
        held = hyperparameters_of(optimizer)
        for name, value in hyperparameters.reconcile(values, self.ranks, self.steps + 1).items():
            if hasattr(held[name], "assign"):
                held[name].assign(value)
            elif name in vars(innermost(optimizer)):
                setattr(innermost(optimizer), name, value)
