"""What a compressor is, in any framework."""

from collections.abc import Callable
from typing import Any, ClassVar, Protocol

from roundel.common._ops import UNCOMPRESSED


class Compressor(Protocol):
    def compress(self, tensor: Any, /) -> tuple[Any, Any]: ...

    def decompress(self, tensor: Any, context: Any, /) -> Any: ...


class Unchanged:
    @staticmethod
    def compress(tensor: Any) -> tuple[Any, None]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, context: None) -> Any:
        return tensor


_built_in: list[tuple[object, int]] = []


class Casting:
    """Makes float32 and float64 travel in 16 bits. An adapter's subclasses set the attributes.

    The engine does this itself while it copies. The methods are for sparse tensors and for scripts.
    """

    _wide: ClassVar[tuple[object, ...]]
    _dtype: ClassVar[object]
    _cast: ClassVar[Callable[..., Any]]
    _in_engine: ClassVar[int]

    def __init_subclass__(cls) -> None:
        # A program's subclass may have changed the methods, so the engine cannot stand in for it.
        if "_in_engine" in vars(cls):
            _built_in.append((cls, cls._in_engine))

    @classmethod
    def compress(cls, tensor: Any) -> tuple[Any, Any]:
        return cls._cast(tensor, cls._dtype) if tensor.dtype in cls._wide else tensor, tensor.dtype

    @classmethod
    def decompress(cls, tensor: Any, context: Any) -> Any:
        return cls._cast(tensor, context)


def require_compressor(compression: object) -> None:
    if not (hasattr(compression, "compress") and hasattr(compression, "decompress")):
        raise TypeError(
            "compression must be Compression.none, fp16, bf16 or an object with compress and "
            f"decompress, not {compression!r}"
        )


def split_compressor(compression: Compressor) -> tuple[int, Compressor]:
    """What the engine is to do while it copies, and the compressor that must run before it."""
    for kind, in_engine in _built_in:  # The compiler of PyTorch 2.1 cannot trace getattr.
        if compression is kind:
            return in_engine, Unchanged
    require_compressor(compression)
    return UNCOMPRESSED, compression
