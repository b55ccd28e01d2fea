"""The handlers of plugins/xla; see handlers.hpp there."""

import ctypes
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Final

from roundel import _native

COLLECTIVE: Final = "roundel_collective"
REFUSAL: Final = "roundel_refusal"
COUNT: Final = "roundel_count"
MARK: Final = "roundel: "
"""Marks the start of the engine's message in XLA's errors."""


@functools.cache
def library() -> ctypes.CDLL:
    path = Path(_native.__file__).parent / "lib" / "libroundel_xla.so"
    if not path.exists():
        raise ImportError(
            "this Roundel was built without jaxlib, which has a header that its XLA handlers need: "
            "install jaxlib, then build Roundel again"
        )
    loaded = ctypes.CDLL(str(path))
    loaded.roundel_xla_handler.restype = ctypes.c_void_p
    loaded.roundel_xla_counter.restype = ctypes.POINTER(ctypes.c_int32)
    loaded.roundel_xla_register.restype = ctypes.c_char_p
    return loaded


def refusal(message: str, labels: Iterable[str]) -> dict[str, str]:
    """Returns the attributes for a call of the REFUSAL handler, which fails with this message."""
    return {"message": message, "labels": "\n".join(map(ascii, labels))}
