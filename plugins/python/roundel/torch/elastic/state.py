"""The state of a PyTorch program, and handlers for objects that it does not know."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.optim import Optimizer

from roundel import _native
from roundel.common._elastic.snapshot import Reducers
from roundel.common._elastic.state import Contents, Restorable, State, Tables
from roundel.common._elastic.world import World, give_up
from roundel.torch import sparse
from roundel.torch._compat import uncompiled
from roundel.torch._instances import other_schedulers_of, scaler_of, schedulers_of
from roundel.torch._mirroring.model_state import MIRRORED_OBJECTS, mirror
from roundel.torch._mirroring.optimizer_state import broadcast_optimizer_state, parameters_of
from roundel.torch._mirroring.plain_state import PlainState
from roundel.torch._mirroring.sharded_state import gather_state
from roundel.torch._optim.optimizer_hooks import GradientHooks
from roundel.torch._tables.shard import is_of_table
from roundel.torch.elastic import _tensors
from roundel.torch.elastic._parts import (
    BatchStatistics,
    HandlerPart,
    Stateful,
    TrainedTensor,
    UnappliedGradients,
    part_for,
)
from roundel.torch.elastic._sampler import ElasticSampler

__all__ = ["StateHandler", "TorchState", "get_handler_registry", "set_handler_registry"]

_registry: list[tuple[type, "type[StateHandler]"]] = []


class StateHandler:
    """Saves and restores an object of a type that `TorchState` does not know.

    Args:
        value: The object.
    """

    def __init__(self, value: Any) -> None:
        self.value = value

    def save(self) -> None:
        """Keeps what `restore` needs in the handler's attributes, which must be picklable."""
        raise NotImplementedError

    def restore(self) -> None:
        """Puts `value` back as it was at the last `save`."""
        raise NotImplementedError


def get_handler_registry() -> list[tuple[type, type[StateHandler]]]:
    """Returns the pairs of a type and its handler class. They override Roundel's own handling."""
    return _registry


def set_handler_registry(registry: Iterable[tuple[type, type[StateHandler]]]) -> None:
    """Replaces the registered handlers.

    Args:
        registry: Pairs of a type and its `StateHandler` subclass. The first match is used.
    """
    _registry[:] = list(registry)


def _has_tables(value: object) -> bool:
    if isinstance(value, Optimizer):
        return any(map(is_of_table, parameters_of(value)))
    return isinstance(value, nn.Module) and any(map(is_of_table, value.parameters()))


def _tables_of(attributes: dict[str, object]) -> Tables:
    modules = {k: uncompiled(v) for k, v in attributes.items()}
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


def _implied_part(value: object) -> Restorable:
    return Stateful(value if isinstance(value, nn.Module) else PlainState(value))


def _loose_parameters(attributes: dict[str, object]) -> dict[str, Restorable]:
    """Returns the parameters that an optimizer steps, and that no module in the state holds."""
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
    """The elastic state of a PyTorch program.

    Modules, parameters and anything with a `state_dict` are restored in place. Other attributes are
    replaced by copies.

    Args:
        model: The model.
        optimizer: Its optimizer.
        **kwargs: Further attributes, such as a sampler, a scheduler or `epoch=0`.

    Raises:
        ValueError: A name is reserved, or a value hides an object that must be restored in place.
    """

    _reducers: ClassVar[Reducers] = {Tensor: _tensors.reduce}

    def __init__(
        self, model: nn.Module | None = None, optimizer: Optimizer | None = None, **kwargs: object
    ) -> None:
        self._handlers: dict[str, StateHandler] = {}
        self._extra_objects: dict[str, object] = {}
        """Custom schedulers, and the objects that were passed to `mirror` with an optimizer."""
        super().__init__(model=model, optimizer=optimizer, **kwargs)
        self._first_groups = self._groups()
        self._first_attached: dict[str, object] = {}

    def sync(self) -> None:
        sharded_states = gather_state(self._optimizers().values())
        super().sync()
        for sharded in sharded_states:
            sharded.note_sync()
        # Loading made the other ranks' samplers skip the seen samples. Do that on rank 0 too.
        for value in self._attributes().values():
            if isinstance(value, ElasticSampler):
                value.load_state_dict(value.state_dict())

    def _optimizers(self) -> dict[str, Optimizer]:
        return {k: v for k, v in self._attributes().items() if isinstance(v, Optimizer)}

    def _groups(self) -> list[int]:
        optimizers = self._optimizers().values()
        return [len(group["params"]) for o in optimizers for group in o.param_groups]

    def _attached(self) -> dict[str, object]:
        """Returns the optimizers' schedulers, scalers and so on that are not attributes."""
        found = dict(self._extra_objects)
        for name, optimizer in self._optimizers().items():
            for kind, each in {**schedulers_of(optimizer), "scaler": scaler_of(optimizer)}.items():
                found[f"{name}'s {kind}"] = each
        held = {id(None), *map(id, self._attributes().values())}
        return {name: each for name, each in found.items() if id(each) not in held}

    def _gradient_hooks(self) -> dict[str, GradientHooks]:
        found = {k: getattr(v, "_roundel", None) for k, v in self._optimizers().items()}
        return {k: v for k, v in found.items() if isinstance(v, GradientHooks)}

    def _resume(self, world: World) -> None:
        self._extra_objects = {
            f"{name}'s {kind}": each
            for name, optimizer in self._optimizers().items()
            for kind, each in (
                other_schedulers_of(optimizer) | vars(optimizer).get(MIRRORED_OBJECTS, {})
            ).items()
            if not _has_tables(each)
        }
        self._first_attached = self._attached()
        super()._resume(world)
        for value in self._attributes().values():
            if isinstance(value, ElasticSampler) and value.processed_num:
                # A DataLoader draws a seed for each iteration. It had drawn this epoch's before the
                # commit, so restore the generators again after it has done so.
                value._on_first_sample = self._restore_own

    def _prepare_commit(self) -> None:
        if self._groups() != self._first_groups:
            give_up(
                "an optimizer has other groups of parameters than the script starts with, so this "
                "commit could not be loaded after a failure: add all groups before making the state"
            )
        for name, each in self._attached().items():
            if self._first_attached.get(name) is not each:
                give_up(
                    f"the {type(each).__name__} that acts on the state's optimizer would start "
                    "afresh after a failure: make it before the state, and give it to TorchState"
                )
        gather_state(self._optimizers().values())
        # Reduce the gradients that were accumulated locally. Their total suits any job size.
        all_hooks = list(self._gradient_hooks().values())
        passes = [hooks.policy.passes_run for hooks in all_hooks]
        most = _native.maxima([0, *passes], "roundel.elastic", None)[1:]
        for hooks, count in zip(all_hooks, most, strict=True):
            if count:
                hooks.synchronize()

    def _is_restored_in_place(self, value: object) -> bool:
        return part_for(value) is not None

    def _part_for(self, name: str, value: object) -> Restorable | None:
        for kind, handler in _registry:
            if isinstance(value, kind):
                if name not in self._handlers or self._handlers[name].value is not value:
                    self._handlers[name] = handler(value)
                return HandlerPart(self._handlers[name])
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
            per_rank={"batch statistics": BatchStatistics(attributes.values())},
            implied={name: _implied_part(each) for name, each in self._attached().items()}
            | {
                f"{k}'s gradients": UnappliedGradients(v) for k, v in self._gradient_hooks().items()
            },
        )
