"""The guard against drift, for one Optax transformation."""

import functools
import hashlib
import weakref
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from roundel.common._process_sets import Ranks
from roundel.jax import _checks
from roundel.jax._checks import Array
from roundel.jax._exit_check import LastStep
from roundel.jax._history import history
from roundel.jax._mirror import checksum
from roundel.jax._order import at_once, is_staging
from roundel.jax._primitives import count_step, new_counter
from roundel.jax._trees import labelled_leaves
from roundel.jax._types import PyTree

_INITIAL = "the parameters given to init() (if they are out of date, pass params to update())"
_FUSED_LEAVES = 32

_Apply = Callable[[PyTree, PyTree], PyTree]

_unapplied: dict[int, Callable[[_Apply, PyTree, PyTree], PyTree]] = {}
"""The entries that wait for updates to be applied, keyed by the id of one leaf of the updates."""


def _is_of(kind: type, leaf: object) -> bool:
    is_number = isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float)
    return is_number and bool(jnp.issubdtype(jax.typeof(leaf).dtype, kind))


def _floats(tree: PyTree) -> dict[str, Array]:
    leaves = labelled_leaves(tree).items()
    return {k: jax.lax.stop_gradient(jnp.asarray(v)) for k, v in leaves if _is_of(jnp.inexact, v)}


def _trained(params: PyTree, gradients: Mapping[str, Array]) -> dict[str, Array]:
    return {k: leaf for k, leaf in _floats(params).items() if leaf.size and k in gradients}


def _hyperparameters(tree: PyTree, gradients: PyTree) -> dict[str, Array]:
    """Returns the scalars of an optimizer's state, except the moments of scalar parameters."""
    moments = tuple(label for label, g in labelled_leaves(gradients).items() if not jnp.ndim(g))
    return {
        label: jax.lax.stop_gradient(jnp.asarray(leaf, jnp.float32))
        for label, leaf in labelled_leaves(tree).items()
        if (_is_of(jnp.floating, leaf) or _is_of(jnp.integer, leaf))
        and not (jnp.ndim(leaf) or label.endswith(moments))
    }


@jax.jit
def _middle(leaves: list[Array]) -> Array:
    """Returns one element of each leaf.

    XLA would stack them with a kernel for each leaf, but it fuses these selects into one.
    """
    rows = [jnp.zeros(_FUSED_LEAVES, jnp.float32) for _ in range(len(leaves) // _FUSED_LEAVES + 1)]
    for index, leaf in enumerate(leaves):
        row, column = divmod(index, _FUSED_LEAVES)
        element = leaf[tuple(length // 2 for length in leaf.shape)].real.astype(jnp.float32)
        rows[row] = jnp.where(jnp.arange(_FUSED_LEAVES) == column, element, rows[row])
    return jnp.concatenate(rows)[: len(leaves)]


class OptaxGuard:
    """Not every Optax state counts its steps, so an XLA handler does.

    A learning rate may be hidden in a closure, where a difference shows only in the parameters.
    So each step's digest also covers one element of each parameter.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self.number = ranks, new_counter()
        self._initial: tuple[int, list[int]] | None = None
        """How often the program had mirrored at init(), and a digest of the parameters."""
        self._last = LastStep(ranks, self.number)
        if not ranks:
            history.follow(self.number)

    def note_initial(self, params: PyTree) -> None:
        """Keeps a digest of the parameters, in case `update` is not given them."""
        leaves = [leaf for leaf in jax.tree.leaves(params) if _is_of(jnp.inexact, leaf)]
        self._initial = None
        if not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            digest = hashlib.blake2b("".join(map(checksum, leaves)).encode(), digest_size=4)
            self._initial = history.mirrors, list(digest.digest())

    def step(
        self,
        update: Callable[[PyTree], tuple[PyTree, PyTree, PyTree, PyTree]],
        gradients: PyTree,
        state: PyTree,
        params: PyTree,
    ) -> tuple[PyTree, PyTree]:
        """Runs and checks one update, and returns the updates and the new state.

        `update` is given a digest to reduce with the gradients. It returns the updates, the new
        state, the reduced gradients and the reduced digest.
        """
        if not is_staging():
            self._last.begin()
        step, numbers = count_step(self.number), _hyperparameters(state, gradients)
        leaves = _trained(params, _floats(gradients))
        # This checks the parameters from the previous step. When a full check is due, a rank sets
        # every bit and its complement. All ranks then check, even if their step counts differ.
        on_numbers = jnp.where(
            _checks.is_due(step - 1), 1, _checks.digest_bits_of([*numbers.values()])
        )
        # Keep only the top 16 bits (a bfloat16), which rounding errors seldom change.
        rough = jax.lax.bitcast_convert_type(_middle([*leaves.values()]), jnp.uint32) >> 16
        updates, new_state, totals, digest_bits = update(
            (on_numbers, _checks.bits_and_opposites(rough, 8))
        )
        # A leaf without a gradient, such as a batch statistic, may differ between ranks.
        totals = _floats(totals)
        has_moved = _checks.ranks_differ(digest_bits[1]) & (
            _middle([totals[k] for k in leaves]) != 0
        )
        is_wanted = _checks.ranks_differ(digest_bits[0]) | has_moved.any()
        if params is not None:
            updates = self._checked(updates, is_wanted, step, numbers, leaves, totals)
            return self._awaiting(updates, lambda _, given: given), new_state
        samples = {label: u.ravel()[:8] for label, u in _floats(updates).items()}
        if self._initial and self._initial[0] == history.mirrors:
            samples[_INITIAL] = jnp.array(self._initial[1], jnp.float32)
        updates = self._checked(updates, is_wanted, step, numbers, samples, None)

        def before_applying(params: PyTree, updates: PyTree) -> PyTree:
            return self._checked(updates, is_wanted, step, {}, _trained(params, totals), totals)

        return self._awaiting(updates, before_applying), new_state

    def _awaiting(self, updates: PyTree, check: _Apply) -> PyTree:
        """Has `optax.apply_updates` check these updates, and note the parameters that it makes."""
        arrays = [u for u in jax.tree.leaves(updates) if isinstance(u, jax.Array | np.ndarray)]
        last, ours = self._last, weakref.WeakValueDictionary({id(u): u for u in arrays})

        def apply(apply_updates: _Apply, params: PyTree, updates: PyTree) -> PyTree:
            # The other leaves may come from a local optimizer.
            labels = {label for label, u in labelled_leaves(updates).items() if id(u) in ours}
            return last.note(apply_updates(params, check(params, updates)), labels)

        if (first := next((u for u in arrays if _is_of(jnp.inexact, u)), None)) is not None:
            _unapplied[id(first)] = apply
            weakref.finalize(first, _unapplied.pop, id(first), None)
        return updates

    def _checked(
        self,
        updates: PyTree,
        is_wanted: Array,
        step: Array,
        numbers: Mapping[str, Array],
        leaves: Mapping[str, Array],
        totals: Mapping[str, Array] | None,
    ) -> PyTree:
        """Compares `numbers` and `leaves` if `is_wanted`, and returns the updates.

        With `totals`, the leaves are parameters, and rounding is repaired outside jit.
        """

        def check() -> dict[str, Array]:
            """Gives how far each leaf is from the lowest rank's."""
            if numbers:
                _checks.compare_numbers(numbers, self._ranks)
            own = {label: _checks.condensed(leaf) for label, leaf in leaves.items()}
            is_trained = {k: totals is None or _checks.condensed(totals[k]).any() for k in own}
            if not own:
                return {}
            firsts, has_own = _checks.compare_leaves(own, step, self._ranks, [*is_trained.values()])
            _checks.run_if(has_own, functools.partial(count_step, self._last.own_leaves))
            return {
                label: jnp.where(jnp.isfinite(leaf) & is_trained[label], first - leaf, 0)
                for (label, leaf), first in zip(own.items(), firsts, strict=True)
            }

        if is_staging() or isinstance(is_wanted, jax.core.Tracer):
            # Repairing here would keep XLA from fusing the updates into the parameters in any step.
            has_run = _checks.run_if(is_wanted, check)
            # Unless the updates wait for the check, XLA copies the parameters for it in each step.
            return jax.tree.map(lambda u: u * has_run if _is_of(jnp.inexact, u) else u, updates)
        if not is_wanted:
            return updates
        with at_once():
            gaps = check()
        return updates if totals is None else _repaired(updates, leaves, gaps)


def checking(apply_updates: _Apply) -> _Apply:
    """Wraps `optax.apply_updates`, which alone sees the parameters after a step."""

    @functools.wraps(apply_updates)
    def apply(params: PyTree, updates: PyTree) -> PyTree:
        waiting = (_unapplied.pop(id(leaf), None) for leaf in jax.tree.leaves(updates))
        applying = apply_updates
        for each in filter(None, waiting if _unapplied else ()):
            applying = functools.partial(each, applying)
        return applying(params, updates)

    return apply


def _repaired(updates: PyTree, own: Mapping[str, Array], gaps: Mapping[str, Array]) -> PyTree:
    """Returns updates that make this rank's new parameters equal those of the lowest rank."""
    repaired = [
        jnp.where(gaps[label] == 0, u, (own[label] + gaps[label] + u) - own[label]).astype(u.dtype)
        if label in own and _is_of(jnp.inexact, u)
        else u
        for label, u in labelled_leaves(updates).items()
    ]
    return jax.tree.unflatten(jax.tree.structure(updates), repaired)
