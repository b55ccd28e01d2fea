"""Sends gradients while PyTorch's backward runs, if Keras will apply them unchanged."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from roundel.common._gradients.buckets import buckets_of
from roundel.common._ops import Request, synchronize_all
from roundel.torch._compat import tensor_address, when_backward_ends, write_count
from roundel.torch._ops.submit import start


def _notify(overlap: "weakref.ref[Overlap]", bucket: range, _tensor: Tensor) -> None:
    """The gradient hook. It holds a weak reference, since the collector cannot see into hooks."""
    if (alive := overlap()) is not None:
        alive.note(bucket)


class _PendingOp(NamedTuple):
    handle: int
    identity: object


def _identity(gradients: Sequence[Tensor | None]) -> object:
    return [g if g is None else (tensor_address(g), write_count(g)) for g in gradients]


def _label(bucket: range) -> str:
    return f"{bucket.start}:{bucket.stop}"


def _positions(label: str) -> slice:
    return slice(*map(int, label.split(":")))


class Overlap:
    """Reduces one optimizer's gradients in buckets. A bucket's label is its range of positions."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._tensors: list[Tensor] = []
        self._buckets: list[range] = []
        self._hooks: list[RemovableHandle] = []
        self._awaited: dict[range, int] = {}
        """During an expected backward pass, how many gradients each bucket still lacks."""
        self._pending_ops: dict[str, _PendingOp] = {}
        self._sent: list[Tensor] = []

    def expect_backward(self, tensors: list[Tensor]) -> None:
        if list(map(id, tensors)) != list(map(id, self._tensors)):
            self._watch(tensors)
        self._awaited = {b: len(b) for b in self._buckets if _label(b) not in self._pending_ops}

    @property
    def started(self) -> list[str]:
        return list(self._pending_ops)

    def has_sent_other_than(self, gradients: Sequence[Tensor | None]) -> bool:
        return any(
            pending.identity != _identity(gradients[_positions(label)])
            for label, pending in self._pending_ops.items()
        )

    def finish(
        self, elsewhere: Mapping[int, set[str]], dense: Callable[[int], Tensor]
    ) -> dict[int, Tensor]:
        """Waits for all buckets, and returns the totals by position.

        It first starts the buckets that only other ranks have started, on `dense(position)`.
        """
        for label in sorted(set().union(*elsewhere.values()) - self._pending_ops.keys()):
            positions = _positions(label)
            self._start(label, list(map(dense, range(positions.start, positions.stop))))
        pending_ops, self._pending_ops, self._awaited = self._pending_ops, {}, {}
        results = synchronize_all(pending.handle for pending in pending_ops.values())
        self._sent = []
        return {
            position: total
            for label, totals in zip(pending_ops, results, strict=True)
            for position, total in enumerate(totals, _positions(label).start)
        }

    def _watch(self, tensors: list[Tensor]) -> None:
        for hook in self._hooks:
            hook.remove()
        self._tensors = tensors
        self._buckets = buckets_of([tensor.numel() * tensor.element_size() for tensor in tensors])
        notify = functools.partial(_notify, weakref.ref(self))
        self._hooks = [
            tensors[i].register_post_accumulate_grad_hook(functools.partial(notify, bucket))
            for bucket in self._buckets
            for i in bucket
            if tensors[i].requires_grad
        ]

    @torch.no_grad()
    def note(self, bucket: range) -> None:
        if bucket not in self._awaited:
            return
        self._awaited[bucket] -= 1
        if self._awaited[bucket] == 0:
            when_backward_ends(self._awaited.clear)
            gradients = [g for i in bucket if (g := self._tensors[i].grad) is not None]
            if len(gradients) == len(bucket) and not any(g.is_sparse for g in gradients):
                self._start(_label(bucket), gradients)

    def _start(self, label: str, gradients: list[Tensor]) -> None:
        request = self._request._replace(name=f"{self._request.name}.{label}")
        self._pending_ops[label] = _PendingOp(start(request, gradients, list), _identity(gradients))
        self._sent += gradients  # Keep them alive, so no other tensor reuses an address.
