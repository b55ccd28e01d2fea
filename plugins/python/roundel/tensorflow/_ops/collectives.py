"""The public collectives."""

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from roundel import _native
from roundel.common._compression import Compressor
from roundel.common._mirroring.guard import catch_up
from roundel.common._ops import Average, Request, choose_op
from roundel.common._plugins.encoding import checked
from roundel.common._process_sets import ProcessSet, global_process_set, ranks_of
from roundel.sparse._shard import join_and_serve
from roundel.tensorflow._compression import Compression
from roundel.tensorflow._errors import as_op_errors
from roundel.tensorflow._graph.origins import note_totals, tag, tag_total
from roundel.tensorflow._graph.run_hooks import count_runs
from roundel.tensorflow._ops.dispatch import run, scoped, start
from roundel.tensorflow._ops.reduction import reduce_group
from roundel.tensorflow._types import Tensor
from roundel.tensorflow._xla.ffi import is_compiling


def _group(tensors: Iterable[Tensor]) -> list[Tensor]:
    if hasattr(tensors, "dtype"):
        raise TypeError("tensors must be a list of tensors, not a tensor")
    return list(tensors)


def _request(
    kind: str, name: str | None, ignore_name_scope: bool, process_set: ProcessSet, **fields: Any
) -> Request:
    return checked(Request(kind, scoped(name, ignore_name_scope), ranks_of(process_set), **fields))


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
) -> Tensor:
    """Computes `postscale_factor * op(prescale_factor * tensor)` over the ranks.

    Args:
        tensor: This rank's input. IndexedSlices stay sparse under Average and Sum.
        average: The older form of `op`: True for Average, False for Sum.
        device_dense: Has no effect.
        device_sparse: Has no effect.
        compression: How to compress the data in transit, such as `Compression.fp16`.
        op: Average (the default), Sum, Adasum, Min, Max or Product.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        process_set: The ranks that take part.
        ignore_name_scope: Whether to leave the current name scope out of `name`.

    Returns:
        The result, which is the same on all ranks.

    Raises:
        tf.errors.InvalidArgumentError: An argument is invalid.
        tf.errors.FailedPreconditionError: The ranks disagree.
        tf.errors.UnknownError: A rank has failed.
    """
    return grouped_allreduce(
        [tensor], average, device_dense, device_sparse, compression, op, prescale_factor,
        postscale_factor, process_set, ignore_name_scope, name,
    )[0]  # fmt: skip


def grouped_allreduce(
    tensors: Iterable[Tensor],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[Tensor]:
    """Runs `allreduce` on several tensors as one operation.

    Args:
        tensors: This rank's inputs.
        average: The older form of `op`: True for Average, False for Sum.
        device_dense: Has no effect.
        device_sparse: Has no effect.
        compression: How to compress the data in transit, such as `Compression.fp16`.
        op: Average (the default), Sum, Adasum, Min, Max or Product.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part.
        ignore_name_scope: Whether to leave the current name scope out of `name`.
        name: Pairs the call across ranks. Unnamed calls pair by order.

    Returns:
        A result for each tensor.

    Raises:
        tf.errors.InvalidArgumentError: An argument is invalid.
        tf.errors.FailedPreconditionError: The ranks disagree.
        tf.errors.UnknownError: A rank has failed.
    """
    request = _request(
        "allreduce", name, ignore_name_scope, process_set,
        op=choose_op(average, op), prescale=prescale_factor, postscale=postscale_factor,
    )  # fmt: skip
    tensors = _group(tensors)
    totals = reduce_group(request, tensors, compression)
    note_totals(tensors, totals, request.ranks)
    return [tag_total(total, request.ranks) for total in totals]


def allgather(
    tensor: Tensor,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Concatenates the ranks' tensors along the first dimension, in which they may differ.

    Args:
        tensor: This rank's input.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        ignore_name_scope: Whether to leave the current name scope out of `name`.
        process_set: The ranks that take part.

    Returns:
        The rows of all ranks, in rank order.

    Raises:
        tf.errors.InvalidArgumentError: An argument is invalid.
        tf.errors.FailedPreconditionError: The ranks disagree.
        tf.errors.UnknownError: A rank has failed.
    """
    return grouped_allgather([tensor], name, ignore_name_scope, process_set)[0]


def grouped_allgather(
    tensors: Iterable[Tensor],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    """Runs `allgather` on several tensors as one operation.

    Args:
        tensors: This rank's inputs.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        ignore_name_scope: Whether to leave the current name scope out of `name`.
        process_set: The ranks that take part.

    Returns:
        A result for each tensor.

    Raises:
        tf.errors.InvalidArgumentError: An argument is invalid.
        tf.errors.FailedPreconditionError: The ranks disagree.
        tf.errors.UnknownError: A rank has failed.
    """
    return run(_request("allgather", name, ignore_name_scope, process_set), _group(tensors))


def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Copies a tensor from one rank to all.

    Args:
        tensor: This rank's input.
        root_rank: The rank to copy from, numbered within the whole job.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        ignore_name_scope: Whether to leave the current name scope out of `name`.
        process_set: The ranks that take part.

    Returns:
        The root's tensor.

    Raises:
        tf.errors.InvalidArgumentError: An argument is invalid.
        tf.errors.FailedPreconditionError: The ranks disagree.
        tf.errors.UnknownError: A rank has failed.
    """
    request = _request("broadcast", name, ignore_name_scope, process_set, root=root_rank)
    return run(request, [tensor])[0]


def alltoall(
    tensor: Tensor,
    splits: Tensor | Sequence[int] | None = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Tensor | tuple[Tensor, Tensor]:
    """Sends some rows to each rank, and concatenates the rows that arrive.

    Args:
        tensor: This rank's input.
        splits: How many rows to send to each rank. By default all get equally many.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        ignore_name_scope: Whether to leave the current name scope out of `name`.
        process_set: The ranks that take part.

    Returns:
        The rows. With `splits`, a pair of the rows and how many came from each rank.

    Raises:
        tf.errors.InvalidArgumentError: An argument is invalid.
        tf.errors.FailedPreconditionError: The ranks disagree.
        tf.errors.UnknownError: A rank has failed.
    """
    counts = tf.zeros([0], tf.int32) if splits is None else tf.convert_to_tensor(splits)
    if not counts.dtype.is_integer:
        raise TypeError(f"splits must be integers, not {counts.dtype.name}")
    request = _request("alltoall", name, ignore_name_scope, process_set)
    rows, received = run(request, [tensor, tf.cast(counts, tf.int32)])
    return rows if splits is None else (rows, received)


def reducescatter(
    tensor: Tensor,
    device_dense: str = "",
    compression: Compressor = Compression.none,
    op: int = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """Reduces the tensor over the ranks, and splits the result's rows among them.

    Args:
        tensor: This rank's input.
        device_dense: Has no effect.
        compression: How to compress the data in transit, such as `Compression.fp16`.
        op: Average, Sum, Min, Max or Product.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        process_set: The ranks that take part.
        ignore_name_scope: Whether to leave the current name scope out of `name`.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.

    Returns:
        This rank's rows. If they do not divide evenly, the first ranks get one more.

    Raises:
        tf.errors.InvalidArgumentError: An argument is invalid.
        tf.errors.FailedPreconditionError: The ranks disagree.
        tf.errors.UnknownError: A rank has failed.
    """
    return grouped_reducescatter(
        [tensor], device_dense, compression, op, process_set, prescale_factor, postscale_factor,
        name=name, ignore_name_scope=ignore_name_scope,
    )[0]  # fmt: skip


def grouped_reducescatter(
    tensors: Iterable[Tensor],
    device_dense: str = "",
    compression: Compressor = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    *,
    name: str | None = None,
    ignore_name_scope: bool = False,
) -> list[Tensor]:
    """Runs `reducescatter` on several tensors as one operation.

    Args:
        tensors: This rank's inputs.
        device_dense: Has no effect.
        compression: How to compress the data in transit, such as `Compression.fp16`.
        op: Average, Sum, Min, Max or Product.
        process_set: The ranks that take part.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        ignore_name_scope: Whether to leave the current name scope out of `name`.

    Returns:
        A result for each tensor.

    Raises:
        tf.errors.InvalidArgumentError: An argument is invalid.
        tf.errors.FailedPreconditionError: The ranks disagree.
        tf.errors.UnknownError: A rank has failed.
    """
    request = _request(
        "reducescatter", name, ignore_name_scope, process_set,
        op=op, prescale=prescale_factor, postscale=postscale_factor,
    )  # fmt: skip
    tensors = list(map(tf.convert_to_tensor, _group(tensors)))
    shares = reduce_group(request, tensors, compression)
    note_totals(tensors, shares, request.ranks)
    return [tag(share, frozenset([request.ranks])) for share in shares]


def barrier(process_set: ProcessSet = global_process_set) -> tf.Operation | None:
    """Waits until all ranks have called it.

    Args:
        process_set: The ranks that take part.

    Returns:
        In a graph, the op that waits.

    Raises:
        tf.errors.UnknownError: A rank has failed.
    """
    return start(Request("barrier", None, ranks_of(process_set)), []).wait()


def join() -> Tensor:
    """Lets the others go on without this rank until all have joined.

    The ranks that took fewer steps then get the trained model from the one that took the most. In a
    graph, that happens when the function call or the Session's run has ended.

    Returns:
        The last rank to join.

    Raises:
        RuntimeError: The job has sharded tables, and the call is inside a graph.
    """
    if _native.sparse.has_had_tables() and not is_compiling():  # Under XLA, start() raises instead.
        if not tf.executing_eagerly():
            raise RuntimeError("a rank that has joined serves its tables: call join() eagerly")
        with as_op_errors():
            last = tf.constant(join_and_serve())
    else:
        [last] = start(Request("join", None, ()), [tf.constant(0)]).wait()
    count_runs(_catch_up)
    return last


def _catch_up(_joins: int) -> None:
    with as_op_errors():
        catch_up()
