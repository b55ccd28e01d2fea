"""The gradients of the collectives."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from roundel import _native
from roundel.common._adjoints import MISPAIRED, needs_inputs, pull_back, weigh
from roundel.common._lists import at
from roundel.common._ops import Request
from roundel.common._process_sets import place_in
from roundel.jax._order import place_in_trace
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


class _Backward:
    """Of one call, whose inputs had `rows`, and which had that `place` in its trace."""

    def __init__(self, call: Call, rows: list[int], place: int) -> None:
        self._call, self._rows = call, rows
        self._tag = np.zeros((0, place), np.float32)

    def run(self, request: Request, arrays: Sequence[Any]) -> list[Any]:
        if request.kind == "alltoall":  # It takes one tensor.
            self.run(Request("allreduce", request.name, request.ranks), [])
            back = Call(request, tuple(self._rows), self._call.received_splits, self._call.splits)
            return differentiable(back, arrays)
        rows = (*self._rows, 0) if request.kind == "allgather" else None
        return differentiable(Call(request, rows, advice=MISPAIRED), [*arrays, self._tag])[:-1]

    def own_rows(self, request: Request, arrays: Sequence[Any]) -> list[Any]:
        sums = self.run(request, arrays)
        position, members = place_in(request.ranks)
        gather = Call(Request("allgather", request.name, request.ranks), (members,))
        [table] = run(gather, [jnp.array([self._rows], jnp.int32)])
        return list(map(jax.lax.dynamic_slice_in_dim, sums, table[:position].sum(0), self._rows))

    def keep_on_root(self, array: Any, root: int) -> Any:
        return array if _native.rank() == root else jnp.zeros_like(array)

    def member_count(self, like: Any) -> int:
        return place_in(self._call.request.ranks)[1]

    def equal(self, array: Any, other: Any) -> Any:
        return (array == other).astype(array.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _with_gradient(call: Call, _rows: tuple[int, ...], _place: int, arrays: list[Any]) -> list[Any]:
    return (_exchange_rows if call.request.kind == "alltoall" else run)(call, arrays)


def _forward(
    call: Call, rows: tuple[int, ...], place: int, arrays: list[Any]
) -> tuple[list[Any], list[Any]]:
    return _with_gradient(call, rows, place, arrays), arrays if needs_inputs(call.request) else []


def _backward(
    call: Call, rows: tuple[int, ...], place: int, inputs: list[Any], gradients: list[Any]
) -> tuple[list[Any]]:
    wanted = [i for i, g in enumerate(gradients) if jnp.issubdtype(g.dtype, jnp.inexact)]
    if not wanted:
        return ([None] * len(gradients),)
    backward = _Backward(call, at(wanted, rows), place)
    forward = call.request._replace(name=call.request.name or UNNAMED)
    pulled = pull_back(backward, forward, at(wanted, gradients))
    if needs_inputs(forward):
        pulled = weigh(backward, forward, pulled, at(wanted, inputs))
    by_index = dict(zip(wanted, pulled, strict=True))
    return ([by_index.get(index) for index in range(len(gradients))],)


_with_gradient.defvjp(_forward, _backward)


def differentiable(call: Call, arrays: Sequence[Any]) -> list[Any]:
    rows = tuple(array.shape[0] if array.ndim else 1 for array in arrays)
    return list(_with_gradient(call, rows, place_in_trace(call.request.ranks), list(arrays)))
