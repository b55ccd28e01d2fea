"""Remembers the models that the ranks share, so that a join can find their buffers.

All references are weak. Those to tensors last while an alias does, as in a `state_dict()`.
"""

import collections
import enum
import weakref
from collections.abc import Container, Iterable, Iterator, Mapping

from torch import Tensor, nn

from roundel.common._process_sets import Ranks
from roundel.torch._compat import StorageWeakRef
from roundel.torch._mirroring.model_search import (
    all_modules,
    holders_of,
    norms_of,
    parts_around,
    source_of,
)
from roundel.torch._mirroring.module_buffers import Buffer, ModuleBuffers, follow, parents_among
from roundel.torch._tables.shard import is_replicated


class Evidence(enum.Enum):
    """Why the modules count as a model."""

    GIVEN = enum.auto()
    """The program has mirrored it, with its buffers."""
    USED = enum.auto()
    """It has run, or holds parameters that were broadcast or are trained."""
    FOUND = enum.auto()
    """It lies around trained parameters, and may be an earlier model that shares them."""


def storages_of(tensors: Iterable[Tensor]) -> set[StorageWeakRef]:
    return {StorageWeakRef(t.untyped_storage()) for t in tensors if is_replicated(t)}


def _follow_whole(model: nn.Module) -> dict[str, ModuleBuffers]:
    return follow(dict(model.named_modules()), parents_among(model.modules()))


class KnownModel:
    def __init__(
        self,
        label: str,
        evidence: Evidence,
        parts: Mapping[str, ModuleBuffers],
        parameters: Iterable[Tensor],
        whole: nn.Module | None = None,
    ) -> None:
        self.label, self.evidence, self._parts = label, evidence, parts
        self._whole = (lambda: None) if whole is None else weakref.ref(whole)
        self._storages = storages_of(parameters)

    def update(self, newer: "KnownModel", found: Container[str]) -> None:
        """Takes a new search's result, and keeps the parts whose parent it has not `found`."""
        self._parts = {
            **{k: part for k, part in self._parts.items() if k.partition(": ")[0] not in found},
            **newer._parts,
        }
        self._storages |= newer._storages

    def is_outdated_by(self, newer: "KnownModel") -> bool:
        if self.label == newer.label:
            return True
        if self.evidence is not newer.evidence or self._whole() is not newer._whole():
            return False
        return self._whole() is not None or (
            self._parts == newer._parts and self._storages == newer._storages
        )

    def has_parameters(self) -> bool:
        return self._whole() is not None or not all(each.expired() for each in self._storages)

    def is_gone(self) -> bool:
        return not self.has_parameters() and all(b.tensor is None for _, b in self.buffers())

    def storages(self) -> set[StorageWeakRef]:
        """Returns those of its parameters."""
        whole = self._whole()
        return self._storages if whole is None else storages_of(whole.parameters())

    def buffers(self) -> Iterator[tuple[str, Buffer]]:
        """Yields the saved buffers, with names that all ranks share."""
        if (whole := self._whole()) is not None:  # The program may have exchanged parts.
            self._parts = _follow_whole(whole)
        for path, part in self._parts.items():
            for buffer in part:
                yield f"{path}.{buffer.key} of {self.label}".lstrip("."), buffer


# Not stored in the guards: garbage-collecting a guard would also clear these weak references.
_models: list[KnownModel] = []
_counts: collections.Counter[Ranks] = collections.Counter()


def next_label(ranks: Ranks) -> str:
    """Returns a label for a model. All of the ranks must call this, in the same order."""
    _counts[ranks] += 1
    return f"model {_counts[ranks]}" + (f" on ranks {list(ranks)}" if ranks else "")


def _remember(new: KnownModel) -> None:
    _models[:] = [*(m for m in _models if not (m.is_outdated_by(new) or m.is_gone())), new]


def remember_whole(label: str, evidence: Evidence, model: nn.Module) -> None:
    _remember(KnownModel(label, evidence, _follow_whole(model), model.parameters(), model))


def remember_norms(label: str, parameters: Mapping[str, Tensor]) -> None:
    parts = follow(norms_of(parameters), {})
    _remember(KnownModel(label, Evidence.USED, parts, parameters.values()))


def remember_by_tensors(label: str, tensors: Mapping[str, Tensor]) -> None:
    """For a model of which the program has broadcast a `state_dict()`, or only the parameters."""
    modules = all_modules()
    if (whole := source_of(tensors, modules)) is not None:
        remember_whole(label, Evidence.GIVEN, whole)
        return
    parts = follow(holders_of(tensors, modules), parents_among(modules))
    is_state_dict = not all(isinstance(tensor, nn.Parameter) for tensor in tensors.values())
    evidence = Evidence.GIVEN if is_state_dict else Evidence.USED
    _remember(KnownModel(label, evidence, parts, tensors.values()))


def remember_around(label: str, parameters: Mapping[str, Tensor]) -> None:
    """Searches for the model of these parameters, unless the program has given it."""
    given = (model.storages() for model in _models if model.evidence is Evidence.GIVEN)
    if storages_of(parameters.values()).difference(*given):
        modules = all_modules()
        found = parts_around(parameters, modules)
        parts = follow(found, parents_among(modules))
        new = KnownModel(label, Evidence.FOUND, parts, parameters.values())
        if earlier := next((model for model in _models if model.label == label), None):
            earlier.update(new, found)
        else:
            _remember(new)


def models_with(parameters: Iterable[Tensor]) -> dict[KnownModel, bool]:
    """Returns the models that hold any of the parameters, and whether each is the trained one.

    One that holds only some of them may be a discarded earlier model.
    """
    given = storages_of(parameters)
    held = {model: given & model.storages() for model in _models}
    return {
        model: some == given and model.evidence is not Evidence.FOUND
        for model, some in held.items()
        if some
    }
