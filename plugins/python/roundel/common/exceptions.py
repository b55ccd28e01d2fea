"""Exception types, under the names that Horovod scripts catch."""

__all__ = ["HorovodInternalError", "HorovodVersionMismatchError", "HostsUpdatedInterrupt"]


class HorovodInternalError(RuntimeError):
    """A collective failed: the ranks disagree, are deadlocked, or one of them has gone."""


class HostsUpdatedInterrupt(RuntimeError):
    """An elastic job's hosts have changed. Let it propagate to `hvd.elastic.run`.

    Args:
        skip_sync: Stored as an attribute, for Horovod's scripts. It has no effect.
    """

    def __init__(self, skip_sync: bool = False) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync


class HorovodVersionMismatchError(ImportError):
    """Defined for scripts that catch it. It is never raised: no build is tied to a framework."""
