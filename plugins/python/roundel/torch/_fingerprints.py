"""Tells whether gradients have changed, or differ between ranks."""

import collections
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from roundel import _native
from roundel.common._ops import Max, Request
from roundel.common._process_sets import Ranks, place_in
from roundel.common.exceptions import HorovodInternalError
from roundel.torch._dlpack import to_dlpack
from roundel.torch._start import start
from roundel.torch._tensors import as_block, memory_order

_SAMPLED_BYTES = 512
_JOINED_BYTES = 32 << 20


def stored(grad: Tensor) -> Tensor:
    return grad._values() if grad.is_sparse else grad


def _block_of(grad: Tensor) -> Tensor:
    values = stored(grad)
    return as_block(values, memory_order(values), None)


def fingerprint(grads: Iterable[Tensor | None], whole: bool = False) -> int:
    """A hash of the gradients, or of a sample of each. It waits for a GPU."""
    blocks = [_block_of(grad) for grad in grads if grad is not None]
    capsules = [to_dlpack(block.cpu() if block.is_cuda else block) for block in blocks]
    return _native.checksum(capsules) if whole else _native.checksum(capsules, _SAMPLED_BYTES)


def _bits(grad: Tensor, whole: bool) -> Tensor:
    """Flat 16-bit words: all, or some from the middle."""
    flat = _block_of(grad).detach().view(-1)
    words = flat.view(torch.int16) if flat.element_size() > 1 else flat.view(torch.int8).short()
    middle = len(words) // 4 * 2
    return words if whole else words[middle : middle + _SAMPLED_BYTES // 2]


def sample(grad: Tensor) -> int | Tensor:
    """Cheap enough for every pass. On a GPU it stays there."""
    return _bits(grad, False).clone() if grad.is_cuda else fingerprint([grad])


def are_equal(first: int | Tensor, second: int | Tensor) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return torch.equal(first, second)
    return bool(first == second)


def _joined(arrays: list[Tensor]) -> Iterator[Tensor]:
    """A few launches then serve any number of tensors, in bounded memory."""
    group: list[Tensor] = []
    size = 0
    for array in arrays:
        if array.nbytes > _JOINED_BYTES:
            yield array
            continue
        group.append(array)
        size += array.nbytes
        if size > _JOINED_BYTES:
            yield torch.cat(group)
            group, size = [], 0
    if group:
        yield torch.cat(group)


def _digest(parameters: list[Tensor], whole: bool) -> Tensor:
    """Two sums of the bits. Integers add up alike in any order, and so on any card."""
    total = torch.zeros(2, dtype=torch.int32, device=parameters[0].device)
    for words in _joined([_bits(p.grad, whole) for p in parameters if p.grad is not None]):
        even = len(words) // 2 * 2
        words = words.clone() if words.storage_offset() % 2 else words
        total[0] += words[:even].view(torch.int32).sum(dtype=torch.int32)
        total[1] += words[even:].sum(dtype=torch.int32)
    return total


class LateCheck:
    """Compares the ranks' gradients on their GPUs, and reports a difference once it is known."""

    def __init__(self, ranks: Ranks) -> None:
        self._request = Request("allreduce", "roundel.gradients.digest", ranks, Max)
        self._under_way: collections.deque[tuple[int, Any, Tensor]] = collections.deque()

    def start(self, parameters: list[Tensor], whole: bool, step: int) -> None:
        if place_in(self._request.ranks)[1] == 1:
            return
        digest = _digest(parameters, whole)
        [maxima] = _native.synchronize(start(self._request, [torch.cat([digest, ~digest])], list))
        on_host = maxima.to("cpu", non_blocking=True)
        arrived = torch.cuda.current_stream(maxima.device).record_event()
        self._under_way.append((step, arrived, on_host))

    def report(self) -> None:
        while self._under_way and self._under_way[0][1].query():
            step, _, maxima = self._under_way.popleft()
            if not torch.equal(maxima[:2], ~maxima[2:]):
                raise HorovodInternalError(
                    f"Mismatched gradients: in step {step + 1}, the ranks stepped different "
                    "optimizers, or changed reduced gradients in different ways, so their "
                    "parameters now differ. On GPUs that is found too late to mend: change "
                    "gradients alike on all ranks, or in a hook, before they are reduced"
                )
