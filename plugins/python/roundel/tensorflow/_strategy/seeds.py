"""Gives each replica its own random numbers, although all ranks set the same global seed."""

import functools

from roundel import _native
from roundel.common._types import Function
from roundel.tensorflow._compat import wrap_op_seeds
from roundel.tensorflow._optim.guard_hooks import is_in_replica

_LARGEST = 2**31 - 1
_STRIDE = 1_000_003
"""One rank's ops get consecutive seeds, so different ranks must start far apart."""


def seed_of_replica(seed: int | None) -> int | None:
    if seed is None or not is_in_replica():
        return seed
    return (seed + _STRIDE * _native.rank()) % _LARGEST


def _by_replica(get_seed: Function) -> Function:
    @functools.wraps(get_seed)
    def seeds(op_seed: int | None) -> tuple[int | None, int | None]:
        first, second = get_seed(op_seed)
        # An op with a seed of its own draws alike in all replicas under TensorFlow's strategy too.
        return first, seed_of_replica(second) if op_seed is None else second

    return seeds


def hook_seeds() -> None:
    wrap_op_seeds(_by_replica)
