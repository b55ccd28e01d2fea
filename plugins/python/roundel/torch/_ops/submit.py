"""Starts a collective on tensors of any dtype and layout."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from roundel.common._ops import REDUCTIONS, Request, submit
from roundel.common._process_sets import Ranks, share_of
from roundel.common._types import Capsule
from roundel.torch._ops import user_reductions
from roundel.torch._ops.cuda import keep_for_current_stream
from roundel.torch._ops.dlpack import from_dlpack, to_dlpack
from roundel.torch._ops.tensors import as_plain, from_plain, overlaps_itself, with_layouts_of

Splits = Tensor | Sequence[int] | None
Deliver = Callable[[list[Any]], object]
"""Turns the results into what `synchronize` returns."""


@functools.lru_cache(maxsize=4096)
def _counter(name: str, ranks: Ranks) -> list[int]:
    return [0]


def count_call(name: str | None, ranks: Ranks, step: int = 1) -> int:
    """Counts the calls of this name and of its gradients, and returns the count."""
    counter = _counter(str(name).partition(".gradient")[0] if name else "None", ranks)
    counter[0] += step
    return counter[0]


def _imported(output: Tensor | Capsule) -> Tensor:
    return output if isinstance(output, Tensor) else from_dlpack(output)


def start(
    request: Request,
    tensors: Sequence[Tensor],
    deliver: Deliver,
    splits: Sequence[int] = (),
    keeps_layouts: bool = False,
) -> int:
    """Starts the collective, and returns its handle.

    The results are new tensors. They are contiguous, or with `keeps_layouts` in the memory order of
    their inputs. An alltoall's second result is the received splits.
    """
    reduces = request.kind in REDUCTIONS
    sources = [as_plain(tensor, request.name, reduces) for tensor in tensors]
    dtypes = [tensor.dtype for tensor in tensors]

    def finish(results: list[Tensor]) -> object:
        keep_for_current_stream(results)
        typed = [from_plain(r, dtype, reduces) for r, dtype in zip(results, dtypes, strict=False)]
        typed += results[len(typed) :]
        return deliver(with_layouts_of(tensors, typed) if keeps_layouts else typed)

    def adopt(outputs: list[Any]) -> object:
        received = [
            torch.tensor(s, dtype=torch.int32, device="cpu") for s in outputs[len(dtypes) :]
        ]
        return finish([_imported(output) for output in outputs[: len(dtypes)]] + received)

    inputs = [to_dlpack(source) for source in sources]
    if request.kind in ("allreduce", "broadcast"):
        outputs = [torch.empty_like(s, memory_format=torch.contiguous_format) for s in sources]
    elif request.kind == "reducescatter" and all(s.is_cuda and s.dim() for s in sources):
        outputs = [s.new_empty((share_of(len(s), request.ranks), *s.shape[1:])) for s in sources]
    else:
        return submit(request, inputs, None, None, adopt, splits)
    return submit(request, inputs, [to_dlpack(output) for output in outputs], outputs, finish)


def start_eager(
    request: Request, tensors: Sequence[Tensor], deliver: Deliver, splits: Splits = None
) -> int:
    """Like `start`, for a user's call that neither autograd nor the compiler sees."""
    counts: Any = () if splits is None else splits.tolist() if hasattr(splits, "tolist") else splits
    if splits is not None and counts in ([], ()):
        raise ValueError("splits is empty, but needs a number for each rank")
    user_reductions.note(request.kind, request.name, tensors)
    # Another rank may send this call through autograd, and count it.
    count_call(request.name, request.ranks)
    return start(request, tensors, deliver, counts, keeps_layouts=True)


def start_into(
    request: Request,
    tensors: Sequence[Tensor],
    targets: Sequence[Tensor],
    deliver: Deliver,
    splits: Sequence[int] = (),
) -> int:
    """Like `start`, but writes the results to `targets`, which may be `tensors` itself.

    An alltoall's received splits are delivered as a list.
    """
    reduces = request.kind in REDUCTIONS
    outputs = [as_plain(target, request.name, reduces) for target in targets]
    copies = [(t, output) for t, output in zip(targets, outputs, strict=True) if t is not output]
    if any(overlaps_itself(target) for target, _ in copies):
        raise ValueError("an expanded tensor cannot be written in place: clone it first")

    def finish(results: list[object]) -> object:
        for target, output in copies:
            keep_for_current_stream([output])
            target.detach().copy_(from_plain(output, target.dtype, reduces))
        return deliver([*targets, *results[len(targets) :]])

    capsules = [to_dlpack(output) for output in outputs]
    if tensors is targets:
        return submit(request, capsules, None, (), finish)
    inputs = [to_dlpack(as_plain(tensor, request.name, reduces)) for tensor in tensors]
    return submit(request, inputs, capsules, None, finish, splits)
