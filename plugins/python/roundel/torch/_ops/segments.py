"""Brings numbers from the host to a GPU, for consecutive segments of a vector. Nothing waits."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor


def upload(
    numbers: Sequence[object], device: torch.device, dtype: torch.dtype = torch.int64
) -> Tensor:
    return torch.tensor(numbers, dtype=dtype, device="cpu").to(device, non_blocking=True)


def starts_of(lengths: Sequence[int]) -> list[int]:
    """Returns where each segment starts, and then where the last one ends."""
    return [0, *itertools.accumulate(lengths)]


def for_each_element(
    lengths: Sequence[int], fields: Sequence[Sequence[int]], device: torch.device
) -> tuple[Tensor, ...]:
    """Repeats each segment's fields for all its elements, and returns one vector for each field.

    Segment `i` has `lengths[i]` elements, and the values `fields[i]`.
    """
    starts = starts_of(lengths)
    table = upload([starts[1:], *zip(*fields, strict=True)], device)
    segments = torch.searchsorted(table[0], torch.arange(starts[-1], device=device), right=True)
    return table[1:].index_select(1, segments).unbind()
