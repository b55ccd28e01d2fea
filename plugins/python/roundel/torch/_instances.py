"""Finds the schedulers, scalers and modules that belong to an optimizer.

PyTorch keeps no reference from an optimizer to them, so they are noted as they are made.
"""

import collections
import gc
import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from torch import nn
from torch.optim import Optimizer, lr_scheduler

from roundel.torch._compat import (
    GradScaler,
    NormBase,
    is_built,
    is_compilers_graph,
    is_scaler_enabled,
    loss_scale_of,
)

T = TypeVar("T")


class _Instances(Generic[T]):
    """Tracks the living instances of some classes and their subclasses, oldest first."""

    def __init__(self, *classes: type) -> None:
        self._alive: weakref.WeakValueDictionary[int, T] = weakref.WeakValueDictionary()
        numbers = itertools.count()

        # Not __init__, which copies and some subclasses do not call.
        def new(cls: type[T], /, *_args: object, **_kwargs: object) -> T:
            self._alive[next(numbers)] = instance = object.__new__(cls)
            return instance

        for base in classes:
            base.__new__ = staticmethod(new)  # type: ignore[assignment]

    def alive(self) -> list[T]:
        return list(self._alive.values())


_schedulers = _Instances[Any](lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau)
scalers = _Instances[Any](GradScaler)
norms = _Instances[nn.Module](NormBase)


def find_instances(is_wanted: Callable[[type], bool]) -> list[object]:
    """Returns all objects whose class `is_wanted` accepts. It searches the heap, so it is slow."""
    everything = gc.get_objects()
    kinds = set(filter(is_wanted, set(map(type, everything))))
    return [each for each in everything if type(each) in kinds]


def modules_among(objects: Iterable[object]) -> list[nn.Module]:
    """Returns those that are the program's modules, without half-built ones."""
    modules = (each for each in objects if isinstance(each, nn.Module))
    return [module for module in modules if is_built(module) and not is_compilers_graph(module)]


def schedulers_of(optimizer: Optimizer) -> dict[str, Any]:
    """Returns PyTorch's schedulers of the optimizer, under names that all ranks agree on."""
    # A wrapped optimizer and its original share their attributes.
    ours = [
        scheduler
        for scheduler in _schedulers.alive()
        if getattr(getattr(scheduler, "optimizer", None), "__dict__", None) is vars(optimizer)
    ]
    return {f"{type(each).__name__} {index}": each for index, each in enumerate(ours)}


def _acts_like_a_scheduler(kind: type) -> bool:
    methods = {name for base in kind.__mro__ for name in vars(base)}
    stock = (Optimizer, nn.Module, lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau)
    return methods >= {"step", "state_dict", "load_state_dict"} and not issubclass(kind, stock)


def other_schedulers_of(optimizer: Optimizer) -> dict[str, Any]:
    """Returns the optimizer's schedulers that derive from none of PyTorch's classes."""
    found = collections.defaultdict(list)
    for each in find_instances(_acts_like_a_scheduler):
        held = getattr(each, "__dict__", {}).values()
        steers = any(isinstance(v, Optimizer) and vars(v) is vars(optimizer) for v in held)
        # One that holds a model is a trainer.
        if steers and not any(isinstance(value, nn.Module) for value in held):
            found[type(each).__name__].append(each)
    # Two of one class could not be paired across ranks.
    return {name: several[0] for name, several in found.items() if len(several) == 1}


def scaler_of(optimizer: Optimizer) -> Any:
    """Returns the scaler that has unscaled its gradients, or the program's only one, or None."""
    if (used := getattr(getattr(optimizer, "_roundel", None), "scaler", None)) is not None:
        return used
    enabled = [scaler for scaler in scalers.alive() if is_scaler_enabled(scaler)]
    if len(enabled) > 1:  # One that has scaled a loss belongs to another optimizer.
        enabled = [scaler for scaler in enabled if loss_scale_of(scaler) is None]
    return enabled[0] if len(enabled) == 1 else None
