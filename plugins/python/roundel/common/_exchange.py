"""Gives each rank the small values of all ranks."""

import json
from typing import TypeVar

from roundel import _native
from roundel.common._process_sets import Ranks, members_of

T = TypeVar("T")


def exchange_json(value: T, name: str, ranks: Ranks = ()) -> dict[int, T]:
    """Returns the value of each rank that has not joined. A tuple comes back as a list."""
    texts = _native.exchange(json.dumps(value).encode(), name, members_of(ranks))
    return {rank: json.loads(text) for rank, text in texts.items()}
