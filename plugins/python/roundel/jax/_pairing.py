"""Checks that the ranks are in the backward of the same call.

JAX drops the backward of a call whose result is unused, and traces an inner function once for all
its calls. So the calls are counted as they run, and not as they are traced.
"""

import collections
import contextlib
import functools

import jax
import jax.numpy as jnp

from roundel.common._ops import Max, Request
from roundel.common._process_sets import Ranks
from roundel.jax._order import at_once, is_staging
from roundel.jax._primitives import CollectiveCall, count_step, new_counter, refuse_if, run

_MISPAIRED = (
    "Mismatched backward passes. All ranks' losses must use the results of the same calls: add "
    "0 * result.sum() for one that a rank does not need. The ranks are at different calls of:"
)

_counters: dict[Ranks, int] = collections.defaultdict(new_counter)
# Compiled even outside jit, so that it runs in order with the computations that JAX has queued.
_count = jax.jit(count_step, static_argnums=0)


def count_call(ranks: Ranks) -> jax.Array:
    """Counts a call that is being differentiated, and returns its number."""
    with jax.disable_jit(False):
        number: jax.Array = _count(_counters[ranks])
    return number


@functools.partial(jax.jit, static_argnums=0)
def _compare(forward: Request, number: jax.Array) -> None:
    # Ranks agree on how long ago the call was, even if a join has left their counts different.
    age = count_call(forward.ranks) - number
    request = Request("allreduce", f"{forward.name}.gradient", forward.ranks, Max)
    [extremes] = run(CollectiveCall(request), [jnp.stack([age, -age])])
    refuse_if(extremes.sum(keepdims=True) != 0, _MISPAIRED, [forward.kind])


def require_same_call(forward: Request, number: jax.Array) -> None:
    """Fails unless all ranks are in the backward of one call. `number` is from `count_call`."""
    with contextlib.nullcontext() if is_staging() else at_once(), jax.disable_jit(False):
        _compare(forward, number)
