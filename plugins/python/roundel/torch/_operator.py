"""All collectives as one PyTorch operator, which gives them gradients and lets them be compiled."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from roundel import _native
from roundel.common._adjoints import backward_of
from roundel.common._lifecycle import rank, size
from roundel.common._ops import Request, Sum, barrier_among
from roundel.common._process_sets import place_in, share_of
from roundel.torch._start import start

is_compiling: Callable[[], bool] = (
    getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling
)
# A fifth of the cost, but false under torch.export's other tracer.
is_dynamo_compiling: Callable[[], bool] = getattr(
    torch.compiler, "is_dynamo_compiling", is_compiling
)

_library = torch.library.Library("roundel", "DEF")
# `rows` gives the lengths of the results where they are known beforehand. `rank` and `size` keep
# the compiler's caches from giving one rank what it compiled for another.
_library.define(
    "collective(Tensor[] tensors, Tensor? splits, SymInt[] rows, str kind, str? name, int[] ranks, "
    "int op, float prescale, float postscale, int compression, int root, int rank, int size) "
    "-> Tensor[]"
)
_operator = torch.ops.roundel.collective.default


def apply(
    request: Request,
    tensors: Sequence[Tensor],
    splits: Tensor | None = None,
    rows: Sequence[int] = (),
) -> list[Tensor]:
    """Gives what `start` does."""
    kind, name, ranks, op, prescale, postscale, compression, root = request
    results: list[Tensor] = _operator(
        list(tensors), splits, list(rows), kind, name, list(ranks),
        op, float(prescale), float(postscale), compression, root, rank(), size(),
    )  # fmt: skip
    return results


def _request_of(kind: str, name: str | None, ranks: list[int], *rest: Any) -> Request:
    return Request(kind, name, tuple(ranks), *rest[:-2])


def _compute(tensors: list[Tensor], splits: Tensor | None, rows: list[int], *fields: Any) -> Any:
    request = _request_of(*fields)
    if request.kind == "barrier":
        barrier_among(request.ranks)
        return [tensors[0].clone()]
    if request.kind == "ungather":
        return _ungather(request, tensors, rows)
    counts = () if splits is None else splits.tolist()
    return _native.synchronize(start(request, tensors, list, counts))


def _ungather(request: Request, tensors: list[Tensor], rows: list[int]) -> list[Tensor]:
    """This rank's rows of the average, for ranks that gave `rows` to an allgather."""
    own = torch.tensor([[_native.rank(), *rows]], device="cpu")
    [table] = _native.synchronize(start(request._replace(kind="allgather"), [own], list))
    firsts = table[table[:, 0] < _native.rank(), 1:].sum(0).tolist()
    means = _native.synchronize(start(request._replace(kind="allreduce"), tensors, list))
    return [m[first : first + n].clone() for m, first, n in zip(means, firsts, rows, strict=True)]


def _describe(tensors: list[Tensor], splits: Tensor | None, rows: list[int], *fields: Any) -> Any:
    """Gives empty results, for the compiler."""
    request = _request_of(*fields)
    members = place_in(request.ranks)[1]
    if request.kind in ("allreduce", "broadcast", "barrier"):
        return [tensor.new_empty(tensor.shape) for tensor in tensors]
    if request.kind == "reducescatter":
        rows = [share_of(tensor.shape[0], request.ranks) for tensor in tensors]
    elif not rows:
        rows = [_unknown_length(request) for _ in tensors]
    results = [t.new_empty((n, *t.shape[1:])) for t, n in zip(tensors, rows, strict=True)]
    if request.kind == "alltoall":
        where = "cpu" if tensors[0].is_cuda else None
        results.append(tensors[0].new_empty(members, dtype=torch.int32, device=where))
    return results


def _unknown_length(request: Request) -> Any:
    if not hasattr(torch.library, "register_fake"):
        raise NotImplementedError(f"compiling {request.kind} needs PyTorch 2.4 or later")
    return torch.library.get_ctx().new_dynamic_size()


class _Differentiable(torch.autograd.Function):
    """The gradients follow Horovod's conventions."""

    @staticmethod
    def forward(ctx: Any, request: Request, splits: Any, rows: Any, *tensors: Tensor) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            results = apply(request, tensors, splits, rows)
        ctx.request, ctx.shapes = request, [tensor.shape for tensor in tensors]
        ctx.save_for_backward(*results[len(tensors) :])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        wanted = [index for index, needed in enumerate(ctx.needs_input_grad[3:]) if needed]
        shapes = [ctx.shapes[index] for index in wanted]
        rows = [shape[0] if shape else 1 for shape in shapes]
        pulled = _pull(ctx.request, [gradients[i] for i in wanted], rows, *ctx.saved_tensors)
        by_index = {
            i: g.reshape(shape) for i, g, shape in zip(wanted, pulled, shapes, strict=False)
        }
        return None, None, None, *(by_index.get(index) for index in range(len(ctx.shapes)))


def _pull(
    forward: Request, gradients: list[Tensor], rows: list[int], received: Tensor | None = None
) -> list[Tensor]:
    request = backward_of(forward)
    if forward.kind == "allreduce":
        return apply(request, gradients)
    if forward.kind == "alltoall":
        return apply(request, gradients, received, rows)
    if forward.kind == "allgather":
        return apply(request._replace(kind="ungather"), gradients, None, rows)
    if forward.kind == "broadcast":
        means = apply(request, gradients)
        # Not new zeros: every rank's graph must keep the allreduce.
        keep = torch.full((), _native.rank() == forward.root, device=means[0].device)
        return [torch.where(keep, mean, 0) for mean in means]
    members = place_in(forward.ranks)[1]
    scale = forward.prescale * forward.postscale * (members if forward.op == Sum else 1)
    if forward.kind == "ungather":
        scale /= members
    return apply(request, [gradient * scale for gradient in gradients], None, rows)


def _with_autograd(tensors: list[Tensor], splits: Any, rows: Any, *fields: Any) -> Any:
    return list(_Differentiable.apply(_request_of(*fields), splits, rows, *tensors))


def _keep_calls_in_order() -> None:
    """Otherwise the compiler may drop, merge or reorder them, and not alike on all ranks."""
    try:
        from torch._higher_order_ops import effects
    except ImportError:
        # Before PyTorch 2.3. A backward pass then repeats its forward's calls, on all ranks alike.
        torch.fx.node._side_effectful_functions.add(_operator)
    else:
        kinds = getattr(effects, "EffectType", None) or effects._EffectType
        effects._register_effectful_op(_operator, kinds.ORDERED)


_library.impl("collective", _compute, "CPU")
_library.impl("collective", _compute, "CUDA")
_library.impl("collective", _with_autograd, "Autograd")
if hasattr(torch.library, "register_fake"):
    torch.library.register_fake("roundel::collective", _describe, lib=_library)
else:
    _library.impl("collective", _describe, "Meta")
_keep_calls_in_order()
