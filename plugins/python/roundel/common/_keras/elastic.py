"""The variables of Keras and TensorFlow as a part of a state."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from roundel.common._elastic.state import Contents, State, Tables, first_difference
from roundel.common._keras.arrays import view_of
from roundel.common._keras.variables import (
    build_optimizer,
    innermost,
    optimizer_variables,
    optimizers_of,
    trained_positions,
    variables_of,
)

TablesOf = Callable[[list[Any], list[Any]], Tables | None]
"""A back end's way to save variables and optimizers, if there are sharded tables among them."""


def _is_variable(value: Any) -> bool:
    return hasattr(value, "assign") and hasattr(value, "shape")


def _holds_variables(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        first = next(iter(value.values() if isinstance(value, dict) else value), None)
        return _holds_variables(first)
    return hasattr(value, "trainable_variables") or _is_variable(value)


def _describe(variable: Any) -> str:
    return f"{getattr(variable.dtype, 'name', variable.dtype)} {list(variable.shape)}"


class Variables:
    """They pair by position. In a v1 graph they need their `session`."""

    def __init__(self, variables: list[Any], optimizers: list[Any], session: Any) -> None:
        self._variables, self._optimizers, self._session = variables, optimizers, session

    def _read(self, variables: Sequence[Any]) -> list[Any]:
        if self._session is not None:
            return list(self._session.run(list(variables)))
        return list(map(view_of, variables))

    def _write(self, variables: Sequence[Any], values: Sequence[Any]) -> None:
        if self._session is None:
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)
            return
        # This adds no op to a graph that may be final.
        setters = [variable.initializer for variable in variables]
        self._session.run(setters, {op.inputs[1]: v for op, v in zip(setters, values, strict=True)})

    def _outline(self) -> dict[str, str]:
        kinds = [type(innermost(optimizer)).__name__ for optimizer in self._optimizers]
        return {
            **{f"variable {i}": _describe(variable) for i, variable in enumerate(self._variables)},
            **{f"optimizer {i}": kind for i, kind in enumerate(kinds)},
        }

    def capture(self) -> Any:
        optimizers = [
            {
                "trained": trained_positions(optimizer, self._variables),
                "values": self._read(optimizer_variables(optimizer)),
            }
            for optimizer in self._optimizers
        ]
        values = self._read(self._variables)
        return {"outline": self._outline(), "values": values, "optimizers": optimizers}

    def misfit(self, saved: Any) -> str:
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

    def _build(self, optimizer: Any, positions: list[int]) -> None:
        if positions:
            build_optimizer(optimizer, [self._variables[position] for position in positions])

    def apply(self, saved: Any) -> None:
        self._write(self._variables, saved["values"])
        for optimizer, theirs in zip(self._optimizers, saved["optimizers"], strict=True):
            self._build(optimizer, theirs["trained"])
            if theirs["trained"] or not trained_positions(optimizer, self._variables):
                self._write(optimizer_variables(optimizer), theirs["values"])
            else:
                self._unbuild(optimizer, theirs["values"])

    def _unbuild(self, optimizer: Any, values: list[Any]) -> None:
        """It was saved before its first step, and gets the slots that it had then been given."""
        fresh = type(optimizer).from_config(optimizer.get_config())
        self._write(optimizer_variables(fresh), values)
        self._build(fresh, trained_positions(optimizer, self._variables))
        self._write(optimizer_variables(optimizer), self._read(optimizer_variables(fresh)))


class VariableState(State):
    """Models, optimizers and variables are restored in place. Other attributes are replaced by
    copies."""

    def __init__(self, session: Any, tables_of: TablesOf, /, **kwargs: Any) -> None:
        self._session, self._tables_of = session, tables_of
        super().__init__(**kwargs)

    def _is_restored_in_place(self, value: Any) -> bool:
        return hasattr(value, "apply_gradients") or _holds_variables(value)

    def _contents(self) -> Contents:
        names, variables, optimizers = [], [], []
        for name, value in self._attributes().items():
            if hasattr(value, "apply_gradients"):
                optimizers.append(value)
            elif _holds_variables(value):
                variables += variables_of(value)
                optimizers = [*optimizers_of(value), *optimizers]
            else:
                names.append(name)
        # One that scales the loss stands for the one inside it.
        inner = {id(o.inner_optimizer) for o in optimizers if hasattr(o, "inner_optimizer")}
        optimizers = list({id(o): o for o in optimizers if id(o) not in inner}.values())
        variables = list({id(variable): variable for variable in variables}.values())
        if (tables := self._tables_of(variables, optimizers)) is not None:
            return Contents(names, {}, tables)
        return Contents(names, {"variables": Variables(variables, optimizers, self._session)})


def with_own_optimizer(model: Any, optimizer: Any) -> dict[str, Any]:
    """The arguments of a state."""
    own = getattr(model, "optimizer", None)
    return {"model": model, "optimizer": own if optimizer is None else optimizer}
