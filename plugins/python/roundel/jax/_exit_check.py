"""Keeps the parameters that an optimizer's last step has left, to compare them at the job's end.

Arrays cannot be written, so whatever the program does after that step leaves them as they are. A
step only hands over references, and the arrays are read once.
"""

import collections
import contextlib
import functools
import math
from collections.abc import Iterable, Sequence, Set

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from roundel import _native
from roundel.common._lifecycle import before_shutdown
from roundel.common._mirroring.guard import LONGEST_INTERVAL
from roundel.common._process_sets import Ranks, registry
from roundel.common._types import Capsule
from roundel.jax._compat import watch_named_results
from roundel.jax._primitives import counter, new_counter
from roundel.jax._trees import labelled_leaves, on_host
from roundel.jax._types import PyTree

_PREFIX = "roundel.stepped "

_by_number: dict[int, "LastStep"] = {}
_stepped: collections.Counter[tuple[object, Ranks]] = collections.Counter()
"""How many optimizers have stepped since the last join. They pair across ranks in that order."""
_joins = 0


def _widened(array: jax.Array, steps: int) -> jax.Array:
    """Appends an element that widens the tolerance of the comparison at exit.

    Rounding errors are not repaired under jit, so this tolerance must grow with the step count, as
    it does for the checks during training. The tolerance is a fraction of the array's norm, and the
    extra element raises that norm.
    """
    if steps <= LONGEST_INTERVAL or array.dtype.itemsize < 4:
        return array
    return jnp.append(
        array, jnp.linalg.norm(array.ravel()) * math.sqrt(steps / LONGEST_INTERVAL - 1)
    )


class LastStep:
    """The parameters after one optimizer's last step. `number` identifies its step counter."""

    def __init__(self, ranks: Ranks, number: int) -> None:
        self._ranks, self._number = ranks, number
        self._key: str | None = None
        self._steps_at_join = 0
        self.arrays: dict[str, jax.Array] = {}
        self.own_leaves = new_counter()
        """Counts the checks in which a leaf without a gradient differed between the ranks.

        Any such check turns the comparison at exit off.
        """
        _by_number[number] = self

    def begin(self) -> None:
        """Call it before each step. It drops the old arrays, which would add to peak memory."""
        self.arrays.clear()
        if self._key is None:
            _keep_all()  # An earlier model may be done, and its memory needed.
            _stepped[group := (registry.job, self._ranks)] += 1
            self._key = f"optax {group} {_joins} {_stepped[group]}"

    def note(self, params: PyTree, labels: Set[str]) -> PyTree:
        """Records the leaves of a step's result that have these labels.

        During tracing it only names them, so that `_note_results` can record them later.
        """
        leaves = labelled_leaves(params)
        for label, leaf in leaves.items():
            if label not in labels or not jnp.issubdtype(jnp.result_type(leaf), jnp.floating):
                continue
            if isinstance(leaf, jax.core.Tracer):
                leaves[label] = checkpoint_name(leaf, f"{_PREFIX}{self._number} {label}")
            elif isinstance(leaf, jax.Array) and self._key is not None:
                self.arrays[label] = leaf
        return jax.tree.unflatten(jax.tree.structure(params), leaves.values())

    def keep_for_exit(self) -> None:
        # The program may have donated them to a function of its own, or the step may have failed.
        arrays = {label: array for label, array in self.arrays.items() if not array.is_deleted()}
        self.arrays = {}
        with contextlib.suppress(jax.errors.JaxRuntimeError, ValueError):
            jax.block_until_ready(arrays)
            # Skip a model with leaves that differ between ranks by design. That is known only after
            # the second step's check.
            steps = counter(self._number).value
            if arrays and steps > 1 and not counter(self.own_leaves).value:
                self._keep(arrays, steps)

    def _keep(self, arrays: dict[str, jax.Array], steps: int) -> None:
        # Ranks that have taken equally many steps since a join have taken the same ones.
        owner, taken = str(self._key), steps - self._steps_at_join
        values = (
            (f"{owner} {taken} {label}", label, _on_host(array, steps))
            for label, array in arrays.items()
        )
        _native.keep_for_exit(owner, _native.rank(), values)

    def note_join(self) -> None:
        self.keep_for_exit()
        self._key, self._steps_at_join = None, counter(self._number).value


def _on_host(array: jax.Array, steps: int) -> Capsule:
    with jax.ensure_compile_time_eval():
        return on_host(_widened(array, steps))


@functools.cache
def _place_of(name: str) -> tuple[LastStep, str]:
    number, _, label = name.removeprefix(_PREFIX).partition(" ")
    return _by_number[int(number)], label


def _begin_steps(names: Iterable[str]) -> None:
    for name in names:
        _place_of(name)[0].begin()


def _note_results(names: Iterable[str], arrays: Sequence[jax.Array]) -> None:
    for name, array in zip(names, arrays, strict=True):
        last, label = _place_of(name)
        last.arrays[label] = array


def note_join() -> None:
    global _joins
    _joins += 1
    _stepped.clear()
    for last in _by_number.values():
        last.note_join()


@before_shutdown
def _keep_all() -> None:
    for last in _by_number.values() if _native.is_initialized() else ():
        last.keep_for_exit()


watch_named_results(_PREFIX, _begin_steps, _note_results)
