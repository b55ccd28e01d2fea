"""Tells the program's groups on gloo that this rank has exited, though its process remains."""

import contextlib
from datetime import timedelta

import torch

from roundel.torch._compat import groups_on

_UNUSED_TAG = 2**31 - 1


def close_gloo_groups() -> None:
    """Closes the connections of all gloo groups by letting a receive time out.

    gloo's own `shutdown()` leaves them open.
    """
    for group in groups_on("gloo"):
        for peer in set(range(group.size())) - {group.rank()}:
            with contextlib.suppress(RuntimeError):
                receive = group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
                receive.wait(timedelta(milliseconds=1))
