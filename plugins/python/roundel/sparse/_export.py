"""Takes a whole table out of a checkpoint, or what has changed in it."""

import os
from collections.abc import Iterable

from roundel import _native
from roundel.common._types import StrPath


def _as_list(paths: StrPath | Iterable[StrPath]) -> list[StrPath]:
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def export(
    checkpoint: StrPath, table: str, file: StrPath, since: StrPath | Iterable[StrPath] | None = None
) -> None:
    """Writes the table's "weight", and a dynamic one's sorted "keys", as one safetensors file.

    Args:
        checkpoint: The checkpoint's folder.
        table: The table's name in the checkpoint.
        file: The file to write.
        since: An earlier export, or a list of one and its deltas. With it, the file is a delta: it
            has only the rows that have changed or come since, and the keys that have gone.

    Raises:
        ValueError: The checkpoint has no such table, or the files of `since` do not fit.
        OSError: A file cannot be read or written.
    """
    if since is None:
        _native.sparse.export_table(checkpoint, table, file)
    else:
        _native.sparse.export_delta(checkpoint, table, file, _as_list(since))


def apply_deltas(file: StrPath, deltas: StrPath | Iterable[StrPath]) -> None:
    """Brings an export up to date, in one step. It then equals a full export, bit for bit.

    Args:
        file: The export.
        deltas: A delta, or several in the order in which they were made.

    Raises:
        ValueError: A delta is missing, repeated, out of order or damaged. The file is unchanged.
        OSError: A file cannot be read or written.
    """
    _native.sparse.apply_deltas(file, _as_list(deltas))
