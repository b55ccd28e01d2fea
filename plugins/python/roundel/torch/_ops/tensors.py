"""Hands tensors to the engine and takes them from it, through DLPack."""

from collections.abc import Sequence

import torch
from torch import Tensor

from roundel import _native
from roundel.common._types import Capsule
from roundel.torch._ops.dlpack import from_dlpack, to_dlpack

DTYPES = {getattr(torch, name): name for name in _native.dtypes() if hasattr(torch, name)}
_REAL_DTYPES = {dtype for dtype in DTYPES if not dtype.is_complex}
_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def check_tensor(tensor: object, name: str | None) -> None:
    what = "the tensor" if name is None else f"tensor {name!r}"
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{what} must be a torch.Tensor, not {type(tensor).__name__}")
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise ValueError(
            f"{what} is sparse, nested or quantized, but collectives take dense tensors; "
            "see sparse_allreduce_async"
        )
    if not (tensor.is_cpu or tensor.is_cuda):
        raise ValueError(f"{what} is on {tensor.device}, but Roundel serves the CPU and CUDA")


def is_plain(tensor: Tensor) -> bool:
    """Whether the engine can use the tensor's memory as it is."""
    try:
        # DLPack would drop the lazy sign of a negative or conjugate view.
        return (
            tensor.is_contiguous()
            and (tensor.is_cpu or tensor.is_cuda)
            and not tensor.is_neg()
            and (tensor.dtype in _REAL_DTYPES or (tensor.dtype in DTYPES and not tensor.is_conj()))
        )
    except (AttributeError, RuntimeError):
        return False


def as_plain(tensor: Tensor, name: str | None, for_arithmetic: bool = False) -> Tensor:
    """Returns the tensor, or a copy that the engine can use.

    A dtype that the engine lacks is widened for arithmetic, and otherwise viewed as integers.
    """
    if is_plain(tensor):
        return tensor
    check_tensor(tensor, name)
    plain = tensor.detach().resolve_conj().resolve_neg().contiguous()
    if plain.dtype in DTYPES:
        return plain
    if not for_arithmetic:
        return plain.view(_SAME_SIZE[plain.element_size()])
    try:
        return plain.to(torch.complex64 if plain.is_complex() else torch.float32)
    except RuntimeError:
        raise ValueError(f"{plain.dtype} has no arithmetic, so it can only be moved") from None


def as_block(values: Tensor, order: list[int] | None, name: str | None) -> Tensor:
    return as_plain(values if order is None else values.permute(order), name)


def to_host_capsule(tensor: Tensor, name: str | None = None) -> Capsule:
    """Returns a capsule of the tensor in host memory, for code that reads its elements."""
    return to_dlpack(as_plain(tensor.detach(), name).cpu())


def from_plain(plain: Tensor, dtype: torch.dtype, for_arithmetic: bool) -> Tensor:
    if plain.dtype == dtype:
        return plain
    return plain.to(dtype) if for_arithmetic else plain.view(dtype)


def overlaps_itself(tensor: Tensor) -> bool:
    strides = tensor.stride()
    return any(strides[dim] == 0 and tensor.shape[dim] > 1 for dim in range(tensor.dim()))


def memory_order(tensor: Tensor) -> list[int] | None:
    """The dimensions from outermost to innermost, or None if that is their own order."""
    if tensor.is_contiguous() or overlaps_itself(tensor):
        return None
    # Written out, since torch.compile cannot sort by symbolic strides.
    strides = tensor.stride()
    order: list[int] = []
    for dim in range(len(strides)):
        order.insert(len([other for other in order if strides[other] >= strides[dim]]), dim)
    return order


def unpermute(block: Tensor, order: list[int]) -> Tensor:
    dims = range(len(order))
    return block.permute([place for dim in dims for place in dims if order[place] == dim])


def _with_layout_of(model: Tensor, result: Tensor) -> Tensor:
    order = memory_order(model)
    return result if order is None else unpermute(result.permute(order).contiguous(), order)


def with_layouts_of(inputs: Sequence[Tensor], results: list[Tensor]) -> list[Tensor]:
    """Gives each result the memory order of its input. Further results stay as they are."""
    count = len(inputs)
    return [_with_layout_of(inputs[i], results[i]) for i in range(count)] + results[count:]


def checksum(tensor: Tensor) -> str:
    """Returns a checksum of the tensor's dtype, shape and bits. Its strides do not matter."""
    bits = _native.checksum(to_host_capsule(tensor))
    return f"{tensor.dtype} {list(tensor.shape)} {bits}"


def empty(shape: int | Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Allocates a tensor in the arena, where a host's ranks can reduce it without copies.

    When the arena is full, this warns once and returns ordinary memory.

    Args:
        shape: The tensor's shape.
        dtype: By default, PyTorch's default dtype.

    Returns:
        An uninitialised tensor on the CPU.

    Raises:
        ValueError: The dtype is not supported, or `init()` has not been called.
    """
    dtype = torch.get_default_dtype() if dtype is None else dtype
    if dtype not in DTYPES:
        supported = ", ".join(DTYPES.values())
        raise ValueError(f"dtype {dtype!r} is not supported: the arena holds {supported}")
    extents = (shape,) if isinstance(shape, int) else shape
    return from_dlpack(_native.empty(extents, DTYPES[dtype]))


def in_arena(tensor: Tensor) -> bool:
    """Checks where a tensor's memory is.

    Args:
        tensor: A dense tensor.

    Returns:
        Whether it is in this rank's arena.

    Raises:
        TypeError: `tensor` is not a tensor.
        ValueError: It is not dense, or is on a device that Roundel does not serve.
    """
    check_tensor(tensor, None)
    return _native.in_arena(tensor.untyped_storage().data_ptr())
