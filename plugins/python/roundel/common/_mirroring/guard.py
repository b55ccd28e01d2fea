"""The guard against drift: it checks that the ranks' copies of a model stay the same."""

import abc
import collections
import contextlib
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from roundel import _native
from roundel.common._exchange import exchange_json
from roundel.common._lifecycle import before_shutdown, settings
from roundel.common._mirroring.dropped import TrainedParts, ranks_ahead
from roundel.common._mirroring.verification import DRIFTED, describe_differences, find_differences
from roundel.common._process_sets import Ranks, members_of, registry
from roundel.common._types import Capsule
from roundel.common.exceptions import HorovodInternalError

LONGEST_INTERVAL = 4096
"""The most steps between two checks. The interval doubles until it reaches this."""

P = TypeVar("P")
G = TypeVar("G", "Guard[object]", "_JoinRecord")

_NAME = "roundel.guard"
_NEVER_AGREED = (
    "The ranks have probably started from different weights or optimizer states: call mirror() "
    "after building or loading the model. If you have, something changes weights on each rank by "
    "itself, as PyTorch's Embedding(max_norm=...) does"
)
_AGREED_BEFORE = (
    "They agreed at step {}. Since then some ranks have probably loaded or changed weights without "
    "a mirror() afterwards, or changed gradients or the optimizer's state in ways of their own"
)


class _JoinRecord(NamedTuple):
    """What a join needs from a guard, even after the guard has been garbage-collected."""

    ranks: Ranks
    steps: int
    parts: TrainedParts[object]


_guards: "weakref.WeakValueDictionary[str, Guard[object]]" = weakref.WeakValueDictionary()
_dropped: dict[str, _JoinRecord] = {}
"""The guards that have been garbage-collected since the last join."""
_made: collections.Counter[tuple[str, Ranks]] = collections.Counter()


def is_due(step: int) -> bool:
    """Whether parameters are compared after this step. The first step is 1."""
    if settings.verify_every and step % settings.verify_every == 0:
        return True
    return step % LONGEST_INTERVAL == 0 or step & (step - 1) == 0


class Guard(abc.ABC, Generic[P]):
    """Checks the parameters of one optimizer, which must keep it alive.

    All of `ranks` must make their guards in the same order. A rank outside them makes none.
    """

    steps: int = 0
    """The optimizer's number of steps. A subclass may keep the count in a property."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        _made[registry.job, ranks] += 1
        self._key = f"{registry.job} {ranks} {_made[registry.job, ranks]}"
        self._rank = _native.rank()
        self.is_alone = len(ranks or range(_native.size())) == 1
        self._agreed_at: int | None = None
        self._joined_at: int | None = None
        self._has_raised = False
        _guards[self._key] = self  # type: ignore[assignment]

    def __del__(self) -> None:
        # An optimizer that is local to a function may be gone before a join, and before the exit.
        with contextlib.suppress(Exception):
            _dropped.update(self.training())
        with contextlib.suppress(Exception):
            self.keep_when_dropped()

    def keep_when_dropped(self) -> None:
        # Garbage collection can run at any time. Waiting for the GPU here would break a CUDA graph
        # capture that is in progress.
        if _native.is_initialized() and not self.is_on_gpu():
            self.keep_for_exit()

    def trained_parts(self) -> TrainedParts[object] | None:
        """Returns what a join copies once this guard is gone.

        None if the guard lives as long as its parameters do.
        """
        return None

    def training(self) -> dict[str, _JoinRecord]:
        parts = None if self.is_alone else self.trained_parts()
        return {} if parts is None else {self._key: _JoinRecord(self.ranks, self.steps, parts)}

    def is_on_gpu(self) -> bool:
        return False

    def restart(self) -> None:
        """Resets this guard, so that it pairs with the new guard that other ranks have made."""
        del _guards[self._key]
        self.steps = 0
        Guard.__init__(self, self.ranks)

    @abc.abstractmethod
    def parameters(self) -> Sequence[tuple[str, P]]:
        """Returns the mirrored parameters with labels for errors. They pair by position."""

    @abc.abstractmethod
    def read(self, parameter: P) -> Capsule: ...

    @abc.abstractmethod
    def write(self, parameter: P, values: Capsule) -> None: ...

    @abc.abstractmethod
    def unwritten(self) -> Iterable[tuple[int, str, P]]:
        """Returns (position, label, parameter) for each parameter unchanged since the last step.

        Positions must not depend on weak references, which the garbage collector may have cleared
        on this rank only.
        """

    @abc.abstractmethod
    def copy_from(self, root: int) -> None:
        """Takes the root's parameters, and all else that steps change. All ranks call it."""

    def is_check_due(self, ahead: int = 1) -> bool:
        """Whether one of the next `ahead` steps is checked.

        The first step after a join is always checked. Otherwise the next join would overwrite a
        drift that began between two epochs.
        """
        upcoming = range(self.steps + 1, self.steps + ahead + 1)
        return self.steps == self._joined_at or any(map(is_due, upcoming))

    def count_step(self) -> None:
        """Counts an update that has just been made, and checks the parameters if that is due."""
        is_checked = self.is_check_due()
        self.steps += 1
        if is_checked:
            self.check()

    def check(self) -> None:
        """Repairs differences that rounding explains, and raises on all ranks for any other."""
        if not self.is_alone:
            self._report(self._compare(self.ranks))

    def catch_up(self, steps: Mapping[int, int]) -> None:
        """Gives all ranks the model of the rank that took the most steps.

        All ranks call it after a join. `steps` has each rank's count.
        """
        most = max(steps.values())
        if min(steps.values()) < most:
            # The copy would hide a drift, so first compare the ranks that stopped together.
            taken = steps[self._rank]
            alike = tuple(sorted(rank for rank, count in steps.items() if count == taken))
            own = self._compare(alike) if len(alike) > 1 and taken > (self._joined_at or 0) else ""
            self._report(max(exchange_json(own, _NAME, self.ranks).values()))
            self.copy_from(ranks_ahead(steps)[0])
            self.steps = most
        self._joined_at = most

    def _report(self, problem: str) -> None:
        self._has_raised = bool(problem)
        if problem:
            raise HorovodInternalError(problem)
        self._agreed_at = self.steps

    def _compare(self, ranks: Ranks) -> str:
        """Repairs rounding. Gives an error's text if a larger difference remains."""
        parameters = {f"{i:06}": pair for i, pair in enumerate(self.parameters())}
        checksums = {key: _native.checksum(self.read(p)) for key, (_, p) in parameters.items()}
        if not (differences := find_differences(checksums, ranks)):
            return ""
        members = members_of(ranks)
        most, negated_fewest = _native.maxima([len(parameters), -len(parameters)], _NAME, members)
        if most != -negated_fewest:
            return (
                f"Mismatched optimizers: one has from {-negated_fewest} to {most} parameters on "
                "different ranks. All ranks must build the same model"
            )
        # Rank 0 is the root, unless it has joined or is outside the set.
        root = min(map(min, next(iter(differences.values()))))
        own = [int(not self._repair(parameters[key][1], root, ranks)) for key in differences]
        failures = zip(differences.items(), _native.maxima(own, _NAME, members), strict=True)
        drifted = {parameters[key][0]: groups for (key, groups), failed in failures if failed}
        if not drifted:
            return ""
        cause = _AGREED_BEFORE.format(self._agreed_at) if self._agreed_at else _NEVER_AGREED
        return f"{DRIFTED} by step {self.steps}:\n{describe_differences(drifted)}\n{cause}"

    def _repair(self, parameter: P, root: int, ranks: Ranks) -> bool:
        """Takes the root's values if they are within rounding, and tells whether they were."""
        own, members = self.read(parameter), members_of(ranks)
        roots = _native.clone(own)
        _native.synchronize(_native.broadcast(roots, None, _NAME, members, (), None, root))
        is_near = _native.is_within_rounding(own, roots)
        if is_near and self._rank != root:
            self.write(parameter, roots)
        return is_near

    def keep_for_exit(self) -> None:
        """Records the parameters for the comparison at exit. Call it before dropping a guard."""
        values = ((key, label, self.read(p)) for key, label, p in self._final_parameters())
        _native.keep_for_exit(self._key, self._rank, values)

    def _final_parameters(self) -> list[tuple[str, str, P]]:
        """Returns what to compare at exit: a key that all ranks share, a label and a parameter."""
        if self.is_alone or self._has_raised or not self.steps:
            return []
        return [(f"{self._key} {self.steps} {i}", label, p) for i, label, p in self.unwritten()]


def step_counts() -> dict[str, int]:
    """Returns how many steps each of this rank's guards has counted."""
    return {key: guard.steps for key, guard in list(_guards.items())}


def _in_common(held: Mapping[str, G]) -> Iterator[tuple[str, G, dict[int, int]]]:
    """Yields the entries that all their ranks hold, each with its steps by rank.

    The garbage collector may have taken a guard on some ranks only.
    """
    by_rank = exchange_json({key: each.steps for key, each in held.items()}, _NAME)
    for key in sorted(by_rank[_native.rank()]):
        counts = {rank: theirs[key] for rank, theirs in by_rank.items() if key in theirs}
        if len(counts) == len(held[key].ranks or range(_native.size())):
            yield key, held[key], counts


def check_all(since: Mapping[str, int]) -> None:
    """Checks the guards that have stepped since `since`, a result of `step_counts`.

    All ranks call it.
    """
    stepped = {key: guard for key, guard in _guards.items() if guard.steps > since.get(key, 0)}
    for _, guard, _ in _in_common(stepped):
        guard.check()


def _catch_up_guards() -> dict[str, _JoinRecord]:
    """Calls `catch_up` on the guards that all their ranks still have.

    Returns the records of the other guards. These keep no guard alive.
    """
    alive = dict(_guards.items())
    for key, guard, counts in _in_common(alive.copy()):
        guard.catch_up(counts)
        del alive[key]
    rest = {key: _dropped.pop(key) for key in list(_dropped)}
    for guard in alive.values():
        rest.update(guard.training())
    return rest


def catch_up() -> None:
    """Copies the model from a rank that took the most steps. All ranks call it after a join."""
    for _, training, counts in _in_common(_catch_up_guards()):
        if len(set(counts.values())) > 1:
            training.parts.catch_up(counts, training.ranks)


@before_shutdown
def _keep_all_for_exit() -> None:
    if _native.is_initialized():
        for guard in list(_guards.values()):
            guard.keep_for_exit()
