"""Finds out whether all ranks hold the same names, at the cost of one tiny allreduce if so."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from roundel.common._ops import Max
from roundel.torch._blocking import allgather, allreduce_


class Census(NamedTuple):
    maxima: list[int]
    names_by_rank: list[set[str]] | None
    """None if all ranks hold the same names."""


def take_census(label: str, names: Iterable[str], values: Sequence[int] = ()) -> Census:
    """Also gives the maximum of each of `values` over the ranks."""
    line = json.dumps(sorted(names)).encode() + b"\n"
    digest = int.from_bytes(hashlib.blake2b(line, digest_size=7).digest(), "little")
    status = torch.tensor([digest, -digest, *values], dtype=torch.int64, device="cpu")
    highest, negated_lowest, *maxima = allreduce_(status, name=label, op=Max).tolist()
    if highest == -negated_lowest:
        return Census(maxima, None)
    lines = allgather(torch.frombuffer(bytearray(line), dtype=torch.uint8), name=label)
    return Census(maxima, [set(json.loads(text)) for text in bytes(lines.tolist()).splitlines()])
