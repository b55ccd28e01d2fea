"""Follows one module's saved buffers, also after the module is gone."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from torch import Tensor, nn

from roundel.torch._compat import (
    NormBase,
    WeakIdKeyDictionary,
    buffer_reader,
    eager,
    is_jit_tracing,
    outside_of_modes,
)
from roundel.torch._mirroring.weak_tensors import WeakTensor
from roundel.torch._tables.shard import is_replicated

Weights = tuple[WeakTensor, ...]
Parents = Mapping[int, nn.Module]
"""A parent for the id of each module that has one."""


def replicated(pairs: Iterable[tuple[str, Tensor | None]]) -> dict[str, Tensor]:
    return {key: value for key, value in pairs if value is not None and is_replicated(value)}


def parents_among(modules: Iterable[nn.Module]) -> Parents:
    return {id(child): module for module in modules for child in module.children()}


def _trainable(parameters: Iterable[Tensor]) -> Weights:
    return tuple(WeakTensor(p) for p in parameters if p.requires_grad and is_replicated(p))


def _weights_around(module: nn.Module, parents: Parents, found: dict[int, Weights]) -> Weights:
    """Returns the trainable parameters of the smallest part around the module that has any."""
    if id(module) not in found:
        found[id(module)] = _trainable(module.parameters())
        if not found[id(module)] and id(module) in parents:
            found[id(module)] = _weights_around(parents[id(module)], parents, found)
    return found[id(module)]


class Buffer(NamedTuple):
    owner: "ModuleBuffers"
    key: str
    tensor: Tensor | None
    """None if it has been freed with its module, or is not set yet."""
    is_replaced: bool
    """Whether forward has put it there. Then it may be a view of a dataset."""

    @property
    def is_freed(self) -> bool:
        return self.tensor is None and self.owner.module() is None


class ModuleBuffers:
    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module, self._keep_last)
        self.weights: list[Weights] = []
        """The parameters that show whether the ranks train this part of the model together.

        It lists them as first and as last seen, since the program may freeze or unfreeze the part.
        """
        self._is_norm = isinstance(module, NormBase)
        self._read = buffer_reader(module)
        buffers = replicated(self._read())
        self._buffers = {key: WeakTensor(buffer) for key, buffer in buffers.items()}
        self._kinds = {key: (buffer.dtype, buffer.device) for key, buffer in buffers.items()}
        self._replaced: set[str] = set()

    def _is_replaced(self, key: str, buffer: Tensor) -> bool:
        """Whether it is another tensor than at first, and not because of a cast or a move."""
        if self._is_norm:
            return False
        kind = buffer.dtype, buffer.device
        return key not in self._buffers or (
            self._buffers[key]() is not buffer and self._kinds[key] == kind
        )

    @eager
    def _keep_last(self, _: object) -> None:
        """Runs when the module is freed. A `state_dict()` may still hold its last buffers."""
        read, self._read = self._read, list
        # Garbage collection may run during a trace, or while Python exits.
        with contextlib.suppress(Exception), outside_of_modes():
            if not is_jit_tracing():
                last = replicated(read())
                self._replaced = {key for key in last if self._is_replaced(key, last[key])}
                self._buffers = {key: WeakTensor(buffer) for key, buffer in last.items()}

    def __iter__(self) -> Iterator[Buffer]:
        if self.module() is None:
            for key, weak in self._buffers.items():
                yield Buffer(self, key, weak(), key in self._replaced)
        else:
            for key, buffer in self._read():
                if buffer is None:
                    yield Buffer(self, key, None, False)
                elif is_replicated(buffer):
                    yield Buffer(self, key, buffer, self._is_replaced(key, buffer))


_followed = WeakIdKeyDictionary()


def follow(modules: Mapping[str, nn.Module], parents: Parents) -> dict[str, ModuleBuffers]:
    """Returns the one `ModuleBuffers` of each module that has saved buffers."""
    followed = {}
    found: dict[int, Weights] = {}
    for path, module in modules.items():
        if buffer_reader(module)():
            if module not in _followed:
                _followed[module] = ModuleBuffers(module)
            followed[path] = _followed[module]
            own = _trainable(module.parameters(recurse=False))
            if weights := own or _weights_around(module, parents, found):
                seen = followed[path].weights
                seen[:] = seen[0] if seen else weights, weights
    return followed
