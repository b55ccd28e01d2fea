"""The state of a PyTorch program, and handlers for objects that it does not know."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.optim import Optimizer

from roundel.common._elastic.snapshot import Reducers
from roundel.common._elastic.state import Contents, Part, State, Tables
from roundel.torch import sparse
from roundel.torch._attachments import parameters_of
from roundel.torch._optimizer_state import broadcast_optimizer_state
from roundel.torch._shard import is_of_table
from roundel.torch._state import mirror
from roundel.torch.elastic import _tensors
from roundel.torch.elastic._parts import Handled, part_for

__all__ = ["StateHandler", "TorchState", "get_handler_registry", "set_handler_registry"]

_registry: list[tuple[type, Any]] = []


class StateHandler:
    """Its `save` keeps what `restore` needs in attributes, which must be fit to pickle."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def save(self) -> None:
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError


def get_handler_registry() -> list[tuple[type, Any]]:
    """Pairs of a type and the class of its handlers. They come before Roundel's own ways."""
    return _registry


def set_handler_registry(registry: Iterable[tuple[type, Any]]) -> None:
    _registry[:] = list(registry)


def _has_tables(value: Any) -> bool:
    if isinstance(value, Optimizer):
        return any(map(is_of_table, parameters_of(value)))
    return isinstance(value, nn.Module) and any(map(is_of_table, value.parameters()))


def _tables_of(attributes: dict[str, Any]) -> Tables:
    modules = {k: getattr(v, "_orig_mod", v) for k, v in attributes.items()}
    model = nn.ModuleDict({f"_{k}": v for k, v in modules.items() if isinstance(v, nn.Module)})
    optimizers = [value for value in attributes.values() if isinstance(value, Optimizer)]
    held = set(map(id, model.parameters()))
    if any(is_of_table(p) and id(p) not in held for o in optimizers for p in parameters_of(o)):
        raise ValueError("an optimizer steps a sharded table whose module is not in the state")

    def load(folder: Path) -> None:
        for optimizer in optimizers:
            optimizer.state.clear()  # The commit may be from before its first step.
        sparse.load(folder, model, optimizers)

    def mirror_dense() -> None:
        mirror(model)
        for optimizer in optimizers:
            broadcast_optimizer_state(optimizer, 0)

    save = functools.partial(sparse.save, model=model, optimizer=optimizers)
    return Tables(save, load, mirror_dense)


class TorchState(State):
    """Modules, parameters and whatever has a `state_dict` are restored in place. Other attributes
    are replaced by copies."""

    _reducers: ClassVar[Reducers] = {Tensor: _tensors.reduce}

    def __init__(self, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        self._handlers: dict[str, Any] = {}
        super().__init__(model=model, optimizer=optimizer, **kwargs)
        for name, value in self._attributes().items():
            items = value.values() if isinstance(value, dict) else value
            if isinstance(value, dict | list | tuple) and any(map(part_for, items)):
                raise ValueError(
                    f"{name!r} would be replaced by a copy, and the objects in it would stay as "
                    "they are: give each as an argument of its own"
                )

    def _part_for(self, name: str, value: Any) -> Part | None:
        for kind, handler in _registry:
            if isinstance(value, kind):
                if name not in self._handlers or self._handlers[name].value is not value:
                    self._handlers[name] = handler(value)
                return Handled(self._handlers[name])
        return part_for(value)

    def _contents(self) -> Contents:
        attributes = self._attributes()
        sharded = {name: value for name, value in attributes.items() if _has_tables(value)}
        parts = {k: self._part_for(k, v) for k, v in attributes.items() if k not in sharded}
        return Contents(
            [name for name, part in parts.items() if part is None],
            {name: part for name, part in parts.items() if part is not None},
            _tables_of(sharded) if sharded else None,
        )
