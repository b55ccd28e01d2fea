"""The hosts of `ci/with-hosts --networks 2 3`, as seen from the switch."""

import contextlib
from pathlib import Path

import pytest

import faults
import jobs


def placement(*slots):
    hosts = {f"host{index}": count for index, count in enumerate(slots, 1)}
    flags = ["-H", ",".join(f"{host}:{count}" for host, count in hosts.items())]
    return faults.Placement([host for host in hosts for _ in range(hosts[host])], flags, True)


PLACEMENTS = [
    pytest.param(placement(2, 2), id="2+2"),
    jobs.in_matrix(placement(2, 2, 1), id="2+2+1"),
]


def _counters():
    rows = [line.split() for line in Path("/proc/net/dev").read_text().splitlines()[2:]]
    return {row[0].rstrip(":"): int(row[1]) for row in rows}


@contextlib.contextmanager
def counting():
    """Gives a dictionary, which afterwards holds the bytes that each host has sent on each link."""
    sent, before = {}, _counters()
    yield sent
    sent.update({link: count - before[link] for link, count in _counters().items()})


@contextlib.contextmanager
def unplugged(host):
    def set_links(state):
        for network in (0, 1):
            jobs.succeed("ip", "link", "set", f"net{network}{host}", state)

    set_links("down")
    try:
        yield
    finally:
        set_links("up")
        # Each side remembers for a while that the other was unreachable.
        for space in ([], ["-n", "host1"], ["-n", "host2"], ["-n", "host3"]):
            jobs.succeed("ip", *space, "neighbour", "flush", "all")
