"""Exception types, under the names that Horovod scripts catch."""

__all__ = ["HorovodInternalError"]


class HorovodInternalError(RuntimeError):
    """A collective failed: the ranks disagree about it, or one of them has gone."""
