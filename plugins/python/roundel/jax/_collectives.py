"""The public collectives. Each takes an array, or a pytree that travels as one group."""

import operator
from collections.abc import Iterable, Sequence
from typing import SupportsIndex

import jax
import jax.numpy as jnp

from roundel import _native
from roundel.common._compression import Compressor, Unchanged, split_compressor
from roundel.common._exchange import exchange_json
from roundel.common._ops import Average, Product, Request, Sum
from roundel.common._plugins.encoding import checked
from roundel.common._process_sets import (
    ProcessSet,
    global_process_set,
    place_in,
    ranks_of,
    share_of,
)
from roundel.jax._adjoints import differentiable
from roundel.jax._history import history, note_sums
from roundel.jax._order import is_staging, settle
from roundel.jax._primitives import UNNAMED, CollectiveCall, run
from roundel.jax._trees import TreeArrays, is_random_key
from roundel.jax._types import PyTree

_ADVICE_ON_TYPES = "\nThe shapes stand for the keys and the types of an alltoall's pytree."


def _integers(values: Iterable[SupportsIndex], argument: str) -> tuple[int, ...]:
    try:
        numbers = tuple(map(operator.index, values))
    except TypeError as error:
        raise TypeError(
            f"{argument} must be integers, and under jit plain ones, since they decide a shape"
        ) from error
    if min(numbers, default=0) < 0:
        raise ValueError(f"{argument} must not be negative, as in {list(numbers)}")
    return numbers


def _from_each_member(request: Request, numbers: Sequence[int]) -> list[list[int]]:
    """Allgathers the numbers, outside jit. A rank that has joined contributes zeros."""
    name = f"{request.name or UNNAMED}.rows"
    table = exchange_json(numbers, name, request.ranks)
    # Pad lists of different lengths. The collective itself then reports the mismatch.
    padded = {rank: [*row, *[0] * len(numbers)][: len(numbers)] for rank, row in table.items()}
    return [padded.get(rank, [0] * len(numbers)) for rank in request.ranks or range(_native.size())]


def _run(
    request: Request,
    group: TreeArrays,
    arrays: list[jax.Array],
    rows: Sequence[int] | None = None,
    overlaps: bool = False,
) -> list[jax.Array]:
    if not arrays:
        return []
    stated = None if rows is None else (*rows, *[0] * len(group.tags))
    call = CollectiveCall(checked(request), stated, advice=group.advice, overlaps=overlaps)
    return differentiable(call, arrays + group.tags)[: len(arrays)]


def _require_rows(kind: str, arrays: Iterable[jax.Array]) -> None:
    if any(array.ndim == 0 for array in arrays):
        raise ValueError(f"{kind}: a scalar has no rows to share out")


def reduce_tree(
    request: Request, tree: PyTree, compression: Compressor, overlaps: bool = False
) -> PyTree:
    group, rows = TreeArrays(tree, moves=False), None
    in_engine, compressor = split_compressor(compression)
    packed = [compressor.compress(array) for array in group.arrays]
    arrays = [array for array, _ in packed]
    if request.kind == "reducescatter":
        _require_rows(request.kind, arrays)
        rows = [share_of(array.shape[0], request.ranks) for array in arrays]
    totals = _run(request._replace(compression=in_engine), group, arrays, rows, overlaps)
    return group.rebuild(list(map(compressor.decompress, totals, [c for _, c in packed])))


def allreduce(
    tree: PyTree,
    *,
    op: int = Average,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    compression: Compressor = Unchanged,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> PyTree:
    """Computes `postscale_factor * op(prescale_factor * leaf)` over the ranks, for each leaf.

    Args:
        tree: This rank's array, or pytree of arrays.
        op: Average (the default), Sum, Adasum, Min, Max or Product.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.
        compression: How to compress the data in transit, such as `Compression.fp16`.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        process_set: The ranks that take part.

    Returns:
        A pytree of the results, which are the same on all ranks.

    Raises:
        ValueError: An argument is invalid.
        HorovodInternalError: The ranks disagree, or one has failed. Under jit, JAX raises its own
            error with the same message.
    """
    fields = (name, ranks_of(process_set), op, prescale_factor, postscale_factor)
    totals = reduce_tree(Request("allreduce", *fields), tree, compression)
    if op in (Sum, Product):
        note_sums(jax.tree.leaves(tree), ranks_of(process_set))
    return totals


def reducescatter(
    tree: PyTree,
    *,
    op: int = Average,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    compression: Compressor = Unchanged,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> PyTree:
    """Reduces each leaf over the ranks, and splits the result's rows among them.

    Args:
        tree: This rank's array, or pytree of arrays.
        op: Average, Sum, Min, Max or Product.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.
        compression: How to compress the data in transit, such as `Compression.fp16`.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        process_set: The ranks that take part.

    Returns:
        A pytree of this rank's rows. If they do not divide evenly, the first ranks get one more.

    Raises:
        ValueError: An argument is invalid.
        HorovodInternalError: The ranks disagree, or one has failed. Under jit, JAX raises its own
            error with the same message.
    """
    fields = (name, ranks_of(process_set), op, prescale_factor, postscale_factor)
    shares = reduce_tree(Request("reducescatter", *fields), tree, compression)
    if op in (Sum, Product):
        note_sums(jax.tree.leaves(tree), ranks_of(process_set))
    return shares


def broadcast(
    tree: PyTree,
    root_rank: int,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> PyTree:
    """Copies a pytree from one rank to all.

    Args:
        tree: This rank's array, or pytree of arrays.
        root_rank: The rank to copy from, numbered within the whole job.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        process_set: The ranks that take part.

    Returns:
        The root's pytree.

    Raises:
        ValueError: An argument is invalid.
        HorovodInternalError: The ranks disagree, or one has failed. Under jit, JAX raises its own
            error with the same message.
    """
    history.note_mirror()
    group = TreeArrays(tree, moves=True)
    request = Request("broadcast", name, ranks_of(process_set), root=root_rank)
    return group.rebuild(_run(request, group, group.arrays))


def allgather(
    tree: PyTree,
    *,
    rows: PyTree = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> PyTree:
    """Concatenates the ranks' leaves along the first dimension. A scalar counts as one row.

    Args:
        tree: This rank's array, or pytree of arrays.
        rows: The first dimension of the results: one number, or a pytree of them. Under jit it is
            needed if the ranks have different numbers of rows.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        process_set: The ranks that take part.

    Returns:
        A pytree with the rows of all ranks, in rank order.

    Raises:
        ValueError: An argument is invalid.
        HorovodInternalError: The ranks disagree, or one has failed. Under jit, JAX raises its own
            error with the same message.
    """
    request = checked(Request("allgather", name, ranks_of(process_set)))
    as_rows = jax.tree.map(lambda k: k[None] if is_random_key(k) and not k.ndim else k, tree)
    group = TreeArrays(as_rows, moves=True)
    arrays = [array if array.ndim else array[None] for array in group.arrays]
    if rows is not None:
        totals = _integers(group.per_array(rows), "rows")
    elif is_staging() or not arrays:
        totals = tuple(array.shape[0] * place_in(request.ranks)[1] for array in arrays)
    else:
        totals = tuple(
            map(sum, zip(*_from_each_member(request, list(map(len, arrays))), strict=True))
        )
    gathered = _run(request, group, arrays, totals)
    # Gradients that are gathered to be added up have one row from each rank.
    note_sums([each for each in arrays if each.ndim > 1 and each.shape[0] == 1], request.ranks)
    return group.rebuild(gathered)


def alltoall(
    tree: PyTree,
    splits: Iterable[int] | None = None,
    *,
    received_splits: Iterable[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> PyTree:
    """Sends some rows to each rank, and concatenates the rows that arrive.

    Args:
        tree: This rank's array, or a pytree of arrays with equally many rows.
        splits: How many rows to send to each rank. By default all get equally many.
        received_splits: How many rows come from each rank. Under jit it is needed with `splits`.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        process_set: The ranks that take part.

    Returns:
        A pytree of the rows. With `splits`, a pair of that and how many came from each rank.

    Raises:
        ValueError: An argument is invalid.
        HorovodInternalError: The ranks disagree, or one has failed. Under jit, JAX raises its own
            error with the same message.
    """
    request = checked(Request("alltoall", name, ranks_of(process_set)))
    group = TreeArrays(tree, moves=True)
    _require_rows(request.kind, group.arrays)
    if len(lengths := set(map(len, group.arrays))) != 1:
        raise ValueError(f"alltoall needs leaves with one number of rows, not {sorted(lengths)}")
    [length], (position, members) = lengths, place_in(request.ranks)
    if splits is None and length % members:
        raise ValueError(
            f"alltoall: {length} rows do not divide among {members} ranks: give splits"
        )
    sent = (length // members,) * members if splits is None else _integers(splits, "splits")
    if len(sent) != members or sum(sent) != length:
        raise ValueError(f"splits {list(sent)} do not share {length} rows among {members} ranks")
    if received_splits is not None:
        received = _integers(received_splits, "received_splits")
    elif not is_staging():
        received = tuple(theirs[position] for theirs in _from_each_member(request, sent))
    elif splits is None:
        received = sent
    else:
        raise ValueError(
            "under jit, the shape of an alltoall with splits depends on the other ranks: state how "
            "many rows come from each, with received_splits="
        )
    if group.tags:  # The leaves travel as bytes, so a separate allreduce compares their types.
        check = Request("allreduce", name, request.ranks)
        run(CollectiveCall(check, advice=_ADVICE_ON_TYPES), [*group.tags, group.tag_of_rows()])
    call = CollectiveCall(request, (sum(received),) * len(group.arrays), sent, received)
    result = group.rebuild(differentiable(call, group.arrays))
    return result if splits is None else (result, jnp.array(received))


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Waits until all ranks have called it.

    Outside jit it also clears the error of a failed computation, which would otherwise fail every
    later one.

    Args:
        process_set: The ranks that take part.

    Raises:
        HorovodInternalError: The ranks disagree, or one has failed.
    """
    if not is_staging():
        settle()
    run(CollectiveCall(Request("barrier", None, ranks_of(process_set))), [])
