"""What roundelrun does for an elastic job. These programs import no framework."""

import json
import os
import re
import signal
import time
from pathlib import Path

import pytest

import jobs
import roundel
from elastic_jobs import COUNTER, discovery_in, replace

FOREVER = """
@run
def train(state):
    memory = os.environ["ROUNDEL_INTERNAL_ELASTIC"].split()[-1]
    rank() == 0 and print(f"at {state.step} on {size()} in {memory};")
    while not any(allgather_object(os.path.exists(sys.argv[1] + "/stop"))):
        state.step += 1
        state.commit()
        time.sleep(0.01)
train(state)
"""
ONCE = "run(lambda s: (print('at', s.step), setattr(s, 'step', s.step + 1), s.commit()))(state)"


def counter(code, *flags, ranks=2):
    return jobs.bare(ranks, COUNTER + code, *flags)


@pytest.mark.parametrize(
    ("commits", "flags", "starts", "limit"),
    [
        (False, [], 4, "3 resets that got to no new commit"),
        (True, ["--reset-limit", 5], 6, "5 resets"),
        (False, ["--reset-limit", 0], 1, "0 resets"),
    ],
)
def test_a_script_that_always_crashes(commits, flags, starts, limit):
    code = f"run(lambda state: ({commits} and state.commit(), dict()['loss']))(state)"
    status, output = jobs.run(*counter(code, "--min-np", 1, *flags, ranks=1))
    assert status == 1
    assert output.count("Traceback") == starts
    assert output.splitlines()[-3:] == [
        "KeyError: 'loss'",
        f"roundelrun: giving up after {limit} (--reset-limit)",
        "roundelrun: rank 0 on host localhost failed first: it raised KeyError: 'loss'",
    ]


@pytest.mark.matrix
def test_a_discovery_script_in_trouble_changes_nothing(tmp_path):
    script = discovery_in(tmp_path, "localhost\nlocalhost\n")
    flags = [*script, "--slots-per-host", 2, "--start-timeout", 3]
    troubles = {
        "echo no cloud >&2; exit 3": "exited with status 3: 'no cloud'",
        "echo '<html>'": "printed what is not a list of hosts: line 1: '<html>'",
        "echo no.such.host.invalid": "printed no host that this machine knows",
        "yes": "prints more than",
        "sleep 1000": "has not ended within 3.0 s",
    }
    with jobs.started(*counter(FOREVER, *flags), tmp_path) as launcher:
        output = jobs.read_until(launcher, "at 0 on 2")
        for trouble, warning in troubles.items():
            (draft := tmp_path / "draft").write_text(f"#!/bin/sh\n{trouble}\n")
            draft.chmod(0o755)
            draft.rename(script[1])
            output += jobs.read_until(launcher, f"since the discovery script {warning}")
        (tmp_path / "stop").touch()
        output += launcher.communicate(timeout=30)[0]
    assert launcher.returncode == 0
    assert "starting again" not in output


@pytest.mark.matrix
def test_too_few_hosts_for_a_while_and_for_too_long(tmp_path):
    flags = [*discovery_in(tmp_path, "localhost:2"), "--elastic-timeout", 6, "--max-np", 3]
    with jobs.started(*counter(FOREVER, *flags), tmp_path) as launcher:
        jobs.read_until(launcher, "at 0 on 2")
        replace(tmp_path / "hosts", "")
        jobs.read_until(launcher, "waiting for hosts: --min-np is 2")
        replace(tmp_path / "hosts", "localhost:9")
        assert re.search(r"at [1-9]\d* on 3", jobs.read_until(launcher, ";"))
        replace(tmp_path / "hosts", "localhost:1")
        output = launcher.communicate(timeout=30)[0]
    assert launcher.returncode == 1
    assert output.splitlines()[-1] == (
        "roundelrun: too few hosts for 6.0 s (--elastic-timeout): --min-np is 2, and the hosts "
        "that can be used have 1 slots"
    )


@pytest.mark.parametrize("end", ["well", signal.SIGTERM, signal.SIGKILL])
def test_commits_in_memory_are_private_and_go_with_the_job(tmp_path, end):
    with jobs.started(*counter(FOREVER, "--min-np", 2), tmp_path) as launcher:
        memory = Path(re.search("in (.*);", jobs.read_until(launcher, ";"))[1])
        for path in (memory, memory / "state0", memory / "state0/slot0.data"):
            assert path.stat().st_mode & 0o77 == 0
        (tmp_path / "stop").touch() if end == "well" else os.killpg(launcher.pid, end)
        assert "starting again" not in launcher.communicate(timeout=30)[0]
    deadline = time.monotonic() + (10 if end == signal.SIGKILL else 0)
    while memory.exists():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_commit_that_has_vanished_ends_the_job():
    code = """
import shutil
run(State.commit)(state)
time.sleep(0.2)
shutil.rmtree(os.environ["ROUNDEL_INTERNAL_ELASTIC"].split()[-1] + "/state0")
sys.exit(1)"""
    status, output = jobs.run(*counter(code, "--min-np", 1, ranks=1))
    assert status == 1
    assert "commit 1 has vanished" in output.splitlines()[-1]


@pytest.mark.parametrize("durable", [False, True])
def test_a_commit_that_cannot_be_written_leaves_the_last(tmp_path, durable):
    code = """
import resource
@run
def train(state):
    print("at", state.step)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
    state.step = bytes(9999)
    state.commit()
train(state)"""
    flags = ["--state-dir", tmp_path] if durable else ["--min-np", 2]
    status, output = jobs.run(*counter(code, *flags, "--reset-limit", 1))
    assert status == 1
    assert output.count("at 0") == 4
    assert "OSError: the state cannot be committed: [Errno 27]" in output.splitlines()[-1]


@pytest.mark.parametrize(
    ("durable", "moment"), [(False, "copy"), (False, "rename"), (True, "write"), (True, "rename")]
)
def test_a_kill_inside_a_commit_leaves_the_last(tmp_path, durable, moment):
    code = """
import pathlib, resource, roundel._native
@run
def train(state):
    if state.step:
        return print(f"with {set(state.step)};")
    for value in (1, 2, 3):
        state.step = bytes([value]) * 99999
        if value == 3 and sys.argv[1] == "rename":
            pathlib.Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        elif value == 3 and sys.argv[1] == "copy":
            def die_halfway(to, source, copy=roundel._native.copy_past_cache):
                if len(source) > 9999:
                    copy(to[:9999], source[:9999])
                    os.kill(os.getpid(), signal.SIGKILL)
                copy(to, source)
            roundel._native.copy_past_cache = die_halfway
        elif value == 3:
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        state.commit()
train(state)"""
    flags = ["--state-dir", tmp_path] if durable else ["--min-np", 2]
    output = jobs.succeed(*counter(code, *flags), moment)
    assert "was killed by signal" in output
    assert output.count("with {2};") == 2


@pytest.mark.parametrize("durable", [False, True])
def test_commits_that_grow_and_shrink(tmp_path, durable):
    code = """
import pickle, random
@run
def train(state):
    for number, size in enumerate([10, 20 << 20, 99999, 5, 0, 21 << 20, 40001, 3 << 20]):
        expected = random.Random(number).randbytes(size)
        state.step = pickle.PickleBuffer(bytearray(expected))
        state.commit()
        state.step = None
        state.restore()
        assert bytes(state.step) == expected
        if number == 5 and state._commits.is_writer:  # The free slot's file is a new one then.
            state._commits._store._data_in(state._commits._free_slot()).unlink()
    print("all came back")
train(state)"""
    flags = ["--state-dir", tmp_path] if durable else ["--min-np", 2]
    assert jobs.succeed(*counter(code, *flags, "--reset-limit", 0)).count("all came back") == 2


def test_restoring_a_commit():
    code = """
@run
def train(state):
    for step in ([1], [1, 2], [1, 2, 3]):
        state.step = step
        state.commit()
        state.step.append(0)
        state.restore()
        assert state.step == step[:-1]
train(state)"""
    jobs.succeed(*counter(code, "--min-np", 2, "--reset-limit", 0))


def test_each_state_has_its_own_commits(tmp_path):
    job = counter(f"{ONCE}; state = State(step=10); {ONCE}", "--state-dir", tmp_path, ranks=1)
    assert [jobs.succeed(*job).split()[1::2] for _ in range(2)] == [["0", "10"], ["1", "11"]]


def test_a_state_dir_without_its_record_is_refused(tmp_path):
    job = counter(ONCE, "--state-dir", tmp_path, "-H", "localhost:3", ranks=1)
    assert jobs.succeed(*job) == "at 0\n"
    (tmp_path / "state0/commit.json").unlink()
    status, output = jobs.run(*job)
    assert status == 1
    assert "has lost its commit.json" in output.splitlines()[-1]


def test_phases_that_share_a_state_are_refused():
    code = """
phase = run(lambda state, name: setattr(state, "step", state.step + 1))
for name in ["first", "second", "second", "third"]:
    print("before", name, file=sys.stderr)
    phase(state, name)
    state.step += name == "second"
"""
    status, output = jobs.run(*counter(code, "--min-np", 1, ranks=1))
    assert status != 0
    assert "between two calls" not in output.partition("before third")[0]
    assert "between two calls" in output.splitlines()[-1]


def test_a_change_of_hosts_during_the_start_waits_for_a_commit(tmp_path):
    code = """
if size() == 1:
    open(sys.argv[1] + "/hosts", "w").write("localhost:2")
    while not current_world().is_asked_to_stop():
        time.sleep(0.01)
"""
    code = f"from roundel.common._elastic.world import current_world{code}{ONCE}"
    output = jobs.succeed(*counter(code, *discovery_in(tmp_path, "localhost"), ranks=1), tmp_path)
    assert re.findall(r"at (\d)", output) == ["0", "1", "1"]


def test_a_state_dir_is_one_jobs(tmp_path):
    def job(code, *flags):
        return counter(code, "--state-dir", tmp_path / "state", *flags, ranks=1)

    with jobs.started(*job(FOREVER, "--job-name", "it's mine"), tmp_path) as launcher:
        jobs.read_until(launcher, ";")
        assert "is in use by a job that runs" in jobs.run(*job(ONCE))[1]
        launcher.terminate()
        launcher.communicate(timeout=30)
    status, output = jobs.run(*job(ONCE))
    assert status == 2
    assert "state of another job" in output
    assert r"--job-name 'it'\''s mine'" in output
    assert "at " in jobs.succeed(*job(ONCE, "--job-name", "it's mine"))
    assert "holds other files" in jobs.run(*counter(ONCE, "--state-dir", tmp_path))[1]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("slot1.data", lambda old: old[:-1] + b"?", "slot1.data is damaged"),
        ("commit.json", lambda old: old[:-9], "commit.json is damaged"),
        (
            "commit.json",
            lambda old: json.dumps({**json.loads(old), "version": 3}).encode(),
            "needs a newer Roundel",
        ),
    ],
)
def test_a_damaged_commit_is_refused(tmp_path, name, change, message):
    job, path = counter(ONCE, "--state-dir", tmp_path), tmp_path / "state0" / name
    jobs.succeed(*job)
    path.write_bytes(damaged := change(path.read_bytes()))
    status, output = jobs.run(*job)
    assert (status, path.read_bytes()) == (1, damaged)
    assert message in output.splitlines()[-1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--min-np 3", "--min-np 3 is more than -np 2"),
        ("--min-np 1 --max-np 1", "--max-np 1 is less than -np 2"),
        ("--min-np 1 --blacklist-cooldown-range 9 2", "shorter time first"),
        ("--min-np 1 --reset-limit many", "--reset-limit, unless it is 0, must be"),
        ("--host-discovery-script ./nothing", "neither a file nor a command"),
        ("--host-discovery-script /etc/passwd", "not an executable file"),
        ("--host-discovery-script true -H localhost:2", "not both"),
    ],
)
def test_bad_flags(flags, message):
    status, output = jobs.run(jobs.ROUNDELRUN, "-np", 2, *flags.split(), "true")
    assert status == 2
    assert message in output


def test_from_python(tmp_path):
    def train():
        from roundel.common._elastic.run import run
        from roundel.common._elastic.state import State
        from roundel.common._lifecycle import init, size

        @run
        def until_larger(state):
            if size() == 1:
                replace(tmp_path / "hosts", "localhost:2")
            while size() == 1:
                state.commit()
            return size()

        init()
        return until_larger(State())

    script = discovery_in(tmp_path, "localhost")[1]
    assert roundel.run(train, host_discovery_script=script, cooldown_range=(1, 2)) == [2, 2]
