"""Compares the numbers that steer an optimizer, such as its learning rate and the loss scale.

Each step sends only their digest, inside a message that travels anyway.
"""

import array
import collections
import hashlib
import math
from collections.abc import Iterable, Mapping

from roundel.common._exchange import exchange_json
from roundel.common._process_sets import Ranks
from roundel.common.exceptions import HorovodInternalError

TOLERANCE = 1e-6
_MOST_LISTED = 5
CAUSES = (
    "Probably a scheduler or a scaler was loaded on one rank and not given to mirror(), steps on a "
    "rank's own loss where it needs an allreduced one, or does not run on all ranks, as after "
    "one has joined"
)


def digest(values: Iterable[float]) -> int:
    """Returns a hash of the values, of 56 bits."""
    packed = array.array("d", values).tobytes()
    return int.from_bytes(hashlib.blake2b(packed, digest_size=7).digest(), "little")


def _is_close(value: float, reference: float) -> bool:
    both_nan = math.isnan(value) and math.isnan(reference)
    return both_nan or math.isclose(value, reference, rel_tol=TOLERANCE)


def _describe(name: str, by_rank: Mapping[int, float]) -> str:
    holders = collections.defaultdict(list)
    for rank, value in by_rank.items():
        holders[f"{value:.7g}"].append(rank)
    places = [f"{value} on ranks {ranks}" for value, ranks in holders.items()]
    return f"  {name} is {', '.join(places[:_MOST_LISTED])}"


def reconcile(values: Mapping[str, float], ranks: Ranks, step: int) -> dict[str, float]:
    """All ranks call it once their digests have differed.

    Args:
        values: This rank's, by the names that an error shows. A name that some ranks lack is
            compared among the others.
        ranks: Those that train together.
        step: The one that is about to be taken.

    Returns:
        The lowest rank's value for each name under which this rank's differs by rounding.

    Raises:
        HorovodInternalError: On all ranks, for any larger difference.
    """
    by_name: dict[str, dict[int, float]] = collections.defaultdict(dict)
    for rank, theirs in exchange_json(values, "roundel.settings", ranks).items():
        for name, value in theirs.items():
            by_name[name][rank] = value
    first = {name: by_rank[min(by_rank)] for name, by_rank in by_name.items()}
    lines = [
        _describe(name, by_rank)
        for name, by_rank in by_name.items()
        if not all(_is_close(value, first[name]) for value in by_rank.values())
    ]
    if lines:
        listed = "\n".join(lines[:_MOST_LISTED])
        raise HorovodInternalError(
            f"Mismatched hyperparameters in step {step}:\n{listed}\n{CAUSES}"
        )
    return {name: first[name] for name, value in values.items() if value != first[name]}
