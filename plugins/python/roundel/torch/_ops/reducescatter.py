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
    """Returns this rank's share of the rows of an allreduce. The first ranks get the remainder."""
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
    """Starts `reducescatter`, and returns a handle for `synchronize`."""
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
    """`reducescatter` on several tensors as one operation."""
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
    """Starts `grouped_reducescatter`."""
    request = _request(name, op, process_set, prescale_factor, postscale_factor)
    return begin(request, as_group(tensors), list)
