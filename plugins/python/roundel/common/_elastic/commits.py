"""Writes and reads the commits of one state in an elastic job.

All ranks must call each method, unless it says otherwise.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from roundel import _native
from roundel.common._elastic.snapshot import Bytes, Pieces
from roundel.common._elastic.store import CommitRecord, Store
from roundel.common._elastic.world import World, give_up, tell
from roundel.common._exchange import exchange_json
from roundel.common.exceptions import HorovodInternalError

_NAME = "roundel.elastic.commit"
_NO_ROOM = ". A host's /dev/shm needs room for two commits; --state-dir puts them elsewhere"
_NOTHING = (-1, 0)


def _together(action: Callable[[], object]) -> tuple[list[Any], str]:
    """Runs `action` on every rank, and returns all results and the first error message, if any.

    The results travel as JSON.
    """
    try:
        own = [action(), ""]
    except Exception as error:
        own = [None, f"{error} (on rank {_native.rank()})"]
    by_rank = exchange_json(own, _NAME)
    if len(by_rank) < _native.size():
        raise HorovodInternalError("a state cannot be committed while a rank has joined")
    results, errors = zip(*by_rank.values(), strict=True)
    return list(results), next(filter(None, errors), "")


def broadcast(data: bytearray | None, root: int) -> bytearray:
    [length] = _native.maxima([0 if data is None else len(data)], _NAME, None)
    data = bytearray(length) if data is None else data
    _native.broadcast_bytes(data, root, _NAME)
    return data


class Commits:
    """Among the ranks that share a store, only the first writes.

    A store in memory is shared by one host, so each host then keeps a copy.
    """

    def __init__(self, world: World, state: int) -> None:
        self.world, self._state = world, state
        root = world.state_dir or world.memory
        self._store = Store(root / f"state{self._state}", world.state_dir is not None)
        reports, error = _together(lambda: [str(root), self._open()])
        if error:
            give_up(f"the job's commits cannot be opened: {error}")
        roots = [theirs for theirs, _ in reports]
        records = [None if fields is None else CommitRecord(*fields) for _, fields in reports]
        self.has_one_store = len(set(roots)) == 1
        self._writer = roots.index(str(root))
        self.is_writer = self._writer == _native.rank()
        self._held = [_NOTHING if record is None else record.identity for record in records]
        self._newest = max(self._held)
        if self._newest[0] < world.commits.get(self._state, -1):
            give_up(
                f"commit {world.commits[self._state]} has vanished from {self._store.folder}, "
                "so the job would lose steps"
            )
        # On shared storage, a host may still see an older record.
        sharers = [r for r, theirs in zip(records, roots, strict=True) if r and theirs == str(root)]
        self._record = max(sharers, default=None)

    def _open(self) -> CommitRecord | None:
        if self.world.state_dir and not (self.world.state_dir / "roundel-job").exists():
            raise ValueError(f"--state-dir {self.world.state_dir} must be on shared storage")
        return self._store.open()

    @property
    def is_empty(self) -> bool:
        return self._newest == _NOTHING

    @property
    def place(self) -> str:
        return str(self._store.folder)

    @property
    def tables(self) -> Path:
        """The folder that holds the sharded tables of the newest commit."""
        return self._store.tables_in(0 if self._record is None else self._record.slot)

    def read(self) -> Bytes:
        """Returns the newest commit in this rank's store. A rank may call it alone."""
        if self._record is None:
            raise RuntimeError("nothing has been committed")
        return self._store.read(self._record)

    def fetch(self) -> Bytes:
        """Returns the job's newest commit, from whichever host has it."""
        holder, found = self._held.index(self._newest), list[Bytes]()
        # One reader is enough for shared storage.
        all_have_it = min(self._held) == self._newest and self.world.state_dir is None
        reads = all_have_it or _native.rank() == holder
        _, error = _together(lambda: found.append(self.read()) if reads else None)
        if error:
            give_up(f"the last commit cannot be loaded: {error}")
        return (
            found[0] if all_have_it else broadcast(bytearray(found[0]) if reads else None, holder)
        )

    def replicate(self, data: Bytes) -> None:
        """Writes the fetched commit to the stores that lack it."""
        lacks = self._record is None or self._record.identity != self._newest
        self._write(self._newest, (lambda: [memoryview(data)]) if lacks else None)

    def add(self, pieces: Callable[[], Pieces], save_tables: Callable[[Path], None] | None) -> None:
        if save_tables is not None:
            save_tables(self._store.tables_in(self._free_slot()))
        self._write((self._newest[0] + 1, self.world.number), pieces)

    def _free_slot(self) -> int:
        return 0 if self._record is None else 1 - self._record.slot

    def _write(self, identity: tuple[int, int], pieces: Callable[[], Pieces] | None) -> None:
        def write() -> CommitRecord | None:
            if pieces is None or not self.is_writer:
                return None
            return self._store.write(identity, self._free_slot(), pieces())

        records, error = _together(write)
        # If our store has written the commit, remember its slot even when another store has failed,
        # so that the next commit does not overwrite it.
        if records[self._writer] is not None:
            self._record = CommitRecord(*records[self._writer])
        self._newest = identity
        if error:
            advice = _NO_ROOM if "No space" in error and not self.world.state_dir else ""
            raise OSError(f"the state cannot be committed: {error}{advice}")
        if _native.rank() == 0:
            tell(_native.EventType.COMMITTED, self._state, str(identity[0]))


def copy_to_new_hosts(world: World) -> None:
    """Copies the commits of all states to the new hosts, including states not yet created."""
    for state in world.commits:
        commits = Commits(world, state)
        commits.replicate(commits.fetch())
