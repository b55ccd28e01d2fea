"""The state of a PyTorch program, and handlers for objects that it does not know."""

import functools
import warnings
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
from roundel.torch.elastic._parts import Handled, TrainedTensor, part_for
from roundel.torch.elastic._sampler import ElasticSampler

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


def _loose_parameters(attributes: dict[str, Any]) -> dict[str, Part]:
    """Those that an optimizer steps and nothing else in the state holds."""
    held = set(map(id, attributes.values()))
    for module in attributes.values():
        held.update(map(id, module.parameters() if isinstance(module, nn.Module) else ()))
    return {
        f"{name}'s parameter {index}": TrainedTensor(parameter)
        for name, optimizer in attributes.items()
        if isinstance(optimizer, Optimizer)
        for index, parameter in enumerate(parameters_of(optimizer))
        if id(parameter) not in held and not is_of_table(parameter)
    }


class TorchState(State):
    """Modules, parameters and whatever has a `state_dict` are restored in place. Other attributes
    are replaced by copies."""

    _reducers: ClassVar[Reducers] = {Tensor: _tensors.reduce}

    def __init__(self, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        self._handlers: dict[str, Any] = {}
        super().__init__(model=model, optimizer=optimizer, **kwargs)
        self._first_groups = self._groups()

    def save(self) -> None:
        if self._is_running and self._groups() != self._first_groups:
            self._first_groups = self._groups()
            warnings.warn(
                "an optimizer has other groups of parameters than the script starts with, so this "
                "commit cannot be loaded after a failure: add all groups before making the state",
                RuntimeWarning,
                stacklevel=3,
            )
        super().save()

    def sync(self) -> None:
        super().sync()
        # The other ranks have loaded theirs, which makes them skip what has been seen.
        for value in self._attributes().values():
            if isinstance(value, ElasticSampler):
                value.load_state_dict(value.state_dict())

    def _groups(self) -> list[int]:
        optimizers = (o for o in self._attributes().values() if isinstance(o, Optimizer))
        return [len(group["params"]) for o in optimizers for group in o.param_groups]

    def _is_restored_in_place(self, value: Any) -> bool:
        return part_for(value) is not None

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
            {name: part for name, part in parts.items() if part is not None}
            | _loose_parameters(attributes),
            _tables_of(sharded) if sharded else None,
        )
