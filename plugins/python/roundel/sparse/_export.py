"""Takes a whole table out of a checkpoint."""

import os

from roundel import _native

Path = str | os.PathLike[str]


def export(checkpoint: Path, table: str, file: Path) -> None:
    """Writes the table's "weight", and a dynamic one's sorted "keys", as one safetensors file."""
    _native.sparse.export_table(checkpoint, table, file)
