"""What roundelrun has told a rank of an elastic job, and what the rank tells it."""

import os
from pathlib import Path
from typing import NamedTuple, NoReturn

from roundel import _native


class World(NamedTuple):
    """One start of an elastic job's ranks. Each restart makes a new world."""

    number: int
    """How many worlds came before it in this job."""
    hands_over: bool
    """Whether this world only copies the commits to new hosts, and does not train."""
    commits: dict[int, int]
    """For each state, the number of the commit that must exist."""
    memory: Path
    """This host's folder in memory."""
    state_dir: Path | None

    def is_asked_to_stop(self) -> bool:
        return (self.memory / f"leave-{self.number}").exists()


def current_world() -> World | None:
    """Returns the world that this rank runs in, or None unless the job is elastic."""
    if not (lines := os.environ.get("ROUNDEL_INTERNAL_ELASTIC")):
        return None
    number, hands_over, commits, memory, state_dir = lines.split("\n", 4)
    pairs = (word.partition(":") for word in commits.split())
    known = {int(state): int(commit) for state, _, commit in pairs}
    shared = Path(state_dir) if state_dir else None
    return World(int(number), hands_over == "1", known, Path(memory), shared)


def tell(event: _native.EventType, value: int = 0, text: str = "") -> bool:
    """Sends a status event to the launcher, and returns whether that worked."""
    return _native.report_status(event, value, text.encode(errors="replace"))


def give_up(reason: str) -> NoReturn:
    """Raises, and tells the launcher that a restart would not help."""
    tell(_native.EventType.UNRECOVERABLE, text=reason)
    raise ValueError(reason)
