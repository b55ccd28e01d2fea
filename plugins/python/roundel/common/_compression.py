"""What a compressor is, in any framework."""

from typing import Any, Protocol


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
