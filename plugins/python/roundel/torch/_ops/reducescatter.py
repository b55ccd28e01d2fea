"""Reducescatter in all its forms."""

from collections.abc import Iterable

from torch import Tensor

from roundel.common._compression import Compressor
from roundel.common._ops import Average, Request, choose_op
from roundel.common._process_sets import ProcessSet, global_process_set, ranks_of
from roundel.torch._compression import Compression
from roundel.torch._ops.dispatch import Handle, as_group, begin, only, run_reduction


def _request(
    name: str | None, op: int | None, process_set: ProcessSet, prescale: float, postscale: float
) -> Request:
    return Request(
        "reducescatter", name, ranks_of(process_set), choose_op(None, op), prescale, postscale
    )


def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int | None = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """Reduces the tensor over the ranks, and splits the result's rows among them.

    Args:
        tensor: This rank's input.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        compression: How to compress the data in transit, such as `Compression.fp16`.
        op: Average, Sum, Min, Max or Product.
        process_set: The ranks that take part.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.

    Returns:
        This rank's rows. If they do not divide evenly, the first ranks get one more.

    Raises:
        ValueError: An argument is invalid.
        HorovodInternalError: The ranks disagree, or one has failed.
    """
    request = _request(name, op, process_set, prescale_factor, postscale_factor)
    return run_reduction(request, [tensor], compression)[0]


def reducescatter_async(
    tensor: Tensor,
    name: str | None = None,
    op: int | None = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Handle:
    """Starts `reducescatter`. Do not change the tensor until the operation has ended.

    Args:
        tensor: This rank's input.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        op: Average, Sum, Min, Max or Product.
        process_set: The ranks that take part.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.

    Returns:
        A handle, for which `synchronize` returns the result.

    Raises:
        ValueError: An argument is invalid. `synchronize` raises the errors of the operation.
    """
    request = _request(name, op, process_set, prescale_factor, postscale_factor)
    return begin(request, [tensor], only)


def grouped_reducescatter(
    tensors: Iterable[Tensor],
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int | None = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    """Runs `reducescatter` on several tensors as one operation.

    Args:
        tensors: This rank's inputs.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        compression: How to compress the data in transit, such as `Compression.fp16`.
        op: Average, Sum, Min, Max or Product.
        process_set: The ranks that take part.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.

    Returns:
        A result for each tensor.

    Raises:
        ValueError: An argument is invalid.
        HorovodInternalError: The ranks disagree, or one has failed.
    """
    request = _request(name, op, process_set, prescale_factor, postscale_factor)
    return run_reduction(request, as_group(tensors), compression)


def grouped_reducescatter_async(
    tensors: Iterable[Tensor],
    name: str | None = None,
    op: int | None = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Handle:
    """Starts `grouped_reducescatter`. Do not change the tensors until the operation has ended.

    Args:
        tensors: This rank's inputs.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        op: Average, Sum, Min, Max or Product.
        process_set: The ranks that take part.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.

    Returns:
        A handle, for which `synchronize` returns the list of results.

    Raises:
        ValueError: An argument is invalid. `synchronize` raises the errors of the operation.
    """
    request = _request(name, op, process_set, prescale_factor, postscale_factor)
    return begin(request, as_group(tensors), list)
