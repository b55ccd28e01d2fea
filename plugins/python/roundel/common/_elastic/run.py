"""The `hvd.elastic.run` decorator."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from roundel import _native
from roundel.common._elastic.commits import copy_to_new_hosts
from roundel.common._elastic.state import State
from roundel.common._elastic.world import current_world, give_up, tell
from roundel.common._mirroring.guard import step_counts
from roundel.common.exceptions import HostsUpdatedInterrupt

T = TypeVar("T")


def _require_unchanged_between_runs(state: State, call: list[object]) -> None:
    if state._last_run is None:
        return
    last_call, values = state._last_run
    if list(map(id, last_call)) != list(map(id, call)) and values != state._pickled_values():
        give_up(
            "the state has been changed between two calls of `run`. After a failure the script "
            "starts again, and the first call would get the values of the second: change the phase "
            "inside `run` and skip what is done, or give each phase a state of its own"
        )


def _torchruns_nodes() -> str:
    """Returns torchrun's --nnodes, which torchrun does not export to its ranks.

    torchrun starts each rank in a new session, so it is the parent of the session leader.
    """
    if "TORCHELASTIC_ERROR_FILE" not in os.environ:
        return ""
    with contextlib.suppress(OSError):
        agent = Path(f"/proc/{os.getsid(0)}/stat").read_text().rpartition(")")[2].split()[1]
        command = os.fsdecode(Path(f"/proc/{agent}/cmdline").read_bytes())
        if flag := re.search("\0--nnodes?[=\0]([^\0]*)", command):
            return flag[1]
    return os.environ.get("PET_NNODES", "")


def _refuse_restarts_without_commits() -> None:
    # When a node is added, torchrun restarts the ranks whatever --max-restarts says.
    nodes_vary = len(set(_torchruns_nodes().split(":"))) > 1
    if nodes_vary or os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0":
        raise ValueError(
            "commits do not outlive a restart by torchrun, so training would begin again: start "
            "the job with `roundelrun --min-np`, or without --max-restarts and a range of "
            "--nnodes. A script that loads checkpoints of its own can call state.sync() in place "
            "of hvd.elastic.run"
        )


def run(func: Callable[..., T]) -> Callable[..., T]:
    """Decorates a training function so that it resumes from the job's newest commit.

    Without a commit, all ranks start from rank 0's state. In an elastic job, a failure or a change
    of hosts ends the process, and roundelrun starts the whole script again.

    Args:
        func: A function whose first argument is a state.

    Returns:
        A function with the same arguments.

    Raises:
        TypeError: When the result is called, if its first argument is not a state.
        ValueError: When the result is called, if the commit cannot be loaded into that state, or
            if torchrun may restart the job, which would lose the commits.
    """

    @functools.wraps(func)
    def resuming(state: State, *args: object, **kwargs: object) -> T:
        if not isinstance(state, State):
            raise TypeError(
                f"the first argument must be one of hvd.elastic's states, not {state!r}"
            )
        world = current_world()
        state._steps_before = step_counts()
        if world is None:
            _refuse_restarts_without_commits()
        if world is None or state._is_running:
            state.sync()
            return func(state, *args, **kwargs)
        if type(state).restore is not State.restore:
            give_up(
                f"{type(state).__name__}.restore() would not run after a failure, since the "
                "process is a new one: remove it, and give the state all that must outlive a "
                "failure as keyword arguments"
            )
        state._is_running = True
        try:
            if world.hands_over:
                copy_to_new_hosts(world)
                raise HostsUpdatedInterrupt
            call = [func, *args, *kwargs.values()]
            if state._commits is None:
                state._resume(world)
            else:
                _require_unchanged_between_runs(state, call)
                state.sync()
            result = func(state, *args, **kwargs)
            state._last_run = call, state._pickled_values()
            return result
        except HostsUpdatedInterrupt:
            # If the message did not reach the launcher, exit with an error, which also makes it
            # restart the ranks.
            sys.exit(0 if tell(_native.EventType.LEAVING) else os.EX_TEMPFAIL)
        finally:
            state._is_running = False

    return resuming
