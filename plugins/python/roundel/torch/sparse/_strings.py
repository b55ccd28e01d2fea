"""Turns strings into the keys of dynamic tables."""

from typing import Any

import torch
from torch import Tensor

from roundel import _native
from roundel.torch._ops.dlpack import from_dlpack


def is_text(value: object) -> bool:
    """Whether it is a string, or lists or a NumPy array with nothing else."""
    if isinstance(value, list | tuple):
        return all(map(is_text, value))
    return isinstance(value, str) or getattr(getattr(value, "dtype", None), "kind", "") in (
        "U",
        "O",
    )


def keys_of(strings: Any) -> Tensor:
    """Returns the key under which a dynamic table holds each string. It needs no `init()`.

    Args:
        strings: A string, or nested lists or a NumPy array of them.

    Returns:
        An int64 tensor of the same shape.

    Raises:
        TypeError: An item is no string, or the lists differ in length.
    """
    items, shape = [strings.tolist() if hasattr(strings, "tolist") else strings], []
    while items and all(isinstance(item, list | tuple) for item in items):
        if len(lengths := set(map(len, items))) > 1:
            raise TypeError("the lists of strings must have one length: flatten them, with offsets")
        shape.append(lengths.pop())
        items = [inner for item in items for inner in item]
    if wrong := [item for item in items if not isinstance(item, str)]:
        raise TypeError(f"keys must be a tensor or strings, not {wrong[0]!r}")
    if not items:
        return torch.empty(shape, dtype=torch.int64, device="cpu")
    return from_dlpack(_native.sparse.keys_of(items)).view(shape)
