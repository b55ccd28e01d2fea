"""Finds out whether all ranks hold the same keys, at the cost of one tiny allreduce at most."""

import functools
import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from roundel import _native
from roundel.common._process_sets import Ranks, members_of


class KeyAgreement(NamedTuple):
    maxima: list[int]
    keys_by_rank: dict[int, set[str]] | None
    """None if all ranks hold the same keys. Ranks that have joined are left out."""


@functools.lru_cache(maxsize=8)
def _encode(keys: tuple[str, ...]) -> tuple[bytes, int]:
    """Returns the keys as text, and its hash. Most steps have the keys of the one before."""
    text = json.dumps(sorted(keys)).encode()
    return text, int.from_bytes(hashlib.blake2b(text, digest_size=7).digest(), "little")


def agree_on_keys(
    label: str, keys: Iterable[str], values: Sequence[int] = (), ranks: Ranks = ()
) -> KeyAgreement:
    """Compares the ranks' keys, and gives the maximum of each of `values` over the ranks."""
    text, digest = _encode(tuple(keys))
    members = members_of(ranks)
    highest, negated_lowest, *maxima = _native.maxima([digest, -digest, *values], label, members)
    if highest == -negated_lowest:
        return KeyAgreement(maxima, None)
    texts = _native.exchange(text, label, members)
    return KeyAgreement(maxima, {rank: set(json.loads(theirs)) for rank, theirs in texts.items()})


def tag_shape(content: bytes) -> tuple[int, int]:
    """Returns an empty shape that encodes a hash.

    The engine compares shapes across ranks anyway.
    """
    return 0, int.from_bytes(hashlib.blake2b(content, digest_size=3).digest(), "little")
