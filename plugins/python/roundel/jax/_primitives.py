"""JAX primitives that call Roundel's XLA handlers."""

import ctypes
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from roundel.common._ops import Adasum, Request
from roundel.common._plugins import xla_handlers
from roundel.common._plugins.encoding import encode
from roundel.common._types import Function
from roundel.jax._compat import batch_axis_first, batching_rules, ordered_call
from roundel.jax._order import at_once
from roundel.jax._overlap import buckets_for, reduce_in_buckets

# JAX runs computations asynchronously. So unnamed collectives get this name, and cannot pair with
# the unnamed operations that the program starts meanwhile.
UNNAMED = "roundel.jax"

_counters = itertools.count()
_DEVICE_TYPES = {"cpu": 1, "CUDA": 2}
_ADVICE_ON_ROWS = {
    "allgather": "\nUnder jit, ranks with different numbers of rows must state the sum: rows=",
    "alltoall": "\nUnder jit, state how many rows come from each rank: received_splits=",
}


class CollectiveCall(NamedTuple):
    request: Request
    rows: tuple[int, ...] | None = None
    """The first dimension of each result. None if the results have the shapes of the inputs."""
    splits: tuple[int, ...] = ()
    received_splits: tuple[int, ...] = ()
    advice: str = ""
    overlaps: bool = False
    """Whether a GPU may reduce the arrays in buckets, while the computation goes on."""


def _results(*inputs: jax.core.ShapedArray, call: CollectiveCall) -> list[jax.core.ShapedArray]:
    if call.rows is None:
        return list(inputs)
    pairs = zip(inputs, call.rows, strict=True)
    return [jax.core.ShapedArray((rows, *a.shape[1:]), a.dtype) for a, rows in pairs]


def _attributes(call: CollectiveCall) -> dict[str, str]:
    request = encode(
        call.request._replace(name=call.request.name or UNNAMED),
        splits=call.splits,
        received_splits=call.received_splits,
        advice=call.advice,
        advice_on_rows=_ADVICE_ON_ROWS.get(call.request.kind, ""),
    )
    return {"request": request}


def _in_buckets(*inputs: jax.core.ShapedArray, call: CollectiveCall) -> Function | None:
    if call.overlaps and (buckets := buckets_for(inputs)):
        return functools.partial(reduce_in_buckets, call.request, call.advice, buckets)
    return None


_collective = ordered_call(
    xla_handlers.COLLECTIVE, _results, _attributes, lambda call: call.rows is None, _in_buckets
)
_refusal = ordered_call(
    xla_handlers.REFUSAL, lambda *_, **__: [], xla_handlers.refusal, lambda **_: False
)
_count = ordered_call(
    xla_handlers.COUNT,
    lambda **_: [jax.core.ShapedArray((), jnp.int32)],
    lambda number: {"counter": str(number)},
    lambda **_: False,
)

for _target in xla_handlers.TARGETS:
    for _platform, _device_type in _DEVICE_TYPES.items():
        _handler = xla_handlers.library().roundel_xla_handler(_target.encode(), _device_type)
        jax.ffi.register_ffi_target(_target, jax.ffi.pycapsule(_handler), _platform)


@functools.cache
def _require_handlers() -> None:
    """Checks that XLA has accepted the handlers, since it may reject one silently.

    This starts JAX's back end, so it is not done on import.
    """
    probe = jax.jit(lambda: _refusal.bind(jnp.ones(1, bool), message="", labels=()))
    try:
        probe.lower().compile()
    except Exception as error:
        raise RuntimeError(
            f"JAX {jax.__version__} on {jax.default_backend()} does not take Roundel's handlers, "
            "which are for CPUs and CUDA. If this JAX is newer than Roundel, build Roundel again"
        ) from error


def run(call: CollectiveCall, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    _require_handlers()
    return list(_collective.bind(*arrays, call=call))


def new_counter() -> int:
    counter(number := next(_counters)).value = 0
    return number


def counter(number: int) -> ctypes.c_int32:
    """Returns the counter's memory. Read or set it only while no computation is using it."""
    own: ctypes.c_int32 = xla_handlers.library().roundel_xla_counter(number).contents
    return own


def count_step(number: int) -> jax.Array:
    """Adds 1 to the counter each time that it runs, and returns the new value."""
    _require_handlers()
    return _count.bind(number=number)[0]


@_count.def_impl
def _count_now(number: int) -> list[jax.Array]:
    counter(number).value += 1
    return [jnp.int32(counter(number).value)]


@jax.custom_batching.custom_vmap
def in_any_of_batch(flags: jax.Array) -> jax.Array:
    """Under vmap, reduces the batch with `any`: a cond on a batch would run both branches."""
    return flags


in_any_of_batch.def_vmap(lambda _size, _is_batched, flags: (in_any_of_batch(flags.any(0)), False))


def refuse_if(wrong: jax.Array, message: str, labels: Sequence[str]) -> None:
    """Fails the computation, and lists the labels for which `wrong` is true."""
    refuse = functools.partial(_refusal.bind, message=message, labels=tuple(labels))
    wrong = in_any_of_batch(wrong)
    jax.lax.cond(wrong.any(), refuse, lambda _: [], wrong)


_compiled = jax.jit(_collective.bind, static_argnames="call")


@_collective.def_impl
def _run_now(*arrays: jax.Array, call: CollectiveCall) -> list[jax.Array]:
    with at_once(), jax.disable_jit(False):
        return _compiled(*arrays, call=call)


def _run_batched(
    arrays: Sequence[jax.Array], axes: Sequence[int | None], call: CollectiveCall
) -> tuple[list[jax.Array], Sequence[int | None]]:
    """The rule for vmap: moves the batch to an axis that the collective does not change."""
    # Adasum weighs whole tensors, so each item of the batch needs its own call.
    if call.request.op == Adasum:
        size = next(a.shape[axis] for a, axis in zip(arrays, axes, strict=True) if axis is not None)
        stacks = [batch_axis_first(*pair, size) for pair in zip(arrays, axes, strict=True)]
        return jax.lax.map(functools.partial(run, call), stacks), [0] * len(arrays)
    place = 0 if call.rows is None else 1
    moved = [
        array if axis is None else jnp.moveaxis(array, axis, place)
        for array, axis in zip(arrays, axes, strict=True)
    ]
    return run(call, moved), [None if axis is None else place for axis in axes]


batching_rules[_collective] = _run_batched
