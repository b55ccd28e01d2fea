"""The part of `monitored_barrier` that finds late ranks. The errors begin as gloo's do."""

import time
from datetime import timedelta
from typing import Any

import torch

_TAG = -1


def report_late_ranks(group: Any, timeout: timedelta, names_all: bool) -> None:
    """Raises on all ranks that come, unless rank 0 has heard from all in time."""
    has_passed = torch.zeros(1, dtype=torch.bool, device="cpu")
    if group.rank() != 0:
        group.send([has_passed], 0, _TAG).wait()
        group.recv([has_passed], 0, _TAG).wait()
        if not has_passed:
            raise RuntimeError(
                f"Rank {group.rank()} successfully reached monitoredBarrier, but received errors "
                "while waiting for send/recv from rank 0. That rank names who was late"
            )
        return
    end, others = time.monotonic() + timeout.total_seconds(), range(1, group.size())
    arrivals = [group.recv([has_passed.clone()], rank, _TAG) for rank in others]
    late = [rank for rank in others if not arrivals[rank - 1].ends_within(end - time.monotonic())]
    has_passed.fill_(not late)
    answers = [group.send([has_passed], rank, _TAG) for rank in others]
    for rank, arrival, answer in zip(others, arrivals, answers, strict=True):
        if rank not in late:
            arrival.wait()
            answer.wait()
    if late:
        who = f"Ranks {str(late)[1:-1]}" if names_all else f"Rank {late[0]}"
        milliseconds = timeout // timedelta(milliseconds=1)
        cause = f"{who} failed to pass monitoredBarrier in {milliseconds} ms"
        raise RuntimeError(cause if timeout else f"Rank 0 timed out in monitoredBarrier: {cause}")
