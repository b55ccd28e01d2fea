"""`join`, which also serves sharded tables and copies the trained model to the other ranks."""

from roundel import _native
from roundel.common._mirroring.guard import catch_up
from roundel.sparse._shard import join_and_serve


def join(device: int = -1) -> int:
    """Lets the others go on without this rank until all have joined.

    The ranks that took fewer steps then get the trained model from the one that took the most.

    Args:
        device: Has no effect, since a joined rank needs no tensors.

    Returns:
        The last rank to join.

    Raises:
        HorovodInternalError: The ranks disagree, or one has failed.
    """
    last = join_and_serve() if _native.sparse.has_had_tables() else _native.join(None)
    catch_up()
    return last
