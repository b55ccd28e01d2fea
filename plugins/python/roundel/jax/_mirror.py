"""Copies pytrees from one rank to the others, and checks that they have stayed the same."""

import hashlib
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from roundel import _join
from roundel.common._compression import Unchanged
from roundel.common._lists import at, put
from roundel.common._mirroring.verification import DRIFTED, require_same_names, verify
from roundel.common._objects import broadcast_object
from roundel.common._ops import Max, Request
from roundel.common._process_sets import ProcessSet, Ranks, global_process_set, ranks_of
from roundel.jax import _exit_check
from roundel.jax._collectives import broadcast, reduce_tree
from roundel.jax._history import history
from roundel.jax._order import at_once, is_staging, settle
from roundel.jax._primitives import refuse_if
from roundel.jax._trees import is_random_key, labelled_leaves
from roundel.jax._types import PyTree


def mirror(
    tree: PyTree, root_rank: int = 0, process_set: ProcessSet = global_process_set
) -> PyTree:
    """Copies a pytree from one rank to all. The given one stays as it is.

    Args:
        tree: Such as `(params, optimizer_state)`. Outside jit, its leaves may be any objects.
        root_rank: The rank to copy from, numbered within the whole job.
        process_set: The ranks that take part.

    Returns:
        The root's pytree.

    Raises:
        TypeError: `root_rank` is not an integer.
        HorovodInternalError: The ranks' pytrees differ in structure, shape or dtype.
    """
    if not isinstance(root_rank, int | np.integer):
        raise TypeError("mirror takes one pytree, and then root_rank: give (params, state) as one")
    if is_staging():
        return broadcast(tree, root_rank, process_set=process_set)
    labelled = labelled_leaves(tree)
    leaves = list(labelled.values())
    require_same_names("pytrees", labelled, ranks_of(process_set))
    # The root's types decide: it may have loaded NumPy arrays where other ranks have JAX arrays.
    kinds = [isinstance(leaf, jax.Array) for leaf in leaves]
    others = {index: leaf for index, leaf in enumerate(leaves) if not kinds[index]}
    others = broadcast_object(others, root_rank, "roundel.mirror", process_set)
    arrays = [index for index in range(len(leaves)) if index not in others]
    put(leaves, arrays, broadcast(at(arrays, leaves), root_rank, process_set=process_set))
    put(leaves, others, others.values())
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def join(tree: PyTree = None) -> PyTree:
    """Lets the others go on without this rank until all have joined.

    Args:
        tree: What training changes, such as `(params, optimizer_state)`.

    Returns:
        The pytree of the rank that has taken the most steps. Without one, the last rank to join.

    Raises:
        RuntimeError: The call is under jit.
    """
    if is_staging():
        raise RuntimeError("join() cannot be compiled: call it outside jit")
    settle()
    last = _join.join()
    _exit_check.note_join()
    longest = history.note_join(last)
    return last if tree is None else mirror(tree, longest)


def _numbers(leaf: PyTree) -> PyTree:
    return jax.random.key_data(leaf) if is_random_key(leaf) else leaf


def checksum(leaf: object) -> str:
    array = np.asarray(_numbers(leaf))
    return f"{array.dtype}{array.shape} {hashlib.blake2b(array.tobytes()).hexdigest()}"


def assert_mirrored(leaves: Mapping[str, object], ranks: Ranks) -> None:
    """Fails the computation if the leaves differ. It works under jit, and costs an allreduce."""
    if not leaves:
        return
    arrays = [jax.lax.stop_gradient(jnp.asarray(_numbers(leaf))) for leaf in leaves.values()]
    arrays = [jnp.stack([a.real, a.imag]) if jnp.iscomplexobj(a) else a for a in arrays]
    request = Request("allreduce", "roundel.mirrored", ranks, Max)
    pairs = zip(arrays, reduce_tree(request, arrays, Unchanged), strict=True)
    # The maximum is NaN if any rank has one, so the ranks without a NaN see a difference.
    differs = jnp.stack([((own != highest) & (own == own)).any() for own, highest in pairs])
    anywhere = reduce_tree(request, differs, Unchanged)
    refuse_if(anywhere, f"{DRIFTED}:", list(leaves))


def verify_leaves(leaves: Mapping[str, object], ranks: Ranks) -> None:
    numeric = {
        label: leaf
        for label, leaf in leaves.items()
        if isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float | complex)
    }
    if is_staging():
        assert_mirrored(numeric, ranks)
    elif any(isinstance(leaf, jax.core.Tracer) for leaf in numeric.values()):
        with at_once():
            assert_mirrored(numeric, ranks)
    else:
        verify({label: checksum(leaf) for label, leaf in numeric.items()}, ranks)


def verify_mirrored(tree: PyTree, *, process_set: ProcessSet = global_process_set) -> None:
    """Checks that all ranks' pytrees hold the same numbers.

    Args:
        tree: This rank's array, or pytree of arrays.
        process_set: The ranks that take part.

    Raises:
        HorovodInternalError: They differ. It is raised on all ranks, and names the leaves. Under
            jit, JAX raises its own error.
    """
    verify_leaves(labelled_leaves(tree), ranks_of(process_set))
