"""What a compressor is, in any framework."""

from typing import Any, Protocol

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


def require_compressor(compression: object) -> None:
    if not (hasattr(compression, "compress") and hasattr(compression, "decompress")):
        raise TypeError(
            "compression must be Compression.none, fp16, bf16 or an object with compress and "
            f"decompress, not {compression!r}"
        )


def split_compressor(compression: Compressor) -> tuple[int, Compressor]:
    """What the engine is to do while it copies, and the compressor that must run before it.

    Only an adapter's own classes have `_in_engine`: a subclass may have changed the methods.
    """
    require_compressor(compression)
    in_engine = getattr(compression, "__dict__", {}).get("_in_engine")
    return (UNCOMPRESSED, compression) if in_engine is None else (in_engine, Unchanged)
