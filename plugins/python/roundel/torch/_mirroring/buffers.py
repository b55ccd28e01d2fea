"""Finds and copies the saved buffers of the models that hold an optimizer's parameters.

A parameter does not know its module, so the heap is searched. A buffer is named after the nearest
trained parameter, since all ranks agree on the parameters' names.
"""

import collections
import gc
from collections.abc import Iterable, Iterator, Mapping

from torch import Tensor, nn
from torch.optim import Optimizer

from roundel.common._mirroring.key_agreement import agree_on_keys
from roundel.common._process_sets import Ranks
from roundel.common.exceptions import HorovodInternalError
from roundel.torch._compat import BufferReader, buffer_reader, own_children, own_parameters
from roundel.torch._instances import find_modules_and_optimizers, norms
from roundel.torch._mirroring.model_state import copy_tensors, mirrored_modules
from roundel.torch._mirroring.optimizer_state import parameters_of
from roundel.torch._ops.tensors import checksum
from roundel.torch._shard import is_replicated

_MARK = "\0"


class _ParameterPaths:
    """Tells which of some parameters a module holds, at any depth. They are named by their ids."""

    def __init__(self, names: Mapping[int, str]) -> None:
        self._names = names
        self._known: dict[int, dict[str, str]] = {}

    def of(self, module: nn.Module) -> dict[str, str]:
        """Returns each such parameter's name, with its path in the module."""
        if id(module) not in self._known:
            paths = self._known[id(module)] = {}  # A module may hold one that holds it.
            for key, child in own_children(module):
                paths.update({name: f"{key}.{path}" for name, path in self.of(child).items()})
            for key, parameter in own_parameters(module):
                if id(parameter) in self._names:
                    paths[self._names[id(parameter)]] = key
        return self._known[id(module)]


def _parts_without(module: nn.Module, held: _ParameterPaths) -> Iterator[tuple[str, nn.Module]]:
    """Yields the module and its parts that hold none of the parameters, with their paths."""
    parts, seen = [("", module)], set()
    for path, part in parts:
        if id(part) not in seen:
            seen.add(id(part))
            yield path, part
            parts += [
                (f"{path}{k}.", child) for k, child in own_children(part) if not held.of(child)
            ]


def _trained_apart(optimizers: Iterable[Optimizer], ranks: Ranks) -> Iterator[Tensor]:
    """Yields the parameters that may differ between these ranks."""
    for optimizer in optimizers:
        hooks = vars(optimizer).get("_roundel")
        if hooks is None or hooks.policy.ranks != ranks:
            yield from (p for p in parameters_of(optimizer) if p.requires_grad)


class ModelBuffers:
    """Follows the buffers of the modules that exist now, without keeping the modules alive."""

    def __init__(self, parameters: Mapping[str, Tensor], ranks: Ranks) -> None:
        self._readers: list[tuple[str, BufferReader]] = []
        if not parameters:
            return
        found, optimizers = find_modules_and_optimizers()
        names = {id(parameter): name for name, parameter in parameters.items()}
        apart = dict.fromkeys(map(id, _trained_apart(optimizers, ranks)), "")
        ours, any_trained = _ParameterPaths(names), _ParameterPaths(apart | names)
        # After gc.freeze(), the search misses older objects.
        for module in {
            id(each): each for each in [*found, *mirrored_modules, *norms.alive()]
        }.values():
            if held := ours.of(module):
                first = min(held)
                owner = f"{type(module).__name__}({held[first]}={first}, of {len(held)})"
                parts = _parts_without(module, any_trained)
                self._readers += [(f"{owner}.{path}", buffer_reader(part)) for path, part in parts]

    def _by_name(self) -> dict[str, list[Tensor]]:
        found = collections.defaultdict[str, dict[int, Tensor]](dict)
        for prefix, read in self._readers:
            for key, buffer in read():
                if isinstance(buffer, Tensor) and is_replicated(buffer):
                    found[prefix + key][id(buffer)] = buffer
        return {name: list(buffers.values()) for name, buffers in found.items()}

    def unambiguous(self) -> dict[str, Tensor]:
        return {name: found[0] for name, found in self._by_name().items() if len(found) == 1}

    def ambiguous(self) -> list[str]:
        """Returns each name that several buffers share, followed by their checksums."""
        shared = {name: found for name, found in self._by_name().items() if len(found) > 1}
        return [f"{name}{_MARK}{sorted(map(checksum, found))}" for name, found in shared.items()]


def copy_buffers(
    parameters: Mapping[str, Tensor], earlier: Mapping[str, Tensor], root: int, ranks: Ranks
) -> None:
    """Copies the buffers that all ranks have. One rank may wrap the model, as to export it.

    `earlier` has those of modules that may be gone by now.
    """
    gc.collect()  # The search must not find discarded models on some ranks only.
    buffers = ModelBuffers(parameters, ranks)
    tensors = {**earlier, **buffers.unambiguous()}
    own = {*tensors, *buffers.ambiguous()}
    by_rank = (agree_on_keys("roundel.buffers", own, (), ranks).keys_by_rank or {0: own}).values()
    common = set.intersection(*by_rank)
    if unpaired := [key for key in set.union(*by_rank) - common if _MARK in key]:
        raise HorovodInternalError(
            f"cannot copy the buffer {min(unpaired).partition(_MARK)[0]}, since several models "
            "have one in that place and share all trained parameters: give their untrained parts "
            "different attribute names"
        )
    copy_tensors({name: tensors[name] for name in sorted(common & tensors.keys())}, root, ranks)
