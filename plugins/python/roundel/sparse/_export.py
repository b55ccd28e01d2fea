"""Takes a whole table out of a checkpoint."""

from roundel import _native
from roundel.common._types import StrPath


def export(checkpoint: StrPath, table: str, file: StrPath) -> None:
    """Writes the table's "weight", and a dynamic one's sorted "keys", as one safetensors file."""
    _native.sparse.export_table(checkpoint, table, file)
