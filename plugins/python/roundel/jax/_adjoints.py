"""The gradients of the collectives, by Horovod's conventions."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from roundel import _native
from roundel.common._adjoints import backward_of
from roundel.common._lists import at
from roundel.common._ops import Request, Sum
from roundel.common._process_sets import place_in
from roundel.jax._primitives import UNNAMED, Call, run


def _exchange_rows(call: Call, arrays: Sequence[Any]) -> list[Any]:
    """The engine's alltoall takes one tensor, so several travel side by side, as bytes."""
    if len(arrays) == 1:
        return run(call, arrays)
    flat = [a.reshape(len(a), math.prod(a.shape[1:])).view(jnp.uint8) for a in arrays]
    [table] = run(call._replace(rows=(sum(call.received_splits),)), [jnp.concatenate(flat, 1)])
    parts = jax.lax.split(table, [part.shape[1] for part in flat], 1)
    pairs = zip(parts, arrays, strict=True)
    return [part.view(a.dtype).reshape(len(table), *a.shape[1:]) for part, a in pairs]


def _own_rows(request: Request, means: list[Any], rows: list[int]) -> list[Any]:
    """This rank's part of what an allgather of so many rows gave."""
    position, members = place_in(request.ranks)
    gather = Call(Request("allgather", request.name, request.ranks), (members,))
    [table] = run(gather, [jnp.array([rows], jnp.int32)])
    firsts = table[:position].sum(0)
    return list(map(jax.lax.dynamic_slice_in_dim, means, firsts, rows))


def _pull(call: Call, gradients: list[Any], rows: list[int]) -> list[Any]:
    """`rows` are those of the inputs."""
    forward = call.request
    request = backward_of(forward._replace(name=forward.name or UNNAMED))
    if forward.kind == "allreduce":
        return differentiable(call._replace(request=request), gradients)
    if forward.kind == "alltoall":
        back = Call(request, tuple(rows), call.received_splits, call.splits)
        return differentiable(back, gradients)
    if forward.kind == "reducescatter":
        members = place_in(forward.ranks)[1] if forward.op == Sum else 1
        scaled = [g * (forward.prescale * forward.postscale * members) for g in gradients]
        return differentiable(Call(request, tuple(rows)), scaled)
    means = differentiable(Call(request), gradients)
    if forward.kind == "allgather":
        return _own_rows(request, means, rows)
    return means if _native.rank() == forward.root else list(map(jnp.zeros_like, means))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _with_gradient(call: Call, _rows: tuple[int, ...], arrays: list[Any]) -> list[Any]:
    return (_exchange_rows if call.request.kind == "alltoall" else run)(call, arrays)


def _forward(call: Call, rows: tuple[int, ...], arrays: list[Any]) -> tuple[list[Any], None]:
    return _with_gradient(call, rows, arrays), None


def _backward(call: Call, rows: tuple[int, ...], _: None, gradients: list[Any]) -> tuple[list[Any]]:
    wanted = [i for i, g in enumerate(gradients) if jnp.issubdtype(g.dtype, jnp.inexact)]
    pulled = _pull(call, at(wanted, gradients), at(wanted, rows)) if wanted else []
    by_index = dict(zip(wanted, pulled, strict=True))
    return ([by_index.get(index) for index in range(len(gradients))],)


_with_gradient.defvjp(_forward, _backward)


def differentiable(call: Call, arrays: Sequence[Any]) -> list[Any]:
    rows = tuple(array.shape[0] if array.ndim else 1 for array in arrays)
    return list(_with_gradient(call, rows, list(arrays)))
