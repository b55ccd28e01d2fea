"""Takes a whole table out of a checkpoint."""

from roundel import _native
from roundel.common._types import StrPath


def export(checkpoint: StrPath, table: str, file: StrPath) -> None:
    """Writes the table's "weight", and a dynamic one's sorted "keys", as one safetensors file.

    Args:
        checkpoint: The checkpoint's folder.
        table: The table's name in the checkpoint.
        file: The file to write.

    Raises:
        ValueError: The checkpoint has no such table.
        OSError: A file cannot be read or written.
    """
    _native.sparse.export_table(checkpoint, table, file)
