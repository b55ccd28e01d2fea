"""A job that cannot go on says why, under roundelrun and under plain mpiexec."""

import functools
import os
import re
import signal
import time

import pytest

import jobs

launchers = pytest.mark.parametrize(
    "job",
    [functools.partial(jobs.bare, 3), jobs.bare_on_two_hosts],
    ids=["roundelrun", "two hosts"],
)

# Each rank's error, on a line of its own.
REPORTING = """
signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A slow machine may need the grace period.
init(); barrier()
def report(name):
    try:
        barrier(name)
    except RuntimeError as error:
        os.write(1, f"[{rank()}] {error!r}\\n".encode())
"""


def errors_in(output):
    return {int(rank): error for rank, error in re.findall(r"\[(\d)\] (.*)", output)}


@launchers
def test_a_deadlock_is_explained_to_all_and_the_job_can_start_again(job):
    code = "report('b' if rank() == 1 else 'a'); shutdown(); init(); barrier()"
    errors = errors_in(jobs.succeed(*job(REPORTING + code), ROUNDEL_DEADLOCK_TIMEOUT_SECONDS="1"))
    assert sorted(errors) == [0, 1, 2]
    for error in errors.values():
        assert r"ranks 0, 2: waiting for barrier 'a'\n  rank 1: waiting for barrier 'b'" in error


@launchers
def test_a_slow_rank_is_reported_and_spared(job):
    # It holds the GIL all the while, as a long call into a library may.
    code = "import ctypes; init(); rank() == 2 and ctypes.PyDLL(None).sleep(5); barrier('saved')"
    output = jobs.succeed(
        *job(code),
        ROUNDEL_DEADLOCK_TIMEOUT_SECONDS="0.5",
        ROUNDEL_PEER_TIMEOUT_SECONDS="3",
        HOROVOD_STALL_CHECK_TIME_SECONDS="2",
    )
    assert "Missing ranks:\n2: [barrier 'saved']\n" in output


@launchers
@pytest.mark.parametrize(
    ("action", "cause"),
    [
        ("sys.exit(0)", "called shutdown() or exited. Ranks that take different numbers of steps"),
        ("shutdown()", "called shutdown() or exited"),
        ("1 / 0", "raised ZeroDivisionError: division by zero"),
    ],
)
def test_a_rank_that_leaves_is_named_with_the_pending_operation(job, action, cause):
    _, output = jobs.run(*job(REPORTING + f"{action} if rank() == 1 else report('loss')"))
    errors = errors_in(output)
    assert sorted(errors) == [0, 2], output
    for error in errors.values():
        assert "barrier 'loss' cannot complete" in error
        assert f"by rank 1, which {cause}" in error


@launchers
@pytest.mark.parametrize("frozen", [0, 2])
def test_a_frozen_rank_is_named_and_the_job_ends(job, frozen):
    code = (
        f"rank() == {frozen} and signal.raise_signal(signal.SIGSTOP); report('loss'); sys.exit(1)"
    )
    status, output = jobs.run(*job(REPORTING + code), ROUNDEL_PEER_TIMEOUT_SECONDS="2")
    assert status != 0
    errors = errors_in(output)
    assert len(errors) == 2, output
    assert all(f"'loss' cannot complete: rank {frozen} is frozen" in e for e in errors.values())


@pytest.mark.matrix
def test_suspending_the_whole_job_blames_nobody():
    code = "init(); os.write(1, b'%d\\n' % os.getpid()); time.sleep(6); barrier()"
    with jobs.started(*jobs.bare(2, code), ROUNDEL_PEER_TIMEOUT_SECONDS="2") as job:
        ranks = [int(job.stdout.readline()) for _ in range(2)]
        for number, pause in [(signal.SIGSTOP, 3), (signal.SIGCONT, 0)]:
            for pid in ranks:
                os.kill(pid, number)
            time.sleep(pause)
        output, _ = job.communicate(timeout=jobs.DEADLINE)
    assert job.returncode == 0, output


def test_waiting_in_init_and_at_exit_is_reported():
    code = """
        late = os.environ["ROUNDEL_RANK"] == "1"
        time.sleep(2 * late); init(); barrier(); time.sleep(2 * late)
    """
    output = jobs.succeed(*jobs.bare(2, code), ROUNDEL_STALL_CHECK_TIME_SECONDS="0.5")
    assert "s in init() for the other ranks" in output
    assert "s at its exit for the other ranks" in output


def test_init_names_a_rank_that_has_exited_instead():
    status, output = jobs.run(
        *jobs.bare(2, "init(); late = rank(); barrier(); shutdown(); late or init()")
    )
    assert status != 0
    assert "init() cannot complete: rank 1 has exited" in output


def test_the_last_line_of_a_deadlocked_job_says_who_waits_for_what():
    command = jobs.bare(2, "init(); barrier('b' if rank() else 'a')")
    status, output = jobs.run(*command, ROUNDEL_DEADLOCK_TIMEOUT_SECONDS="1")
    assert status == 1
    waits = "cannot match: rank 0: waiting for barrier 'a'; rank 1: waiting for barrier 'b'"
    assert re.fullmatch(f"roundelrun: .* failed first: .*{waits}", output.splitlines()[-1])
