"""Compares the variables that gradients depend on, but that no step writes.

They pair by their values, since ranks may read different ones in a step, and name them differently.
"""

import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from roundel import _native
from roundel.common._exchange import exchange_json
from roundel.common._mirroring.verification import DRIFTED, describe_differences
from roundel.common._process_sets import Ranks, members_of
from roundel.common._variables import anchor_of, key_of
from roundel.common.exceptions import HorovodInternalError
from roundel.tensorflow._graph.reads import variables_beside
from roundel.tensorflow._graph.writes import last_write, now

Checksum: TypeAlias = Callable[[tf.Variable], int]

_NAME = "roundel.frozen"
_STATISTICS = re.compile(r"(moving|running|renorm)_[^/]*$")
_REMEDY = (
    "The loss depends on them and no step trains them, as in a frozen layer: call mirror() on them "
    "after building or loading. If each rank is to have its own, give them to "
    "tape.register_local_source or optimizer.register_local_var"
)


class _RankVariables(NamedTuple):
    """One rank's variables, each as its shape and checksum with a colon between them."""

    frozen: dict[str, str]
    """The frozen variables, with their names."""
    held: list[str]
    """All variables that have the shape of a frozen one."""


def _shape_in(key: str) -> str:
    return key.partition(":")[0]


def _unmatched(one: _RankVariables, other: _RankVariables) -> Iterator[str]:
    """Yields the frozen variables of `one` for which `other` reads different values."""
    other_shapes = set(map(_shape_in, other.frozen.keys() - one.frozen.keys()))
    held = set(other.held)
    return (
        n for key, n in one.frozen.items() if key not in held and _shape_in(key) in other_shapes
    )


def _require_same(variables: Sequence[tf.Variable], checksum: Checksum, ranks: Ranks) -> None:
    """Raises on all ranks if frozen variables differ between them.

    Statistics from earlier training are skipped, since each rank has its own.
    """
    frozen = [v for v in variables if v.dtype.is_floating and not _STATISTICS.search(v.name)]
    forms = {(v.dtype, str(v.shape)) for v in frozen}
    every = variables_beside(anchor_of(frozen[0])) if frozen else []
    alike = [v for v in every if (v.dtype, str(v.shape)) in forms]
    keys = {key_of(v): f"{v.shape}:{checksum(v)}" for v in alike}
    own = _RankVariables({keys[key_of(v)]: v.name for v in frozen}, list(keys.values()))
    by_rank = sorted(exchange_json(own, _NAME, ranks).items())
    (root, roots), *others = [(rank, _RankVariables(*theirs)) for rank, theirs in by_rank]
    differences: dict[str, list[list[int]]] = {}
    for rank, theirs in others:
        for name in sorted({*_unmatched(theirs, roots)} or {*_unmatched(roots, theirs)}):
            differences.setdefault(name, [[root]]).append([rank])
    if differences:
        raise HorovodInternalError(f"{DRIFTED}:\n{describe_differences(differences)}\n{_REMEDY}")


class FrozenVariables:
    """The frozen variables of one guard. All ranks must make the same comparisons."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._variables: list[weakref.ref[tf.Variable]] = []
        self._compared_at = 0

    def compare(self, variables: Sequence[tf.Variable], checksum: Checksum) -> None:
        self._variables, self._compared_at = list(map(weakref.ref, variables)), now()
        _require_same(variables, checksum, self._ranks)

    def alive(self) -> list[tf.Variable]:
        return [variable for known in self._variables if (variable := known()) is not None]

    def compare_again(self, checksum: Checksum) -> None:
        """Repeats the comparison if some rank has written one of the variables since."""
        alive = self.alive()
        is_written = any(last_write(anchor_of(v)) > self._compared_at for v in alive)
        if _native.maxima([int(is_written)], _NAME, members_of(self._ranks))[0]:
            self.compare(alive, checksum)
