"""The collectives, with the arguments that `horovod.keras` has."""

from roundel.common._compression import Compressor, Unchanged
from roundel.common._keras._types import Tensor, Value
from roundel.common._ops import Average, choose_op
from roundel.keras._backends.active import backend


def allreduce(
    value: Value,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: Compressor = Unchanged,
) -> Tensor:
    """Computes `postscale_factor * op(prescale_factor * value)` over the ranks.

    Args:
        value: This rank's input: anything that the back end can convert to a tensor.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        average: The older form of `op`: True for Average, False for Sum.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.
        op: Average (the default), Sum, Adasum, Min, Max or Product.
        compression: How to compress the data in transit, such as `Compression.fp16`.

    Returns:
        The result, which is the same on all ranks.

    Raises:
        Exception: What the back end's adapter raises for a bad argument, for ranks that disagree,
            or for a rank that has failed.
    """
    total = backend.adapter.allreduce(
        backend.to_tensor(value), name=name, op=choose_op(average, op), compression=compression,
        prescale_factor=prescale_factor, postscale_factor=postscale_factor,
    )  # fmt: skip
    return backend.evaluate(total)


def allgather(value: Value, name: str | None = None) -> Tensor:
    """Concatenates the ranks' values along the first dimension, in which they may differ.

    Args:
        value: This rank's input: anything that the back end can convert to a tensor.
        name: Pairs the call across ranks. Unnamed calls pair by order.

    Returns:
        The rows of all ranks, in rank order.

    Raises:
        Exception: What the back end's adapter raises for a bad argument, for ranks that disagree,
            or for a rank that has failed.
    """
    return backend.evaluate(backend.adapter.allgather(backend.to_tensor(value), name=name))


def broadcast(value: Value, root_rank: int, name: str | None = None) -> Tensor:
    """Copies a value from one rank to all.

    Args:
        value: This rank's input: anything that the back end can convert to a tensor.
        root_rank: The rank to copy from, numbered within the whole job.
        name: Pairs the call across ranks. Unnamed calls pair by order.

    Returns:
        The root's value.

    Raises:
        Exception: What the back end's adapter raises for a bad argument, for ranks that disagree,
            or for a rank that has failed.
    """
    copy = backend.adapter.broadcast(backend.to_tensor(value), root_rank, name=name)
    return backend.evaluate(copy)


def reducescatter(value: Value, name: str | None = None, op: int = Average) -> Tensor:
    """Reduces the value over the ranks, and splits the result's rows among them.

    Args:
        value: This rank's input: anything that the back end can convert to a tensor.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        op: Average, Sum, Min, Max or Product.

    Returns:
        This rank's rows. If they do not divide evenly, the first ranks get one more.

    Raises:
        Exception: What the back end's adapter raises for a bad argument, for ranks that disagree,
            or for a rank that has failed.
    """
    share = backend.adapter.reducescatter(backend.to_tensor(value), name=name, op=op)
    return backend.evaluate(share)


def broadcast_global_variables(root_rank: int) -> None:
    """Overwrites the global variables with the root's. Only Keras 2 in a v1 graph has any.

    Args:
        root_rank: The rank to copy from, numbered within the whole job.

    Raises:
        RuntimeError: The call is not in a v1 graph. Use `mirror` there.
    """
    backend.evaluate(backend.adapter.broadcast_global_variables(root_rank))
