"""Allreduce in all its forms. Leave the tensors of an asynchronous one alone until it has ended."""

from collections.abc import Iterable

from torch import Tensor

from roundel import _native
from roundel.common._compression import Compressor
from roundel.common._ops import Request, choose_op
from roundel.common._process_sets import ProcessSet, global_process_set, ranks_of
from roundel.torch._compat import is_dynamo_compiling
from roundel.torch._compression import Compression
from roundel.torch._ops import user_reductions
from roundel.torch._ops.dispatch import (
    NOT_SIMPLE,
    Handle,
    as_group,
    begin,
    begin_in_place,
    only,
    run_reduction,
    synchronize,
)


def _request(
    average: bool | None,
    name: str | None,
    op: int | None,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
) -> Request:
    return Request(
        "allreduce", name, ranks_of(process_set), choose_op(average, op), prescale, postscale
    )


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Computes `postscale_factor * op(prescale_factor * tensor)` over the ranks.

    Args:
        tensor: This rank's input.
        average: The older form of `op`: True for Average, False for Sum.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        compression: How to compress the data in transit, such as `Compression.fp16`.
        op: Average (the default), Sum, Adasum, Min, Max or Product.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part.

    Returns:
        A new tensor, which is the same on all ranks. It is differentiable.

    Raises:
        ValueError: An argument is invalid.
        HorovodInternalError: The ranks disagree, or one has failed.
    """
    request = _request(average, name, op, prescale_factor, postscale_factor, process_set)
    return run_reduction(request, [tensor], compression)[0]


def allreduce_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Runs `allreduce` in place.

    Args:
        tensor: This rank's input.
        average: The older form of `op`: True for Average, False for Sum.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        op: Average (the default), Sum, Adasum, Min, Max or Product.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part.

    Returns:
        The same tensor.

    Raises:
        ValueError: An argument is invalid.
        HorovodInternalError: The ranks disagree, or one has failed.
    """
    # The fast path is inlined here, since one more Python call would add a tenth to its time.
    handle = NOT_SIMPLE
    if process_set is global_process_set and not (
        is_dynamo_compiling() or user_reductions.is_watching
    ):
        chosen = op if average is None and op is not None else choose_op(average, op)
        handle = _native.allreduce_if_simple(
            tensor, name, chosen, prescale_factor, postscale_factor, True
        )
    if handle == NOT_SIMPLE:
        request = _request(average, name, op, prescale_factor, postscale_factor, process_set)
        synchronize(begin_in_place(request, [tensor], only))
    elif handle >= 0:
        _native.synchronize(handle)
    return tensor


def allreduce_async(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Starts `allreduce`. Do not change the tensor until the operation has ended.

    Args:
        tensor: This rank's input.
        average: The older form of `op`: True for Average, False for Sum.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        op: Average (the default), Sum, Adasum, Min, Max or Product.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part.

    Returns:
        A handle, for which `synchronize` returns the result.

    Raises:
        ValueError: An argument is invalid. `synchronize` raises the errors of the operation.
    """
    return begin(
        _request(average, name, op, prescale_factor, postscale_factor, process_set), [tensor], only
    )


def allreduce_async_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Starts `allreduce_`. Do not use the tensor until the operation has ended.

    Args:
        tensor: This rank's input.
        average: The older form of `op`: True for Average, False for Sum.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        op: Average (the default), Sum, Adasum, Min, Max or Product.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part.

    Returns:
        A handle, for which `synchronize` returns the same tensor.

    Raises:
        ValueError: An argument is invalid. `synchronize` raises the errors of the operation.
    """
    if process_set is global_process_set and not (
        is_dynamo_compiling() or user_reductions.is_watching
    ):
        chosen = op if average is None and op is not None else choose_op(average, op)
        handle = _native.allreduce_if_simple(
            tensor, name, chosen, prescale_factor, postscale_factor, False
        )
        if handle >= 0:
            return handle
    request = _request(average, name, op, prescale_factor, postscale_factor, process_set)
    return begin_in_place(request, [tensor], only)


def grouped_allreduce(
    tensors: Iterable[Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    """Runs `allreduce` on several tensors as one operation: all are reduced, or none is.

    Args:
        tensors: This rank's inputs.
        average: The older form of `op`: True for Average, False for Sum.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        compression: How to compress the data in transit, such as `Compression.fp16`.
        op: Average (the default), Sum, Adasum, Min, Max or Product.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part.

    Returns:
        A new tensor for each input.

    Raises:
        ValueError: An argument is invalid.
        HorovodInternalError: The ranks disagree, or one has failed.
    """
    request = _request(average, name, op, prescale_factor, postscale_factor, process_set)
    return run_reduction(request, as_group(tensors), compression)


def grouped_allreduce_(
    tensors: Iterable[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    """Runs `grouped_allreduce` in place.

    Args:
        tensors: This rank's inputs.
        average: The older form of `op`: True for Average, False for Sum.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        op: Average (the default), Sum, Adasum, Min, Max or Product.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part.

    Returns:
        The same tensors.

    Raises:
        ValueError: An argument is invalid.
        HorovodInternalError: The ranks disagree, or one has failed.
    """
    group = as_group(tensors)
    synchronize(
        grouped_allreduce_async_(
            group, average, name, op, prescale_factor, postscale_factor, process_set
        )
    )
    return group


def grouped_allreduce_async(
    tensors: Iterable[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Starts `grouped_allreduce`. Do not change the tensors until the operation has ended.

    Args:
        tensors: This rank's inputs.
        average: The older form of `op`: True for Average, False for Sum.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        op: Average (the default), Sum, Adasum, Min, Max or Product.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part.

    Returns:
        A handle, for which `synchronize` returns the list of results.

    Raises:
        ValueError: An argument is invalid. `synchronize` raises the errors of the operation.
    """
    request = _request(average, name, op, prescale_factor, postscale_factor, process_set)
    return begin(request, as_group(tensors), list)


def grouped_allreduce_async_(
    tensors: Iterable[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Starts `grouped_allreduce_`. Do not use the tensors until the operation has ended.

    Args:
        tensors: This rank's inputs.
        average: The older form of `op`: True for Average, False for Sum.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        op: Average (the default), Sum, Adasum, Min, Max or Product.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part.

    Returns:
        A handle, for which `synchronize` returns the same tensors.

    Raises:
        ValueError: An argument is invalid. `synchronize` raises the errors of the operation.
    """
    request = _request(average, name, op, prescale_factor, postscale_factor, process_set)
    return begin_in_place(request, as_group(tensors), list)
