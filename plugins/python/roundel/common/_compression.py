"""The compressors, which shrink a tensor for the time of a reduction, in any framework."""

from types import ModuleType
from typing import Any, ClassVar, Protocol, TypeVar

from roundel.common._ops import AS_BFLOAT16, AS_FLOAT16, UNCOMPRESSED
from roundel.common._types import Function

T = TypeVar("T")


class Compressor(Protocol):
    """What a `compression` argument takes. The tensors are those of the adapter's framework."""

    def compress(self, tensor: Any, /) -> tuple[Any, Any]: ...

    def decompress(self, tensor: Any, context: Any, /) -> Any: ...


class Unchanged:
    """Sends tensors as they are."""

    @staticmethod
    def compress(tensor: T) -> tuple[T, None]:
        """Does nothing.

        Args:
            tensor: The tensor to send.

        Returns:
            The tensor, and None as the context.
        """
        return tensor, None

    @staticmethod
    def decompress(tensor: T, context: None) -> T:
        """Does nothing.

        Args:
            tensor: The tensor that has arrived.
            context: Has no effect.

        Returns:
            The tensor.
        """
        return tensor


class Casting:
    """Sends float32 and float64 in 16 bits. `define_compression` makes the subclasses.

    The engine casts dense tensors itself while it copies them. These methods serve sparse tensors,
    and scripts that call them.
    """

    _wide: ClassVar[tuple[object, ...]]
    _dtype: ClassVar[object]
    _cast: ClassVar[Function]

    @classmethod
    def compress(cls, tensor: Any) -> tuple[Any, object]:
        """Casts float32 and float64 to 16 bits, and leaves other dtypes alone.

        Args:
            tensor: The tensor to send.

        Returns:
            The cast tensor, and its original dtype as the context.
        """
        return cls._cast(tensor, cls._dtype) if tensor.dtype in cls._wide else tensor, tensor.dtype

    @classmethod
    def decompress(cls, tensor: T, context: object) -> T:
        """Casts a tensor back.

        Args:
            tensor: The tensor that has arrived.
            context: The dtype that `compress` returned.

        Returns:
            The tensor in that dtype.
        """
        restored: T = cls._cast(tensor, context)
        return restored


class Compression:
    """The built-in compressors. Any object with `compress` and `decompress` works too.

    Attributes:
        none: Sends tensors as they are.
        fp16: Sends float32 and float64 as float16.
        bf16: Sends float32 and float64 as bfloat16.
    """

    none: Compressor
    fp16: Compressor
    bf16: Compressor


# The compressors whose work the engine can do, with its code for each. A program's subclass of one
# is not listed, since it may override the methods.
_built_in: list[tuple[object, int]] = []


def define_compression(module: str, dtypes: ModuleType, cast: Function) -> type[Compression]:
    """Makes an adapter's `Compression`.

    Args:
        module: The module in which pickles look for the classes. It must define `Compression`,
            `_Float16` and `_BFloat16`.
        dtypes: The framework's module that has `float16`, `bfloat16`, `float32` and `float64`.
        cast: Takes a tensor and a dtype.
    """

    def subclass(name: str, base: type, **attributes: object) -> type:
        return type(name, (base,), {"__module__": module, "__doc__": base.__doc__, **attributes})

    wide = (dtypes.float32, dtypes.float64)
    fp16 = subclass(
        "_Float16", Casting, _wide=wide, _cast=staticmethod(cast), _dtype=dtypes.float16
    )
    bf16 = subclass("_BFloat16", fp16, _dtype=dtypes.bfloat16)
    _built_in.extend([(fp16, AS_FLOAT16), (bf16, AS_BFLOAT16)])
    # `none` is set here because the compiler of PyTorch 2.1 traces only a class's own attributes.
    return subclass("Compression", Compression, none=Unchanged, fp16=fp16, bf16=bf16)


def require_compressor(compression: object) -> None:
    if not (hasattr(compression, "compress") and hasattr(compression, "decompress")):
        raise TypeError(
            "compression must be Compression.none, fp16, bf16 or an object with compress and "
            f"decompress, not {compression!r}"
        )


def split_compressor(compression: Compressor) -> tuple[int, Compressor]:
    """Returns the engine's code for a compression, and the compressor that Python must run."""
    for kind, in_engine in _built_in:  # The compiler of PyTorch 2.1 cannot trace getattr.
        if compression is kind:
            return in_engine, Unchanged
    require_compressor(compression)
    return UNCOMPRESSED, compression


def table_compression(compression: Compressor) -> int:
    """Returns the engine's code for a table's compression.

    Custom compressors are refused: rows are sent inside the engine, where no Python runs.
    """
    in_engine, custom = split_compressor(compression)
    if custom is not Unchanged:
        raise ValueError("a table's compression must be Compression.none, fp16 or bf16")
    return in_engine
