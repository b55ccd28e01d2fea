"""Runs elastic/trainer.py, and disturbs it. As a program it is the soak test:

python tests/python/elastic_jobs.py KILLS [SEED [ROUNDELRUN_FLAG ...]]
"""

import collections
import contextlib
import json
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import pytest

import jobs

TRAINER = Path(__file__).with_name("elastic") / "trainer.py"
# The shared layer alone, which starts in a moment.
COUNTER = """
from roundel.common._elastic.run import run
from roundel.common._elastic.state import State
init()
state = State(step=0)
"""


def replace(path, text):
    path.with_name("new").write_text(text)
    path.with_name("new").rename(path)


def discovery_in(folder, hosts):
    """The flags for a script that prints FOLDER/hosts."""
    replace(folder / "hosts", hosts)
    script = folder / "list the $hosts"
    script.write_text('#!/bin/sh\nexec cat "$(dirname "$0")/hosts"\n')
    script.chmod(0o755)
    return ["--host-discovery-script", script]


class Training:
    def __init__(self, folder, flags, last, *arguments):
        folder.mkdir(exist_ok=True)
        self.folder, self.output, self.events, self._read = folder, "", [], 0
        self.command = [jobs.ROUNDELRUN, *flags, sys.executable, TRAINER, folder, *arguments]
        (folder / "events").touch()
        replace(folder / "last", str(last))

    @contextlib.contextmanager
    def running(self, **settings):
        with jobs.started(*self.command, **settings) as self.launcher:
            os.set_blocking(self.launcher.stdout.fileno(), False)
            yield self

    def look(self):
        self.output += (self.launcher.stdout.buffer.read() or b"").decode()
        with (self.folder / "events").open("rb") as file:
            file.seek(self._read)
            lines = file.read().rpartition(b"\n")[0].splitlines()
        self._read += sum(len(line) + 1 for line in lines)
        self.events += map(json.loads, lines)

    def all(self, event, since=0, **fields):
        wanted = {"event": event, **fields}.items()
        return [each for each in self.events[since:] if wanted <= each.items()]

    def await_event(self, event, since=0, **fields):
        end = time.monotonic() + jobs.DEADLINE
        while not (found := self.all(event, since, **fields)):
            assert self.launcher.poll() is None, self.output
            assert time.monotonic() < end, self.output
            time.sleep(0.005)
            self.look()
        return found[0]

    def end_soon(self):
        self.look()
        replace(self.folder / "last", str(max(e.get("step", 0) for e in self.events) + 20))

    def finish(self):
        """Gives rank 0's last event."""
        self.launcher.wait(jobs.DEADLINE)
        self.look()
        assert self.launcher.returncode == 0, self.output
        newest = 0
        for event in self.events:
            if event["event"] == "resumed":
                assert event["whole"], f"a torn commit: {event}"
                assert event["step"] >= newest or event["rank"] > 0, f"a lost commit: {event}"
            if event["event"] == "committed":
                newest = max(newest, event["step"])
        return self.all("ended", rank=0)[-1]


def undisturbed(folder, ranks, last, *arguments):
    with Training(folder / "undisturbed", ["-np", ranks], last, *arguments).running() as job:
        return job.finish()["weights"]


def kill_at_random(job, kills, seed, ranks):
    """Gives how many kills came after which event."""
    chance, moments, since = random.Random(seed), collections.Counter(), 0
    for number in range(kills):
        rank = chance.randrange(ranks) if number else 0
        started = job.await_event("started", since, rank=rank)
        # One in five comes while the ranks take up the last commit.
        if chance.random() < 0.8:
            job.await_event("committed", since, pid=started["pid"])
        time.sleep(chance.uniform(0, 0.1))
        os.kill(started["pid"], signal.SIGKILL)
        while job.output.count("starting again") <= number:
            assert job.launcher.poll() is None, job.output
            time.sleep(0.005)
            job.look()
        moments[[e for e in job.events[since:] if e["pid"] == started["pid"]][-1]["event"]] += 1
        since = len(job.events)
    return moments


def soak(folder, kills, seed, flags, ranks=2, tables=()):
    flags = ["-np", ranks, "--min-np", ranks, "--reset-limit", kills, *flags]
    with Training(folder, flags, 10**9, *tables).running() as job:
        moments = kill_at_random(job, kills, seed, ranks)
        job.end_soon()
        last = job.finish()
    assert last["weights"] == undisturbed(folder, ranks, last["step"], *tables)
    return f"{kills} kills in {last['step']} steps changed no bit. They came after {dict(moments)}"


def assert_resizes(folder, first, plan, sizes, flags=(), tables=()):
    """`plan` has the hosts by step. The epochs have 9 steps, and must end on 2 or 4 ranks."""
    (folder / "plan").write_text(json.dumps(plan))
    flags = ["-np", sizes[0], "--min-np", min(sizes), *discovery_in(folder, first), *flags]
    with Training(folder, flags, 18, *tables).running() as job:
        weights = job.finish()["weights"]
    resumed = [(event["step"], event["size"]) for event in job.all("resumed", rank=0)]
    assert resumed == list(zip([0, *plan], sizes, strict=True)), job.output
    assert "failed" not in job.output
    assert len(job.all("reset", rank=0)) >= len(plan)
    assert [event["step"] for event in job.all("committing", rank=0)] == list(range(1, 19))
    for epoch in (0, 1):
        seen = [number for event in job.all("committing", epoch=epoch) for number in event["ids"]]
        assert sorted(seen) == list(range(100))
    assert weights == pytest.approx(undisturbed(folder, 1, 18, *tables), abs=1e-5)
    return job


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(soak(Path(scratch), int(sys.argv[1]), int((sys.argv[2:] or [0])[0]), sys.argv[3:]))
