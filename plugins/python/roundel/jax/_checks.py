"""The guard's comparisons, as parts of a computation."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp

from roundel import _native
from roundel.common._compression import Unchanged
from roundel.common._lifecycle import settings
from roundel.common._mirroring import hyperparameters
from roundel.common._mirroring.guard import LONGEST_INTERVAL
from roundel.common._mirroring.verification import DRIFTED
from roundel.common._ops import Max, Min, Request, Sum
from roundel.common._process_sets import Ranks, place_in
from roundel.jax._collectives import reduce_tree
from roundel.jax._order import is_staging
from roundel.jax._primitives import in_any_of_batch, refuse_if

Array: TypeAlias = jax.Array

_NAME = "roundel.guard"
_LARGEST_WHOLE = 4096
_DRIFT_CAUSES = (
    "Probably the ranks have started from different weights, rates or optimizer states, or some "
    "have changed theirs since: call mirror() after building or loading the model. These differ:"
)


def _reduce(op: int, tree: object, ranks: Ranks) -> Array:
    return reduce_tree(Request("allreduce", _NAME, ranks, op), tree, Unchanged)


def run_if(condition: Array, action: Callable[[], object]) -> Array:
    """Runs the action if the condition holds. Returns True, on which later ops can depend."""

    def run() -> Array:
        action()
        return jnp.array(True)

    if isinstance(condition, jax.core.Tracer):
        is_wanted = in_any_of_batch(condition)
        # XLA would see through a constant.
        return jax.lax.cond(is_wanted, run, lambda: jnp.array(False)) == is_wanted
    return run() if condition else jnp.array(True)


def condensed(leaf: Array) -> Array:
    """Under jit, replaces a large leaf by a weighted sum of its rows.

    XLA would otherwise keep room for whole copies in every step, and not only in those that check.
    """
    if leaf.ndim < 2 or leaf.size <= _LARGEST_WHOLE or not is_staging():
        return leaf
    rows = leaf.reshape(-1, leaf.shape[-1])
    noise = jnp.arange(len(rows), dtype=jnp.uint32) * jnp.uint32(0x9E3779B9)
    noise = (noise ^ (noise >> 15)) * jnp.uint32(0x85EBCA6B)
    weights = (0.5 + (noise >> 16) / 2**16) * jnp.where(noise & 256, 1, -1)
    return jnp.dot(weights.astype(leaf.dtype), rows, precision="highest")


def is_due(step: Array) -> Array:
    """The same schedule as `common._mirroring.guard.is_due`, for a traced step."""
    due = (step & (step - 1) == 0) | (step % LONGEST_INTERVAL == 0)
    return due | (step % settings.verify_every == 0) if settings.verify_every else due


def digest_bits_of(numbers: Sequence[Array]) -> Array:
    """Hashes the numbers, and returns the hash's bits and their complements.

    Reducing the result shows whether the ranks' numbers differ.
    """
    words = jax.lax.bitcast_convert_type(jnp.array(numbers, jnp.float32), jnp.uint32)
    # Each weight is odd, so changing any one number changes the sum.
    weights = (2 * jnp.arange(len(numbers), dtype=jnp.uint32) + 1) * jnp.uint32(0x01000193)
    digest = ((words ^ (words >> 16)) * weights).sum(dtype=jnp.uint32)
    return bits_and_opposites(digest, 32)


def bits_and_opposites(words: Array, count: int) -> Array:
    """Returns the lowest `count` bits of each uint32, stacked with their complements.

    The bits lie along a new last axis.
    """
    bits = (words[..., None] >> jnp.arange(count, dtype=jnp.uint32)) & 1
    return jnp.stack([bits, 1 - bits]).astype(jnp.float32)


def ranks_differ(digest_bits: Array) -> Array:
    """For each word whose bits have been reduced, whether the ranks had different ones."""
    return ((digest_bits[0] > 0) == (digest_bits[1] > 0)).any(-1)


def compare_numbers(numbers: Mapping[str, Array], ranks: Ranks) -> None:
    """Fails the computation if the ranks' hyperparameters differ by more than rounding."""
    position, count = place_in(ranks)
    # The row of a rank that has joined stays zero, and its first entry shows that.
    own = jnp.zeros((count, 1 + len(numbers)), jnp.float32)
    rows = _reduce(Sum, own.at[position].set(jnp.array([1, *numbers.values()], own.dtype)), ranks)
    first = rows[jnp.argmax(rows[:, 0]), 1:]
    is_close = jnp.isclose(rows[:, 1:], first, hyperparameters.TOLERANCE, 0, equal_nan=True)
    refuse_if(
        (~is_close & (rows[:, :1] > 0)).ravel(),
        f"Mismatched hyperparameters. {hyperparameters.CAUSES}. Unlike the lowest rank's are:",
        [f"{name} on rank {rank}" for rank in ranks or range(_native.size()) for name in numbers],
    )


def _has_drifted(own: Array, first: Array, slack: Array) -> Array:
    """Like src/kernels/rounding.hpp, but relative to the largest element, since these may be
    sums."""
    size = jnp.where(jnp.isfinite(first), jnp.abs(first), 0)
    floor, last_places = 1e-12 if size.dtype == jnp.float64 else 1e-5, 2 * jnp.finfo(own.dtype).eps
    is_near = jnp.abs(own - first) <= slack * (floor + last_places) * size.max(initial=0)
    return ~(is_near | (own == first) | (jnp.isnan(own) & jnp.isnan(first))).all()


def compare_leaves(
    leaves: Mapping[str, Array],
    step: Array,
    ranks: Ranks,
    is_trained: Sequence[Array | bool] | bool = True,
) -> tuple[list[Array], Array]:
    """Fails the computation if trained leaves differ by more than rounding.

    Returns the leaves of the lowest rank, and whether any other leaf here differs from them.
    """
    position, count = place_in(ranks)
    # Send the lowest active rank's values as a sum. A broadcast's root might have joined.
    is_first = _reduce(Min, jnp.int32(position), ranks) == position
    firsts = _reduce(Sum, [jnp.where(is_first, own, 0) for own in leaves.values()], ranks)
    # Nothing repairs rounding errors here. They grow with the square root of the step count, so
    # the tolerance does too.
    slack = jnp.sqrt(jnp.maximum(step / LONGEST_INTERVAL, 1))
    drifted = list(map(functools.partial(_has_drifted, slack=slack), leaves.values(), firsts))
    differs, counts = jnp.array(drifted, bool), jnp.array(is_trained, bool)
    own = jnp.zeros((count, len(leaves)), bool).at[position].set(differs & counts)
    refuse_if(
        _reduce(Max, own, ranks).ravel(),
        f"{DRIFTED}. {_DRIFT_CAUSES}",
        [f"{name} on rank {rank}" for rank in ranks or range(_native.size()) for name in leaves],
    )
    return list(firsts), (differs & ~counts).any()
