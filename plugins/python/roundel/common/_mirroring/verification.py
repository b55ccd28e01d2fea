"""Mirrored variables: ordinary variables that hold the same bits on all ranks."""

import collections
import itertools
from collections.abc import Callable, Iterable, Mapping

from roundel.common._mirroring.key_agreement import agree_on_keys
from roundel.common._process_sets import Ranks
from roundel.common.exceptions import HorovodInternalError

DRIFTED = "Mirrored variables have drifted apart"
_MOST_LISTED = 20


def require_same_names(what: str, names: Iterable[str], ranks: Ranks = ()) -> None:
    """Raises on all ranks if some lack a name. Its broadcast would otherwise wait forever."""
    by_rank = agree_on_keys("roundel.names", names, ranks=ranks).keys_by_rank
    if by_rank is None:
        return
    name = min(set.union(*by_rank.values()) - set.intersection(*by_rank.values()))
    lacking = [rank for rank, theirs in by_rank.items() if name not in theirs]
    raise HorovodInternalError(f"Mismatched {what}: {name!r} is missing on ranks {lacking}")


def find_differences(
    checksums: Mapping[str, object], ranks: Ranks = ()
) -> dict[str, list[list[int]]]:
    """For each name that differs, the groups of ranks that agree on it, the largest first."""
    items = [f"{checksum}\0{name}" for name, checksum in checksums.items()]
    by_rank = agree_on_keys("roundel.checksums", items, ranks=ranks).keys_by_rank or {}
    tables = {
        rank: {name: value for value, _, name in (item.partition("\0") for item in theirs)}
        for rank, theirs in by_rank.items()
    }
    differences = {}
    for name in sorted(set().union(*tables.values())):
        groups = collections.defaultdict(list)
        for rank, table in tables.items():
            groups[table.get(name)].append(rank)
        if len(groups) > 1:
            differences[name] = sorted(groups.values(), key=len, reverse=True)
    return differences


def describe_differences(differences: Mapping[str, list[list[int]]]) -> str:
    lines = [
        f"  {name!r}: ranks {sorted(itertools.chain(*others))} differ from ranks {usual}"
        for name, (usual, *others) in itertools.islice(differences.items(), _MOST_LISTED)
    ]
    if len(differences) > _MOST_LISTED:
        lines.append(f"  ... and {len(differences) - _MOST_LISTED} more")
    return "\n".join(lines)


def verify(
    checksums: Mapping[str, object],
    ranks: Ranks = (),
    when: str = "",
    label: Callable[[str], str] = str,
) -> None:
    """Raises on all ranks, unless all have the same checksum under each name."""
    if differences := find_differences(checksums, ranks):
        differences = {label(name): groups for name, groups in differences.items()}
        raise HorovodInternalError(f"{DRIFTED}{when}:\n{describe_differences(differences)}")
