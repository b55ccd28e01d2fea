"""The gradients of the collectives."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from roundel import _native
from roundel.common._gradients.adjoints import needs_inputs, pull_back, weigh
from roundel.common._lists import at
from roundel.common._ops import Request
from roundel.common._process_sets import place_in
from roundel.jax._pairing import count_call, require_same_call
from roundel.jax._primitives import UNNAMED, CollectiveCall, run

_Saved = tuple[jax.Array, list[jax.Array]]
"""A call's number, and its inputs if its gradient needs them."""


def _exchange_rows(call: CollectiveCall, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Runs an alltoall. The engine's takes one tensor, so several are joined as bytes."""
    if len(arrays) == 1:
        return run(call, arrays)
    flat = [a.reshape(len(a), math.prod(a.shape[1:])).view(jnp.uint8) for a in arrays]
    [table] = run(call._replace(rows=(sum(call.received_splits),)), [jnp.concatenate(flat, 1)])
    parts = jax.lax.split(table, [part.shape[1] for part in flat], 1)
    pairs = zip(parts, arrays, strict=True)
    return [part.view(a.dtype).reshape(len(table), *a.shape[1:]) for part, a in pairs]


class _Backward:
    """The backward of one call, whose inputs had these numbers of `rows`."""

    def __init__(self, call: CollectiveCall, rows: list[int]) -> None:
        self._call, self._rows = call, tuple(rows)

    def run(self, request: Request, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        rows = self._rows if request.kind in ("allgather", "alltoall") else None
        back = CollectiveCall(request, rows, self._call.received_splits, self._call.splits)
        return differentiable(back, arrays)

    def own_rows(self, request: Request, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        sums = self.run(request, arrays)
        position, members = place_in(request.ranks)
        gather = CollectiveCall(Request("allgather", request.name, request.ranks), (members,))
        [table] = run(gather, [jnp.array([self._rows], jnp.int32)])
        return list(map(jax.lax.dynamic_slice_in_dim, sums, table[:position].sum(0), self._rows))

    def keep_on_root(self, array: jax.Array, root: int) -> jax.Array:
        return array if _native.rank() == root else jnp.zeros_like(array)

    def member_count(self, like: jax.Array) -> int:
        return place_in(self._call.request.ranks)[1]

    def equal(self, array: jax.Array, other: jax.Array | int) -> jax.Array:
        return (array == other).astype(array.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _with_gradient(
    call: CollectiveCall, _rows: tuple[int, ...], arrays: list[jax.Array]
) -> list[jax.Array]:
    return (_exchange_rows if call.request.kind == "alltoall" else run)(call, arrays)


def _forward(
    call: CollectiveCall, rows: tuple[int, ...], arrays: list[jax.Array]
) -> tuple[list[jax.Array], _Saved]:
    inputs = arrays if needs_inputs(call.request) else []
    return _with_gradient(call, rows, arrays), (count_call(call.request.ranks), inputs)


def _backward(
    call: CollectiveCall, rows: tuple[int, ...], saved: _Saved, gradients: list[jax.Array]
) -> tuple[list[jax.Array | None]]:
    number, inputs = saved
    wanted = [i for i, g in enumerate(gradients) if jnp.issubdtype(g.dtype, jnp.inexact)]
    if not wanted:
        return ([None] * len(gradients),)
    backward = _Backward(call, at(wanted, rows))
    forward = call.request._replace(name=call.request.name or UNNAMED)
    require_same_call(forward, number)
    pulled = pull_back(backward, forward, at(wanted, gradients))
    if needs_inputs(forward):
        pulled = weigh(backward, forward, pulled, at(wanted, inputs))
    by_index = dict(zip(wanted, pulled, strict=True))
    return ([by_index.get(index) for index in range(len(gradients))],)


_with_gradient.defvjp(_forward, _backward)


def differentiable(call: CollectiveCall, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    rows = tuple(array.shape[0] if array.ndim else 1 for array in arrays)
    return list(_with_gradient(call, rows, list(arrays)))
