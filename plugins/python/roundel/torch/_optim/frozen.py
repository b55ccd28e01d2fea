"""Checks that ranks agree on tensors that are used but not trained, such as a teacher model.

Modules that never run may differ between ranks. So one step finds the tensors that differ. Only if
there are any does the next step record which modules run.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from roundel import _native
from roundel.common._exchange import exchange_json
from roundel.common._mirroring.dropped import Reference
from roundel.common._mirroring.guard import LONGEST_INTERVAL
from roundel.common._process_sets import Ranks
from roundel.common.exceptions import HorovodInternalError
from roundel.torch._compat import (
    NormBase,
    eager,
    is_read_by_compiled_code,
    own_parameters,
    own_persistent_buffers,
    uncompiled,
)
from roundel.torch._instances import find_instances, modules_among
from roundel.torch._mirroring.first_forward import is_traced, was_mirrored
from roundel.torch._mirroring.optimizer_state import parameters_of
from roundel.torch._mirroring.weak_tensors import WeakTensor
from roundel.torch._ops.tensors import to_host_capsule
from roundel.torch._tables.shard import is_replicated

_NAME = "roundel.frozen"


def _is_due(step: int) -> bool:
    """Whether to compare after this step. That is rare, since frozen weights may be very large."""
    return step in (1, 8, 64, 512) or (step > 0 and step % LONGEST_INTERVAL == 0)


def _is_comparable(tensor: Tensor | None) -> bool:
    if tensor is None or type(tensor) not in (Tensor, nn.Parameter) or not is_replicated(tensor):
        return False
    is_dense = tensor.layout is torch.strided and (tensor.is_cpu or tensor.is_cuda)
    return is_dense and tensor.is_floating_point()


def _tensors_of(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yields the module's own parameters, and those of its buffers that must agree.

    Batch statistics need not. Nor need a mirrored buffer, which differs only if the program has
    changed it on purpose.
    """
    yield from ((k, v) for k, v in own_parameters(module) if _is_comparable(v))
    for name, buffer in () if isinstance(module, NormBase) else own_persistent_buffers(module):
        if _is_comparable(buffer) and not was_mirrored(buffer):
            yield name, buffer


def _compiled_parts(module: nn.Module) -> Iterable[nn.Module]:
    """For the result of `torch.compile(module)`, returns the modules inside, which run no hooks."""
    return () if uncompiled(module) is module else module.modules()


def _in_compiled_functions(modules: list[nn.Module]) -> Iterator[nn.Module]:
    """Yields the modules that a compiled function has run. No hook shows whether it still does."""
    wrapped = {id(part) for module in modules for part in _compiled_parts(module)}
    for module in modules:
        tensors = () if id(module) in wrapped else _tensors_of(module)
        if any(is_read_by_compiled_code(tensor) for _, tensor in tensors):
            yield module


def _checksum(tensor: Tensor) -> int:
    return _native.checksum(to_host_capsule(tensor))


class FrozenCheck:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._before: dict[int, int] = {}
        """Each tensor's checksum at the last comparison."""
        self._common: set[int] = set()
        """The checksums that all ranks have."""
        self._places: set[tuple[int, str, int]] = set()
        """Each module's id, with the name and id of each tensor that it had then."""
        self._used: dict[int, tuple[Reference[nn.Module], str, WeakTensor, bool]] = {}
        """Tensors of modules that have run, with their names and whether gradients were off.

        The references are weak, since the optimizer may never take the next step.
        """
        self._remove_hook: Callable[[], object] = lambda: None

    def after_step(self, step: int) -> None:
        """Makes the comparison that is due after this step, if any. All ranks must call it."""
        if _is_due(step):
            self._compare_all()
        elif _is_due(step - 1):
            self._compare_used()

    def _compare_all(self) -> None:
        self._remove_hook()  # It is still there if this rank joined while it was watching.
        found = find_instances(lambda kind: issubclass(kind, Optimizer | nn.Module))
        optimizers = [o for o in found if isinstance(o, Optimizer) and "param_groups" in vars(o)]
        trained = {id(p) for optimizer in optimizers for p in parameters_of(optimizer)}
        modules = modules_among(found)
        held = {(id(m), name, id(t)): t for m in modules for name, t in _tensors_of(m)}
        self._used, self._places = {}, set(held)
        self._before = {id(t): _checksum(t) for t in held.values() if id(t) not in trained}
        checksums = exchange_json([*self._before.values()], _NAME, self._ranks)
        by_rank = list(map(set, checksums.values()))
        self._common = set.intersection(*by_rank)
        if self._common != set.union(*by_rank):
            for module in _in_compiled_functions(modules):
                self._notice(module)
            notice = weakref.WeakMethod(self._notice)
            handle = nn.modules.module.register_module_forward_pre_hook(
                lambda module, _: None if is_traced() or not (call := notice()) else call(module)
            )
            self._remove_hook = weakref.finalize(self, handle.remove)

    @eager  # Dynamo may skip the hook, and compile what that calls.
    def _notice(self, outer: nn.Module) -> None:
        for module in _compiled_parts(outer) or [outer]:
            for name, tensor in _tensors_of(module):
                if id(tensor) in self._before and id(tensor) not in self._used:
                    is_learning = tensor.requires_grad and torch.is_grad_enabled()
                    is_frozen = isinstance(tensor, nn.Parameter) and not is_learning
                    self._used[id(tensor)] = (
                        weakref.ref(module),
                        name,
                        WeakTensor(tensor),
                        is_frozen,
                    )

    def _compare_used(self) -> None:
        self._remove_hook()
        used, self._used = self._used, {}
        own: dict[str, list[int]] = {}
        for key, (weak_module, name, weak_tensor, is_frozen) in used.items():
            if (module := weak_module()) is None or (tensor := weak_tensor()) is None:
                continue
            # A tensor that functional_call swapped in temporarily is also gone by now. It never
            # belonged to the module, so it does not count as replaced.
            was_own = (id(module), name, key) in self._places
            is_replaced = was_own and getattr(module, name, None) is not tensor
            checksum = _checksum(tensor)
            # Skip a tensor that keeps changing, since it is per-rank state. Frozen parameters, such
            # as a moving average, are compared even if they change.
            if (checksum == self._before[key] and not is_replaced) or is_frozen:
                label = f"{type(module).__name__}.{name} of shape {list(tensor.shape)}"
                own.setdefault(label, []).append(checksum)
        first: dict[str, tuple[int, set[int]]] = {}
        for rank, theirs in exchange_json(own, _NAME, self._ranks).items():
            for label, checksums in theirs.items():
                holder, usual = first.setdefault(label, (rank, values := set(checksums)))
                # It is no mismatch if one rank only runs extra modules of this kind, or if the
                # ranks run different ones among those that all have.
                if values - usual and usual - values and not values ^ usual <= self._common:
                    raise HorovodInternalError(
                        f"Mismatched frozen values: {label} differs between ranks {holder} and "
                        f"{rank}. Call mirror() on each module, also on those that are not "
                        "trained. If it should differ, give it to an optimizer that is not "
                        "wrapped, or make it a buffer with persistent=False"
                    )
