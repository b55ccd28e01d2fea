"""The base class of every framework's elastic state."""

import itertools
import pickle
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

from roundel import _native
from roundel.common._elastic.commits import Commits, broadcast
from roundel.common._elastic.snapshot import (
    Pieces,
    Reducers,
    concatenated,
    from_bytes,
    holds,
    to_pieces,
)
from roundel.common._elastic.world import World, give_up, tell
from roundel.common._exchange import exchange_json
from roundel.common._mirroring import guard, per_rank
from roundel.common._mirroring.per_rank import RankPart
from roundel.common._types import StateDict
from roundel.common.exceptions import HostsUpdatedInterrupt

_NEEDS_STATE_DIR = (
    "this state has sharded tables, and a host that is lost would take the only copy of its shards "
    "with it: give roundelrun a --state-dir on shared storage"
)

# After a restart, each state finds its commits by the order in which the program first runs it.
_numbers = itertools.count()


class Restorable(Protocol):
    """Objects that are restored in place, since the program holds on to them."""

    def capture(self) -> object: ...

    def mismatch(self, saved: Any) -> str:
        """Describes why `saved` cannot be applied, or returns "" if it can."""

    def apply(self, saved: Any) -> None: ...


class Tables(NamedTuple):
    """Saves, loads and mirrors the models that have sharded tables, with their optimizers."""

    save: Callable[[Path], None]
    load: Callable[[Path], None]
    mirror: Callable[[], object]


class Contents(NamedTuple):
    values: list[str]
    """The attributes that are replaced by copies."""
    parts: dict[str, Restorable]
    tables: Tables | None = None
    per_rank: Mapping[str, RankPart] = {}
    """Each rank saves its own, and `sync` leaves them alone."""
    implied: Mapping[str, Restorable] = {}
    """Parts that the program did not pass to the state itself. A commit may lack them."""


def first_difference(ours: Mapping[str, object], saved: Mapping[str, object]) -> str:
    for key in [*ours, *saved]:
        if ours.get(key) != saved.get(key):
            here, there = (side.get(key, "missing") for side in (ours, saved))
            return f"{key} is {here} here, and {there} there"
    return ""


class State:
    """Holds what must survive a restart of an elastic job.

    Args:
        **kwargs: They become attributes, and those are what the state saves.

    Raises:
        ValueError: A name is reserved, or a value hides an object that must be restored in place.
    """

    _reducers: ClassVar[Reducers] = {}

    def __init__(self, **kwargs: object) -> None:
        for name in kwargs:
            if name.startswith("_") or hasattr(State, name):
                raise ValueError(f"a state cannot have an attribute called {name!r}")
        vars(self).update(kwargs)
        self._names = list(kwargs)
        # The script may go on drawing from these, although the attributes are replaced by copies.
        self._given_generators = per_rank.generators_among(
            {f"given {k}": v for k, v in kwargs.items()}
        )
        self._callbacks: list[Callable[[], object]] = []
        self._commits: Commits | None = None
        self._is_running = self._is_committing = False
        self._memory: StateDict = {}
        """Roundel's own entries, such as the progress of Keras's `fit`. They are committed too."""
        self._steps_before = guard.step_counts()
        """The optimizers' step counts when `run` began. A commit checks those that have grown."""
        self._last_run: tuple[list[object], bytearray] | None = None
        """The function and arguments of the last `run`, and the pickled values that it left."""
        for name, value in self._values().items():
            if holds(value, self._is_restored_in_place):
                raise ValueError(
                    f"{name!r} would be replaced by a copy, and the objects in it would stay as "
                    "they are: give each as an argument of its own"
                )
        self._kept: bytearray | None = concatenated(self._capture())
        """The last save, in this process's memory. None if that went to the job's store."""
        self._kept_own = per_rank.capture(self._own_parts())

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Adds functions to call each time that the job has restarted, perhaps with another size.

        Args:
            callbacks: Functions without arguments.
        """
        self._callbacks += callbacks

    def on_reset(self) -> None:
        """Calls the reset callbacks."""
        for callback in self._callbacks:
            callback()

    def commit(self) -> None:
        """Checks that the ranks' parameters agree, saves, and lets a change of hosts take effect.

        All ranks must call it.

        Raises:
            HostsUpdatedInterrupt: The hosts have changed. Let it propagate to `run`.
            HorovodInternalError: The parameters differ, or a rank has failed.
            OSError: The commit cannot be written.
        """
        if self._commits is None or not self._is_running:
            guard.check_all(self._steps_before)
        self.save()
        self._is_committing = True
        try:
            self.check_host_updates()
        finally:
            self._is_committing = False

    def save(self) -> None:
        """Saves the state. Inside `run` in an elastic job, all ranks must call it.

        Raises:
            TypeError: An attribute cannot be pickled.
            OSError: The commit cannot be written.
        """
        if self._commits is None or not self._is_running:
            self._kept = concatenated(self._capture(), self._kept)
            self._kept_own = per_rank.capture(self._own_parts())
            return
        guard.check_all(self._steps_before)
        for prepare in (self._prepare_commit, *per_rank.before_commit):
            prepare()
        tables, own = self._contents().tables, per_rank.capture(self._own_parts())
        shared: StateDict = {"ranks": per_rank.gather(own)}
        if not self._commits.has_one_store:
            shared |= self._values_of_rank_0(self._commits.is_writer)
        self._commits.add(lambda: self._capture(shared), None if tables is None else tables.save)
        self._kept, self._kept_own = None, own

    def check_host_updates(self) -> None:
        """Checks whether the hosts have changed, and saves if so. All ranks must call it.

        Raises:
            HostsUpdatedInterrupt: They have changed. It is raised on all ranks.
        """
        if self._commits is None or not self._is_running:
            return
        if any(_native.maxima([self._commits.world.is_asked_to_stop()], "roundel.elastic", None)):
            if not self._is_committing:
                self.save()
            raise HostsUpdatedInterrupt

    def restore(self) -> None:
        """Goes back to the last save. With sharded tables, all ranks must call it.

        Raises:
            RuntimeError: The state has sharded tables, and the job is not elastic.
        """
        tables = self._contents().tables
        if self._commits is not None and self._kept is None:
            self._apply(from_bytes(self._commits.read()))
            if tables is not None:
                tables.load(self._commits.tables)
        elif self._kept is None or tables is not None:
            raise RuntimeError(
                "sharded tables are saved only inside `run`, in a job that roundelrun has started "
                "with --min-np or --state-dir"
            )
        else:
            self._apply(from_bytes(self._kept))
        self._restore_own()

    def sync(self) -> None:
        """Gives every rank the state of rank 0. Shards of tables stay as they are.

        Raises:
            ValueError: A rank's state has other attributes or shapes than rank 0's.
        """
        is_root = _native.rank() == 0
        data = broadcast(concatenated(self._capture()) if is_root else None, 0)
        saved = None if is_root else from_bytes(data)
        mismatch = "" if saved is None else self._mismatch(saved)
        for rank, theirs in exchange_json(mismatch, "roundel.elastic").items():
            if theirs:
                give_up(f"the state of rank {rank} is not like rank 0's: {theirs}")
        if saved is not None:
            self._apply(saved)
        if (tables := self._contents().tables) is not None:
            tables.mirror()
        if self._kept is not None:
            self._kept, self._kept_own = data, per_rank.capture(self._own_parts())

    def _contents(self) -> Contents:
        return Contents(self._names, {})

    def _prepare_commit(self) -> None:
        """Lets a subclass get ready for a commit of an elastic job. All ranks call it."""

    def _own_parts(self) -> dict[str, RankPart]:
        held = {f"attribute {name}": getattr(self, name) for name in self._names}
        generators = per_rank.global_generators() | self._given_generators
        return {**generators, **per_rank.generators_among(held), **self._contents().per_rank}

    def _restore_own(self) -> None:
        per_rank.apply(self._own_parts(), self._kept_own)

    def _attributes(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._names}

    def _is_restored_in_place(self, value: object) -> bool:
        return False

    def _values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._contents().values}

    def _pickled_values(self) -> bytearray:
        return concatenated(self._pickled({"values": self._values()}))

    def _values_of_rank_0(self, is_writer: bool) -> StateDict:
        """Sends rank 0's values to each host's writer, since any host may be the one to survive."""
        own = {"values": self._values(), "memory": self._memory}
        data = broadcast(concatenated(self._pickled(own)) if _native.rank() == 0 else None, 0)
        return dict(from_bytes(data)) if is_writer else {}

    def _capture(self, shared: StateDict | None = None) -> Pieces:
        """Pickles the state, adding the `shared` entries that have come from other ranks."""
        contents = self._contents()
        saved = {
            "values": self._values(),
            "memory": self._memory,
            "parts": {name: part.capture() for name, part in contents.parts.items()},
            "implied": {name: part.capture() for name, part in contents.implied.items()},
            "has_tables": contents.tables is not None,
        }
        return self._pickled(saved | (shared or {}))

    def _pickled(self, saved: StateDict) -> Pieces:
        try:
            return to_pieces(saved, self._reducers)
        except (TypeError, pickle.PicklingError):
            for name, value in [*saved["values"].items(), *saved.get("parts", {}).items()]:
                try:
                    to_pieces(value, self._reducers)
                except (TypeError, pickle.PicklingError) as error:
                    raise TypeError(f"the state's {name!r} cannot be saved: {error}") from None
            raise

    def _mismatch(self, saved: StateDict) -> str:
        def outline(
            values: Iterable[str], parts: Iterable[str], has_tables: bool
        ) -> dict[str, str]:
            kinds = {**dict.fromkeys(values, "a value"), **dict.fromkeys(parts, "an object")}
            tables = {"a sharded table": "present"} if has_tables else {}
            return {**tables, **{repr(name): kind for name, kind in kinds.items()}}

        values, parts, tables, *_ = self._contents()
        theirs = outline(saved["values"], saved["parts"], saved["has_tables"])
        if difference := first_difference(outline(values, parts, tables is not None), theirs):
            return difference
        mismatches = ((name, part.mismatch(saved["parts"][name])) for name, part in parts.items())
        return next((f"in {name!r}, {mismatch}" for name, mismatch in mismatches if mismatch), "")

    def _apply(self, saved: StateDict) -> None:
        contents = self._contents()
        # Format 1 has no "implied", "memory" or "ranks".
        for kind, parts in (("parts", contents.parts), ("implied", contents.implied)):
            for name, part in parts.items():
                if name in saved.get(kind, ()):
                    part.apply(saved[kind][name])
        self._memory = saved.get("memory", {})
        for name, value in saved["values"].items():
            setattr(self, name, value)

    def _resume(self, world: World) -> None:
        """Loads the job's newest commit, or makes its first."""
        self._commits = commits = Commits(world, next(_numbers))
        if self._contents().tables is not None and world.state_dir is None:
            if not commits.has_one_store:
                give_up(_NEEDS_STATE_DIR)
            tell(_native.EventType.PINNED)
        has_commit = not commits.is_empty
        if has_commit:
            self._load(commits)
        else:
            self.sync()
            self.save()
        if has_commit or world.number > 0:
            self.on_reset()
            if self._callbacks:
                self.sync()

    def _load(self, commits: Commits) -> None:
        data = commits.fetch()
        refusal = f"the commit in {commits.place} is of another model or program"
        try:
            saved = from_bytes(data)
        except (AttributeError, ImportError) as error:
            give_up(f"{refusal}: {error}")
        if mismatch := self._mismatch(saved):
            give_up(f"{refusal}: {mismatch}")
        if (tables := self._contents().tables) is not None:
            try:
                tables.load(commits.tables)
            except (ValueError, OSError) as error:
                give_up(f"the tables of the commit in {commits.place} cannot be loaded: {error}")
        self._apply(saved)
        commits.replicate(data)
        self._kept = None
        self._take_share(saved.get("ranks", []))

    def _take_share(self, by_rank: list[per_rank.Saved]) -> None:
        """Loads this rank's own parts. The commit may come from more ranks, or from fewer."""
        self._kept_own = per_rank.parts_for_this_rank(by_rank, self._own_parts())
        self._restore_own()
