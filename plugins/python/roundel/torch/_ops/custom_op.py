"""All collectives as one PyTorch operator, which gives them gradients and lets them be compiled."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from roundel import _native
from roundel.common._gradients.adjoints import needs_inputs, pull_back, weigh
from roundel.common._lifecycle import rank, size
from roundel.common._lists import at
from roundel.common._ops import Request, barrier_among
from roundel.common._process_sets import Ranks, place_in, share_of
from roundel.common.exceptions import HorovodInternalError
from roundel.torch._compat import (
    HAS_FAKE_KERNELS,
    NO_CUDA_GRAPH,
    below_autograd,
    keep_calls_in_order,
    keep_out_of_cuda_graphs,
)
from roundel.torch._ops import user_reductions
from roundel.torch._ops.submit import count_call, start

_MISPAIRED = (
    "\nThe last tensor is empty, and its shape says which call this is the backward of. All ranks' "
    "losses must use the results of the same calls: add 0 * result.sum() for one that a rank "
    "does not need."
)

_library = torch.library.Library("roundel", "DEF")
# `rows` holds the first dimensions of the results, if they are known beforehand. `rank` and `size`
# keep the compiler's cache from giving one rank the code of another. The last result is the call's
# number, which its backward passes as `origin`.
_library.define(
    "collective(Tensor[] tensors, Tensor? splits, SymInt[] rows, Tensor? origin, str kind, "
    "str? name, int[] ranks, int op, float prescale, float postscale, int compression, int root, "
    "int rank, int size) -> Tensor[]",
    **NO_CUDA_GRAPH,
)
_operator = torch.ops.roundel.collective.default


def _call(
    request: Request,
    tensors: Sequence[Tensor],
    splits: Tensor | None,
    rows: Sequence[int],
    origin: Tensor | None,
) -> list[Tensor]:
    kind, name, ranks, op, prescale, postscale, compression, root = request
    results: list[Tensor] = _operator(
        list(tensors), splits, list(rows), origin, kind, name, list(ranks),
        op, float(prescale), float(postscale), compression, root, rank(), size(),
    )  # fmt: skip
    return results


def apply(
    request: Request,
    tensors: Sequence[Tensor],
    splits: Tensor | None = None,
    rows: Sequence[int] = (),
    origin: Tensor | None = None,
) -> list[Tensor]:
    """Calls the operator, and returns the same results as `submit.start`."""
    return _call(request, tensors, splits, rows, origin)[:-1]


def _request_of(kind: str, name: str | None, ranks: list[int], *rest: Any) -> Request:
    return Request(kind, name, tuple(ranks), *rest[:-2])


def _compute(
    tensors: list[Tensor], splits: Tensor | None, rows: list[int], origin: Tensor | None, *rest: Any
) -> list[Tensor]:
    request = _request_of(*rest)
    number = count_call(request.name, request.ranks, 0 if request.kind == "barrier" else 1)
    counts = () if splits is None else splits.tolist()
    if request.kind == "barrier":
        barrier_among(request.ranks)
        results = [tensors[0].clone()]
    elif origin is None:
        user_reductions.note(request.kind, request.name, tensors)
        results = _run(request, tensors, counts)
    else:
        # Ranks agree on how many calls ago the forward was, even if their totals differ.
        tag = tensors[0].new_empty((0, abs(number - int(origin))))
        results = _run_backward(request, tensors, counts, rows, tag)
    return [*results, torch.tensor(number, device="cpu")]


def _run(request: Request, tensors: list[Tensor], counts: Sequence[int] = ()) -> list[Tensor]:
    results: list[Tensor] = _native.synchronize(start(request, tensors, list, counts))
    return results


def _run_backward(
    request: Request, tensors: list[Tensor], counts: Sequence[int], rows: list[int], tag: Tensor
) -> list[Tensor]:
    try:
        if request.kind == "ungather":
            return _ungather(request, tensors, rows, tag)
        if request.kind != "alltoall":
            return _run(request, [*tensors, tag])[:-1]
        # An alltoall takes only one tensor, so the tag travels separately.
        _run(Request("allreduce", request.name, request.ranks), [tag])
        return _run(request, tensors, counts)
    except HorovodInternalError as error:
        if not str(error).startswith("Mismatched"):
            raise
        raise HorovodInternalError(f"{error}{_MISPAIRED}") from None


def _ungather(
    request: Request, tensors: list[Tensor], rows: list[int], tag: Tensor
) -> list[Tensor]:
    """The backward of an allgather: sums over the ranks, and keeps the rows that this one gave."""
    *sums, _ = _run(request._replace(kind="allreduce"), [*tensors, tag])
    own = torch.tensor([[_native.rank(), *rows]], device="cpu")
    [table] = _run(request._replace(kind="allgather"), [own])
    firsts = table[table[:, 0] < _native.rank(), 1:].sum(0).tolist()
    return [s[first : first + n].clone() for s, first, n in zip(sums, firsts, rows, strict=True)]


def _describe(
    tensors: list[Tensor], splits: Tensor | None, rows: list[int], origin: Tensor | None, *rest: Any
) -> list[Tensor]:
    """The fake kernel: returns tensors of the right shapes, for the compiler."""
    keep_out_of_cuda_graphs(_operator)  # Not earlier, since importing Inductor is slow.
    request, where = _request_of(*rest), "cpu" if tensors[0].is_cuda else None
    number = tensors[0].new_empty((), dtype=torch.int64, device=where)
    if request.kind in ("allreduce", "broadcast", "barrier"):
        return [*(tensor.new_empty(tensor.shape) for tensor in tensors), number]
    if request.kind == "reducescatter":
        rows = [share_of(tensor.shape[0], request.ranks) for tensor in tensors]
    elif not rows:
        rows = [_unknown_length(request) for _ in tensors]
    results = [t.new_empty((n, *t.shape[1:])) for t, n in zip(tensors, rows, strict=True)]
    if request.kind == "alltoall":
        members = place_in(request.ranks)[1]
        results.append(tensors[0].new_empty(members, dtype=torch.int32, device=where))
    return [*results, number]


def _unknown_length(request: Request) -> Any:
    if not HAS_FAKE_KERNELS:
        raise NotImplementedError(f"compiling {request.kind} needs PyTorch 2.4 or later")
    return torch.library.get_ctx().new_dynamic_size()


class _Backward:
    """The backward of one call, whose inputs had these numbers of `rows`."""

    def __init__(
        self, ranks: Ranks, rows: list[int], received: Tensor | None, origin: Tensor
    ) -> None:
        self._ranks, self._rows, self._received, self._origin = ranks, rows, received, origin

    def run(self, request: Request, arrays: Sequence[Tensor]) -> list[Tensor]:
        return apply(request, arrays, self._received, self._rows, self._origin)[: len(arrays)]

    def own_rows(self, request: Request, arrays: Sequence[Tensor]) -> list[Tensor]:
        return self.run(request._replace(kind="ungather"), arrays)

    def keep_on_root(self, array: Tensor, root: int) -> Tensor:
        # Returning new zeros would let the compiler drop the allreduce on this rank.
        return torch.where(torch.full((), _native.rank() == root, device=array.device), array, 0)

    def member_count(self, like: Tensor) -> int:
        return place_in(self._ranks)[1]

    def equal(self, array: Tensor, other: Tensor | int) -> Tensor:
        return (array == other).to(array.dtype)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        request: Request,
        splits: Tensor | None,
        rows: list[int],
        origin: Tensor | None,
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        with below_autograd():
            results = _call(request, tensors, splits, rows, origin)
        # "ungather" keeps some rows of a sum, so it has the gradient of a reducescatter.
        ctx.request = (
            request._replace(kind="reducescatter") if request.kind == "ungather" else request
        )
        ctx.shapes = [tensor.shape for tensor in tensors]
        # save_for_backward would free these after one backward pass, but each result may have a
        # backward pass of its own.
        ctx.received = results[-2].detach() if request.kind == "alltoall" else None
        ctx.number = results[-1].detach()
        if needs_inputs(request):
            ctx.save_for_backward(*tensors)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        wanted = [index for index, needed in enumerate(ctx.needs_input_grad[4:]) if needed]
        shapes = at(wanted, ctx.shapes)
        rows = [shape[0] if shape else 1 for shape in shapes]
        backward = _Backward(ctx.request.ranks, rows, ctx.received, ctx.number)
        pulled = pull_back(backward, ctx.request, at(wanted, gradients))
        if needs_inputs(ctx.request):
            pulled = weigh(backward, ctx.request, pulled, at(wanted, ctx.saved_tensors))
        by_index = {i: g.reshape(shape) for i, g, shape in zip(wanted, pulled, shapes, strict=True)}
        return None, None, None, None, *(by_index.get(index) for index in range(len(ctx.shapes)))


def _with_autograd(
    tensors: list[Tensor], splits: Tensor | None, rows: list[int], origin: Tensor | None, *rest: Any
) -> list[Tensor]:
    return list(_Differentiable.apply(_request_of(*rest), splits, rows, origin, *tensors))


_library.impl("collective", _compute, "CPU")
_library.impl("collective", _compute, "CUDA")
_library.impl("collective", _with_autograd, "Autograd")
if HAS_FAKE_KERNELS:
    torch.library.register_fake("roundel::collective", _describe, lib=_library)
else:
    _library.impl("collective", _describe, "Meta")
keep_calls_in_order(_operator)
