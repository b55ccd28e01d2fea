"""Remembers the models that the ranks share, so that a join can find their buffers.

All references are weak. Those to tensors last while an alias does, as in a `state_dict()`.
"""

import collections
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from torch import Tensor, nn

from roundel.common._process_sets import Ranks
from roundel.torch._compat import NormBase, StorageWeakRef, own_parameters, own_persistent_buffers
from roundel.torch._instances import find_instances, modules_among, norms
from roundel.torch._mirroring.weak_tensors import WeakTensor
from roundel.torch._tables.shard import is_replicated


def _shared(pairs: Iterable[tuple[str, Tensor | None]]) -> dict[str, Tensor]:
    return {key: value for key, value in pairs if value is not None and is_replicated(value)}


class Buffer(NamedTuple):
    tensor: Tensor | None
    """None if it has been freed."""
    weights: list[Tensor]
    """The trainable parameters of its module."""
    holder: tuple[nn.Module, str] | None = None
    """Its module and name, if forward has put it there. Then it may be a view of a dataset."""


class _KnownModule:
    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)
        buffers = _shared(own_persistent_buffers(module))
        self._buffers = {key: WeakTensor(buffer) for key, buffer in buffers.items()}
        self._kinds = {key: (buffer.dtype, buffer.device) for key, buffer in buffers.items()}
        self._weights = list(map(WeakTensor, self._weights_of(module))) if buffers else []

    @staticmethod
    def _weights_of(module: nn.Module) -> list[Tensor]:
        return [p for p in _shared(own_parameters(module)).values() if p.requires_grad]

    def is_of(self, module: nn.Module) -> bool:
        return self._module() is module

    def _is_replaced(self, key: str, buffer: Tensor) -> bool:
        """Whether it is another tensor than at first, and not because of a cast or a move."""
        kind = buffer.dtype, buffer.device
        return key not in self._buffers or (
            self._buffers[key]() is not buffer and self._kinds[key] == kind
        )

    def buffers(self) -> Iterator[tuple[str, Buffer]]:
        if (module := self._module()) is None:
            weights = [weight for weak in self._weights if (weight := weak()) is not None]
            yield from ((key, Buffer(weak(), weights)) for key, weak in self._buffers.items())
            return
        for key, buffer in _shared(own_persistent_buffers(module)).items():
            is_replaced = not isinstance(module, NormBase) and self._is_replaced(key, buffer)
            holder = (module, key) if is_replaced else None
            yield key, Buffer(buffer, self._weights_of(module), holder)


def _storages_of(tensors: Iterable[Tensor]) -> set[StorageWeakRef]:
    return {StorageWeakRef(t.untyped_storage()) for t in tensors if is_replicated(t)}


class KnownModel:
    """`modules` has its parts by their paths. If the whole model is known, its path is empty."""

    def __init__(
        self, label: str, modules: Mapping[str, nn.Module], parameters: Iterable[Tensor]
    ) -> None:
        self.label = label
        self._whole = weakref.ref(modules[""]) if "" in modules else lambda: None
        self._modules = {path: _KnownModule(module) for path, module in modules.items()}
        self._storages = _storages_of(parameters)

    def is_of(self, modules: Mapping[str, nn.Module]) -> bool:
        return self._modules.keys() == modules.keys() and all(
            self._modules[path].is_of(module) for path, module in modules.items()
        )

    def is_gone(self) -> bool:
        return (
            self._whole() is None
            and all(storage.expired() for storage in self._storages)
            and all(buffer.tensor is None for _, buffer in self.buffers())
        )

    def storages(self) -> set[StorageWeakRef]:
        """Returns those of its parameters."""
        whole = self._whole()
        return self._storages if whole is None else _storages_of(whole.parameters())

    def buffers(self) -> Iterator[tuple[str, Buffer]]:
        """Yields the saved buffers, with names that all ranks share."""
        if (whole := self._whole()) is not None:  # The program may have exchanged parts.
            before, self._modules = self._modules, {}
            for path, module in whole.named_modules():
                is_same = path in before and before[path].is_of(module)
                self._modules[path] = before[path] if is_same else _KnownModule(module)
        for path, known in self._modules.items():
            for key, buffer in known.buffers():
                yield f"{path}.{key} of {self.label}".lstrip("."), buffer


# Not stored in the guards: garbage-collecting a guard would also clear these weak references.
_models: list[KnownModel] = []
_counts: collections.Counter[Ranks] = collections.Counter()


def next_label(ranks: Ranks) -> str:
    """Returns a label for a model. All of the ranks must call this, in the same order."""
    _counts[ranks] += 1
    return f"model {_counts[ranks]}" + (f" on ranks {list(ranks)}" if ranks else "")


def _remember(label: str, modules: Mapping[str, nn.Module], parameters: Iterable[Tensor]) -> None:
    _models[:] = [
        model
        for model in _models
        if not (model.label == label or model.is_of(modules) or model.is_gone())
    ]
    if modules:
        _models.append(KnownModel(label, modules, parameters))


def remember_whole(label: str, model: nn.Module) -> None:
    _remember(label, dict(model.named_modules()), model.parameters())


def _remember_holders(
    label: str, modules: Iterable[nn.Module], tensors: Mapping[str, Tensor]
) -> None:
    """Remembers those of the modules that have buffers, and hold one of the tensors."""
    names = {(t.data_ptr(), t.shape): name for name, t in _shared(tensors.items()).items()}
    holders = {}
    for module in modules:
        if buffers := _shared(own_persistent_buffers(module)):
            own = [*_shared(own_parameters(module)).values(), *buffers.values()]
            if held := [
                name for t in own if t.numel() and (name := names.get((t.data_ptr(), t.shape)))
            ]:
                holders[min(held)] = module
    _remember(label, holders, tensors.values())


def remember_norms(label: str, parameters: Mapping[str, Tensor]) -> None:
    _remember_holders(label, norms.alive(), parameters)


def remember_by_tensors(label: str, tensors: Mapping[str, Tensor]) -> None:
    """For a model of which only the tensors are given. It searches the heap, so it is slow."""
    found = modules_among(find_instances(lambda kind: issubclass(kind, nn.Module)))
    _remember_holders(label, [*found, *norms.alive()], tensors)  # gc.freeze() hides objects.


def models_with(parameters: Iterable[Tensor]) -> dict[KnownModel, bool]:
    """Returns the models that hold any of the parameters, and for each whether it holds all."""
    given = _storages_of(parameters)
    held = {model: given & model.storages() for model in _models}
    return {model: some == given for model, some in held.items() if some}
