"""Initializers of tables. A row depends only on the seed, the table's name and the row's key."""

import dataclasses
import numbers

from roundel import _native


@dataclasses.dataclass(frozen=True)
class Normal:
    """Draws initial values from a normal distribution.

    Args:
        mean: Its mean.
        std: Its standard deviation.
    """

    mean: float = 0.0
    std: float = 1.0


@dataclasses.dataclass(frozen=True)
class TruncatedNormal:
    """Draws from a normal distribution, and again for values beyond twice `std` from the mean.

    Args:
        mean: Its mean.
        std: Its standard deviation before truncation.
    """

    mean: float = 0.0
    std: float = 1.0


@dataclasses.dataclass(frozen=True)
class Uniform:
    """Draws initial values from a uniform distribution.

    Args:
        low: Its lower bound.
        high: Its upper bound.
    """

    low: float = -0.05
    high: float = 0.05


Initializer = Normal | TruncatedNormal | Uniform | float


def native_initializer(given: Initializer) -> _native.sparse.Initializer:
    kinds, make = _native.sparse.Distribution, _native.sparse.Initializer
    if isinstance(given, Normal):
        return make(kinds.normal, given.mean, given.std)
    if isinstance(given, TruncatedNormal):
        return make(kinds.truncated_normal, given.mean, given.std)
    if isinstance(given, Uniform):
        return make(kinds.uniform, (given.low + given.high) / 2, (given.high - given.low) / 2)
    if isinstance(given, numbers.Real):
        return make(kinds.uniform, float(given), 0.0)
    raise TypeError(
        "initializer must be a number, or sparse.Normal, TruncatedNormal or Uniform, so that a row "
        f"does not depend on its rank; not {given!r}"
    )
