"""The elastic state of Keras and TensorFlow programs."""

from __future__ import annotations

import pickle
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from roundel import _native
from roundel.common._elastic.state import Contents, State, Tables, first_difference
from roundel.common._elastic.world import give_up
from roundel.common._keras import adapted
from roundel.common._keras.arrays import to_numpy, view_of
from roundel.common._keras.layers import attach_variables, layers_behind, layers_in
from roundel.common._keras.local import policy_of
from roundel.common._keras.own_state import OwnState, keep_seeds_in_variables
from roundel.common._keras.variables import (
    build_optimizer,
    counter_of,
    innermost,
    optimizer_variables,
    optimizers_of,
    trained_positions,
)
from roundel.common._mirroring.per_rank import Saved
from roundel.common._types import StateDict
from roundel.common._variables import holds_variables, variables_of

if TYPE_CHECKING:
    import tensorflow as tf
    from keras import Layer, Model, Optimizer, Variable

TablesOf = Callable[[list["Variable"], list["Optimizer"]], Tables | None]
"""A back end's function that returns how to save the sharded tables among these, if any."""

_states: weakref.WeakValueDictionary[int, VariableState] = weakref.WeakValueDictionary()
"""Maps the id of each model to the newest state that holds it."""


def _describe(variable: Variable) -> str:
    return f"{getattr(variable.dtype, 'name', variable.dtype)} {list(variable.shape)}"


class Variables:
    """Saves variables, which are matched by position. In a v1 graph it needs their `session`."""

    def __init__(
        self,
        variables: list[Variable],
        optimizers: list[Optimizer],
        layers: list[Layer],
        session: tf.compat.v1.Session | None,
    ) -> None:
        self._variables, self._optimizers, self._session = variables, optimizers, session
        self._layers = layers

    def _read(self, variables: Sequence[Variable]) -> list[np.ndarray]:
        if self._session is not None:
            return list(self._session.run(list(variables)))
        return list(map(view_of, variables))

    def _write(self, variables: Sequence[Variable], values: Sequence[np.ndarray]) -> None:
        if self._session is None:
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)
            return
        # Feed the initializers: the graph may be finalized, so no op can be added.
        setters = [variable.initializer for variable in variables]
        self._session.run(setters, {op.inputs[1]: v for op, v in zip(setters, values, strict=True)})

    def _outline(self) -> dict[str, str]:
        kinds = [type(innermost(optimizer)).__name__ for optimizer in self._optimizers]
        return {
            **{f"variable {i}": _describe(variable) for i, variable in enumerate(self._variables)},
            **{f"optimizer {i}": kind for i, kind in enumerate(kinds)},
        }

    def capture(self) -> StateDict:
        optimizers = [
            {
                "trained": trained_positions(optimizer, self._variables),
                "values": self._read(optimizer_variables(optimizer)),
            }
            for optimizer in self._optimizers
        ]
        return {
            "outline": self._outline(),
            "values": self._read(self._variables),
            "optimizers": optimizers,
            "layers": adapted.capture(self._layers),
        }

    def mismatch(self, saved: StateDict) -> str:
        if difference := first_difference(self._outline(), saved["outline"]):
            return difference
        for optimizer, theirs in zip(self._optimizers, saved["optimizers"], strict=True):
            if not theirs["trained"] and trained_positions(optimizer, self._variables):
                continue
            self._build(optimizer, theirs["trained"])
            ours = [list(variable.shape) for variable in optimizer_variables(optimizer)]
            if ours != (shapes := [list(np.shape(value)) for value in theirs["values"]]):
                return f"the shapes in an optimizer are {ours} here, and {shapes} there"
        return ""

    def _build(self, optimizer: Optimizer, positions: list[int]) -> None:
        if positions:
            build_optimizer(optimizer, [self._variables[position] for position in positions])

    def apply(self, saved: StateDict) -> None:
        with adapted.loading(self._layers, saved.get("layers", [])):  # Format 1 has none.
            self._write(self._variables, saved["values"])
        for optimizer, theirs in zip(self._optimizers, saved["optimizers"], strict=True):
            self._build(optimizer, theirs["trained"])
            if theirs["trained"] or not trained_positions(optimizer, self._variables):
                self._write(optimizer_variables(optimizer), theirs["values"])
            else:
                self._unbuild(optimizer, theirs["values"])

    def _unbuild(self, optimizer: Optimizer, values: list[np.ndarray]) -> None:
        """Restores an optimizer that was saved before it was built, by resetting its slots."""
        fresh = type(optimizer).from_config(optimizer.get_config())
        self._write(optimizer_variables(fresh), values)
        self._build(fresh, trained_positions(optimizer, self._variables))
        self._write(optimizer_variables(optimizer), self._read(optimizer_variables(fresh)))


def unfinished_passes(optimizers: Sequence[Optimizer]) -> int:
    """Returns the largest `backward_passes_per_step` that is in the middle of a step, or 0."""
    passes = [(policy.passes if (policy := policy_of(each)) else 1, each) for each in optimizers]
    counted = [(n, counter_of(each)) for n, each in passes if n > 1]
    return max(
        (n for n, calls in counted if calls is not None and int(to_numpy(calls)) % n), default=0
    )


class VariableState(State):
    """Models, optimizers and variables are restored in place. Other attributes are replaced by
    copies."""

    def __init__(
        self, session: tf.compat.v1.Session | None, tables_of: TablesOf, /, **kwargs: object
    ) -> None:
        self._session, self._tables_of = session, tables_of
        self._waits = 0
        self._has_fit = False
        """Whether `fit` has run in this process."""
        self._last_fit: object = None
        self._own_fit: StateDict = {}
        """This rank's part of the progress of `fit`."""
        self._resumed_metrics: list[list[list[np.ndarray]]] | None = None
        if session is None:
            keep_seeds_in_variables(layers_in(list(filter(holds_variables, kwargs.values()))))
        super().__init__(**kwargs)
        _states.update({id(value): self for value in kwargs.values() if hasattr(value, "fit")})

    def commit(self) -> None:
        self._note_fit()
        super().commit()

    def save(self) -> None:
        self._note_fit()
        if not (self._is_running and (self._waits_for_epoch() or self._waits_for_update())):
            super().save()

    def _waits_for_epoch(self) -> bool:
        """Whether to skip this commit because a rank has run out of batches and joined."""
        if self._commits is None or "_note_fit" not in vars(self):
            return False
        return len(_native.exchange(b"", "roundel.elastic", None)) < _native.size()

    def _waits_for_update(self) -> bool:
        """Whether to skip this commit because it would lose accumulated gradients."""
        held = [value for value in self._attributes().values() if self._is_restored_in_place(value)]
        optimizers = [
            o for v in held for o in ([v] if hasattr(v, "apply_gradients") else optimizers_of(v))
        ]
        passes = unfinished_passes(optimizers) if self._session is None else 0
        self._waits = (
            self._waits + 1 if passes and self._commits and not self._commits.is_empty else 0
        )
        # If this many commits in a row fall in the middle of a step, all later regular ones will
        # too.
        if self._waits > passes:
            give_up(
                "every commit comes between the passes of one backward_passes_per_step, whose sums "
                "a reset would lose: commit after the optimizer's update"
            )
        return self._waits > 0

    def sync(self) -> None:
        own = self._contents().per_rank.get("keras")
        if not isinstance(own, OwnState):
            return super().sync()
        with own.keeping_local_weights(with_statistics=bool(self._memory)):
            return super().sync()

    def _take_share(self, by_rank: list[Saved]) -> None:
        """Each old rank's metrics go to one new rank, so that the epoch's logs count them once."""
        super()._take_share(by_rank)
        rank, size = _native.rank(), _native.size()
        shares = [pickle.loads(each["keras"]) for each in by_rank[rank::size] if "keras" in each]
        self._resumed_metrics = [share["fit"].get("metrics", []) for share in shares]
        if rank >= len(by_rank):
            self._own_fit.pop("callbacks", None)

    def _note_fit(self) -> None:
        """Called before each save. A running `fit` overrides it to record its progress."""

    def _is_restored_in_place(self, value: object) -> bool:
        return hasattr(value, "apply_gradients") or holds_variables(value)

    def _contents(self) -> Contents:
        names, variables, optimizers = [], [], []
        for name, value in self._attributes().items():
            if hasattr(value, "apply_gradients"):
                optimizers.append(value)
            elif holds_variables(value):
                variables += variables_of(value)
                optimizers = [*optimizers_of(value), *optimizers]
            else:
                names.append(name)
        # A LossScaleOptimizer includes the optimizer inside it.
        inner = {id(o.inner_optimizer) for o in optimizers if hasattr(o, "inner_optimizer")}
        optimizers = list({id(o): o for o in optimizers if id(o) not in inner}.values())
        variables = list({id(variable): variable for variable in variables}.values())
        held = [value for name, value in self._attributes().items() if name not in names]
        layers = [] if self._session is not None else layers_in(held) or layers_behind(variables)
        for value in held:
            attach_variables(value)
        own = {"keras": OwnState(layers, optimizers, self._own_fit)} if layers else {}
        if (tables := self._tables_of(variables, optimizers)) is not None:
            return Contents(names, {}, tables, own)
        part = Variables(variables, optimizers, layers, self._session)
        return Contents(names, {"variables": part}, None, own)


def state_holding(model: Model) -> VariableState | None:
    state = _states.get(id(model))
    is_held = state is not None and any(value is model for value in state._attributes().values())
    return state if is_held else None


def with_own_optimizer(model: Model, optimizer: Optimizer | None) -> dict[str, object]:
    """Returns a state's `model` and `optimizer` arguments. The default is the model's optimizer."""
    own = getattr(model, "optimizer", None)
    return {"model": model, "optimizer": own if optimizer is None else optimizer}
