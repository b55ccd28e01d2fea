"""Flattens a pytree into the group of arrays for one collective."""

from collections.abc import Sequence
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from roundel import _native
from roundel.common._lists import at, put
from roundel.common._mirroring.key_agreement import tag_shape
from roundel.common._types import Capsule
from roundel.jax._types import PyTree

_DTYPES = frozenset(_native.dtypes())
_ADVICE = "\nThe last tensor is empty, and its shape stands for the keys of the pytree."


def is_random_key(leaf: object) -> TypeGuard[jax.Array]:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def labelled_leaves(tree: PyTree) -> dict[str, PyTree]:
    pairs = jax.tree_util.tree_leaves_with_path(tree)
    labelled = {jax.tree_util.keystr(path): leaf for path, leaf in pairs}
    if len(labelled) == len(pairs):
        return labelled
    return {f"#{index}": leaf for index, (_, leaf) in enumerate(pairs)}


def _to_array(leaf: object, label: str, moves: bool) -> jax.Array:
    where = f"leaf {label}" if label else "it"
    if moves and is_random_key(leaf):
        return jax.random.key_data(leaf)
    try:
        array = leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf)
    except (TypeError, ValueError):
        raise TypeError(f"a pytree of arrays is needed, but {where} is {leaf!r}") from None
    is_cut = isinstance(leaf, np.ndarray | np.integer) and leaf.dtype.name in ("int64", "uint64")
    if is_cut and (np.asarray(leaf).astype(array.dtype) != leaf).any():
        raise ValueError(
            f"{where} holds integers that JAX would cut to 32 bits: see jax_enable_x64"
        )
    if array.dtype.name not in _DTYPES:
        raise TypeError(f"this collective has no {array.dtype.name}, which {where} holds: cast it")
    return array


def _tag(value: object) -> Any:
    return np.zeros(tag_shape(ascii(value).encode()), np.float32)


class TreeArrays:
    """A pytree's arrays. `moves` is true if the collective only copies, with no arithmetic."""

    def __init__(self, tree: PyTree, moves: bool) -> None:
        self._structure: Any = jax.tree.structure(tree)  # JAX's stubs do not declare it as a type.
        labelled = labelled_leaves(tree)
        labels, self._leaves = list(labelled), list(labelled.values())
        # float0 is the gradient of an integer, and has no data.
        self._sent = [
            index
            for index, leaf in enumerate(self._leaves)
            if getattr(leaf, "dtype", None) != jax.dtypes.float0
        ]
        self.arrays = [_to_array(self._leaves[i], labels[i], moves) for i in self._sent]
        # Leaves are matched by position. An extra tensor encodes their keys in its shape, so that
        # different keys give a mismatch error.
        is_tree = bool(self.arrays) and labels != [""]
        self.tags = [_tag(labels)] * is_tree
        self.advice = _ADVICE * is_tree

    def tag_of_rows(self) -> Any:
        return _tag([(array.dtype.name, array.shape[1:]) for array in self.arrays])

    def per_array(self, values: PyTree) -> list[int]:
        """Returns a value for each array, from either one value or a pytree like this one."""
        if jax.tree_util.all_leaves([values]):
            return [values] * len(self.arrays)
        return at(self._sent, self._structure.flatten_up_to(values))

    def rebuild(self, results: Sequence[jax.Array]) -> PyTree:
        """Puts the results back into the pytree's structure, and drops the result of the tag."""
        restored = [
            jax.random.wrap_key_data(result, impl=jax.random.key_impl(leaf))
            if is_random_key(leaf)
            else result
            for leaf, result in zip(at(self._sent, self._leaves), results, strict=False)
        ]
        leaves = list(self._leaves)
        put(leaves, self._sent, restored)
        return jax.tree.unflatten(self._structure, leaves)


def on_host(array: jax.Array) -> Capsule:
    try:
        cpu = jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # With JAX_PLATFORMS=cuda, JAX has no CPU.
        return _through_numpy(np.array(array))
    return jax.device_put(array, cpu).__dlpack__()


def _through_numpy(array: np.ndarray) -> Capsule:
    """NumPy cannot export bfloat16, so the bits go as integers, and then get their dtype back."""
    bits = array.view(f"i{array.itemsize}") if array.dtype.isbuiltin != 1 else array
    _native.relabel(capsule := bits.__dlpack__(), bits.dtype.name, array.dtype.name)
    return capsule
