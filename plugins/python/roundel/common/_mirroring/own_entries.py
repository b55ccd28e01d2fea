"""Tells a rank's own settings from the state next to them, in the objects that `mirror` copies.

Both differ between the ranks after the root has loaded a checkpoint, so the names decide.
"""

import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

from roundel import _native
from roundel.common._mirroring import attributes


def _with_word(words: str) -> re.Pattern[str]:
    return re.compile(f"(.*_)?({words})(_.*)?", re.IGNORECASE)


_DEVICE = re.compile(r"(.*_)?((device|gpu)s?(_ids?|_index)?|pid|host(name)?)", re.IGNORECASE)
_ROLE = _with_word(
    "main|master|chief|leader|primary|root|rank0?|(global|process)_zero|verbose|"
    "(should|can|do|is)_(save|log|write|print|saver|logger|writer)"
)
_NUMBERED = _with_word("rank|seed|worker|process|shard|node")
_DATA_WORDS = "data|dataset|shard|files|indices|samples|inputs|features|images|x"
_SPLITS = "train(ing)?|val(id(ation)?)?|eval|test|local|own|my|rank|shard"
_DATA = re.compile(f"_*(({_SPLITS})_)*({_DATA_WORDS})(_({_SPLITS}|{_DATA_WORDS}))*", re.IGNORECASE)
"""A name with any other word, such as `running_features` or `data_mean`, counts as state."""
_MOST_SETTINGS = 256
"""A larger dict is data, not settings: a vocabulary may well hold the word "device"."""


class RankNumbers(NamedTuple):
    rank: int
    local_rank: int
    cross_rank: int


def own_place() -> RankNumbers:
    return RankNumbers(_native.rank(), _native.local_rank(), _native.cross_rank())


def _length(value: object) -> int:
    """Returns the length of a list, a tuple or an array that needs no gradient, and otherwise 0."""
    if isinstance(value, list | tuple):
        return len(value)
    is_array = hasattr(type(value), "__dlpack__") and not getattr(value, "requires_grad", False)
    return next(iter(getattr(value, "shape", ())), 0) if is_array else 0


def _is_data(key: object, value: object) -> bool:
    return isinstance(key, str) and bool(_DATA.fullmatch(key) and _length(value))


def _is_own(key: object, value: object) -> bool:
    """Whether it is the rank's device, its role or its share of the data."""
    if not isinstance(key, str):
        return False
    is_flag = isinstance(value, bool) or (key == "verbose" and isinstance(value, int))
    return bool(
        _DEVICE.fullmatch(key) or (is_flag and _ROLE.fullmatch(key)) or _is_data(key, value)
    )


def shared_entries(owner: object) -> dict[Any, object]:
    return {k: v for k, v in attributes.entries_of(owner).items() if not _is_own(k, v)}


def _is_made_of_rank(key: object, own: object, roots: object, root: RankNumbers) -> bool:
    """Whether this rank's value differs from the root's only by the rank number.

    Examples are `seed + rank` and "logs/1".
    """
    pairs = {pair for pair in zip(own_place(), root, strict=True) if pair[0] != pair[1]}
    if isinstance(own, str | PurePath) and isinstance(roots, str | PurePath):
        ours, theirs = (re.split(r"(\d+)", str(text)) for text in (own, roots))
        return len(ours) == len(theirs) and all(
            a == b or (a.isdecimal() and b.isdecimal() and (int(a), int(b)) in pairs)
            for a, b in zip(ours, theirs, strict=True)
        )
    if type(own) is int and type(roots) is int and _NUMBERED.fullmatch(str(key)):
        strides = [10**power for power in range(7)]
        return any(own - roots == (a - b) * stride for a, b in pairs for stride in strides)
    return False


def keeping_own(
    own: Mapping[Any, object], roots: Mapping[Any, Any], root: RankNumbers
) -> dict[Any, Any]:
    """Returns the root's entries, with this rank's in place of those that are its own."""
    # An entry with the same length as this rank's data, such as its labels, stays with the data.
    lengths = {_length(value) for key, value in own.items() if _is_data(key, value)}
    kept = {k: v for k, v in own.items() if _is_own(k, v) or (lengths and _length(v) in lengths)}
    for key in own.keys() & roots.keys():
        ours, theirs = own[key], roots[key]
        if isinstance(ours, dict) and isinstance(theirs, dict) and len(ours) <= _MOST_SETTINGS:
            theirs.update(keeping_own(ours, theirs, root))
        elif _is_made_of_rank(key, ours, theirs, root):
            kept[key] = ours
    return {**roots, **kept}
