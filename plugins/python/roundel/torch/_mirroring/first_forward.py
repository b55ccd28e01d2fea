"""Mirrors a model before its first forward pass, if the ranks differ and the program has not.

Doing so when the optimizer is wrapped would lose weights that the program is about to broadcast
from another root than rank 0.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from roundel import _native
from roundel.common._ops import Max, Request
from roundel.common._process_sets import Ranks
from roundel.common.exceptions import HorovodInternalError
from roundel.torch._compat import StorageWeakRef, eager, is_compiling, is_jit_tracing
from roundel.torch._mirroring.known_models import Evidence, remember_whole
from roundel.torch._ops.submit import start
from roundel.torch._ops.tensors import to_host_capsule

_mirrored: set[StorageWeakRef] = set()
_waiting: "weakref.WeakSet[FirstForwardMirror]" = weakref.WeakSet()
_hooks: list[RemovableHandle] = []


def before_mirroring(tensors: Iterable[Tensor]) -> None:
    """Notes tensors that the program mirrors, and cancels their automatic mirroring."""
    _mirrored.difference_update([storage for storage in _mirrored if storage.expired()])
    _mirrored.update(StorageWeakRef(tensor.untyped_storage()) for tensor in tensors)
    for each in _in_order():
        if each.has_been_mirrored():
            each.cancel()


def was_mirrored(tensor: Tensor) -> bool:
    return StorageWeakRef(tensor.untyped_storage()) in _mirrored


def after_join(parameters: Iterable[Tensor]) -> None:
    """Cancels the automatic mirroring on a rank that joined before its first forward pass."""
    given = set(map(id, parameters))
    for each in _in_order():
        if not given.isdisjoint(map(id, each.parameters)):
            each.stop()


def _in_order() -> list["FirstForwardMirror"]:
    return sorted(_waiting, key=lambda each: each.name)


def is_traced() -> bool:
    return is_compiling() or is_jit_tracing()


def _notice(module: nn.Module, inputs: tuple[object, ...]) -> None:
    for each in _in_order():
        each.notice(module, inputs)
    _update_hook()


def _update_hook() -> None:
    if _waiting and not _hooks:
        # A compiler that has given up on the hook would still compile what the hook calls.
        notice = eager(_notice)

        def before_forward(module: nn.Module, inputs: tuple[object, ...]) -> None:
            if not is_traced():
                notice(module, inputs)

        _hooks.append(nn.modules.module.register_module_forward_pre_hook(before_forward))
    elif _hooks and not _waiting:
        _hooks.pop().remove()


def _leaves_behind(values: Iterable[object]) -> Iterator[Tensor]:
    """Yields the parameters from which the values were computed."""
    unseen: list[Any] = [value.grad_fn for value in values if isinstance(value, Tensor)]
    seen: set[object] = {None}
    while unseen:
        if (node := unseen.pop()) not in seen:
            seen.add(node)
            unseen += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


class FirstForwardMirror:
    """Mirrors one optimizer's model before its first forward pass, if the ranks differ.

    The optimizer must keep it alive. `mirror` is called with the module that is about to run.
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        name: str,
        ranks: Ranks,
        mirror: Callable[[nn.Module], None],
    ) -> None:
        self.name, self.parameters, self._ranks, self._mirror = name, parameters, ranks, mirror
        self._comparison: int | None = None
        self._is_root = _native.rank() == min(ranks, default=0)
        self._has_used_own = False
        """Whether this rank has computed something from weights that mirroring would replace."""
        if parameters and len(ranks or range(_native.size())) > 1 and not self.has_been_mirrored():
            # Start comparing now, so that ranks with equal weights never need to synchronize in a
            # forward pass. Do not wait for the result yet: one rank may wrap its optimizer before a
            # barrier, and another after it.
            self._comparison = self._start_comparison(False, is_second=False)
            _waiting.add(self)
            _update_hook()

    def has_been_mirrored(self) -> bool:
        return any(map(was_mirrored, self.parameters))

    def notice(self, module: nn.Module, inputs: Sequence[object]) -> None:
        """Mirrors the module if that is still needed. Call it just before the module's forward."""
        has_nothing_to_note = self._is_root or self._has_used_own
        if self._comparison is None or (has_nothing_to_note and not torch.is_grad_enabled()):
            return
        ours = set(map(id, self.parameters))
        if ours.isdisjoint(map(id, module.parameters())):
            return
        if not torch.is_grad_enabled():
            # This pass may be a model summary that only one rank runs, or may compute the first
            # step's targets.
            self._has_used_own = True
            return
        remember_whole(self.name, Evidence.USED, module)
        self._has_used_own |= not ours.isdisjoint(map(id, _leaves_behind(inputs)))
        # If a rank has already used its unmirrored weights, the guard raises after the first step.
        if self._compare_again(self._has_used_own):
            _waiting.discard(self)  # This mirroring is not the program's.
            with torch.no_grad():
                self._mirror(module)

    def cancel(self) -> None:
        """Leaves mirroring to the program, and tells any rank that waits in a forward pass."""
        self._compare_again(True)
        self.stop()

    def stop(self) -> None:
        self._have_differed()
        _waiting.discard(self)
        _update_hook()

    def _have_differed(self) -> bool:
        """Waits for the first comparison. Later calls give False."""
        handle, self._comparison = self._comparison, None
        return handle is not None and _native.is_initialized() and _native.synchronize(handle)

    def _compare_again(self, cancels: bool) -> bool:
        """Whether the ranks still differ, and none of them leaves mirroring to the program."""
        if not self._have_differed():
            return False
        return bool(_native.synchronize(self._start_comparison(cancels, is_second=True)))

    def _start_comparison(self, cancels: bool, is_second: bool) -> int:
        checksums = (
            () if cancels else (_native.checksum(to_host_capsule(p)) for p in self.parameters)
        )
        own, root = hash(tuple(checksums)) >> 1, min(self._ranks, default=0)

        # It must not refer to self, or a comparison that nobody awaits would keep the model alive.
        def must_mirror(results: list[Tensor]) -> bool:
            highest, negated_lowest, any_cancels, has_root = results[0].tolist()
            if is_second and not (has_root or any_cancels):
                raise HorovodInternalError(
                    f"The ranks have different weights, and rank {root} has joined before it "
                    "could send its own: call mirror() before training"
                )
            return bool(highest != -negated_lowest and not any_cancels)

        values = [own, -own, cancels, self._is_root]
        own_values = torch.tensor(values, dtype=torch.int64, device="cpu")
        return start(Request("allreduce", self.name, self._ranks, Max), [own_values], must_mirror)
