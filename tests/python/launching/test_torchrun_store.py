"""Ranks that meet at torchrun's store. A process with such a store stands in for its agent."""

import contextlib
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import jobs
from test_store import SUM, place, run_all

AGENT = """
import time, torch.distributed as dist
store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
print("port", store.port, "is open", flush=True)
time.sleep(3600)
"""


@pytest.fixture(scope="module")
def agent():
    with jobs.started(sys.executable, "-c", AGENT) as process:
        process.port = jobs.read_until(process, "is open\n").split()[-3]
        yield process


def under(agent, rank, size, **more):
    torchruns = {"TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    return place(rank, size, agent.port, **torchruns, **more)


def run_ranks(agent, code, ranks, size, **more):
    return run_all(code, [under(agent, rank, size, **more) for rank in ranks])


def test_job_after_job_meets_there(agent):
    for ranks in ([1, 0], [2, 1, 0], [1, 0]):
        expected = 0, f"ranks {sorted(ranks)} of {len(ranks)}\n"
        assert set(run_ranks(agent, SUM, ranks, len(ranks))) == {expected}


def listens(process):
    folder = Path(f"/proc/{process.pid}")
    rows = [
        line.split() for table in folder.glob("net/tcp*") for line in table.read_text().splitlines()
    ]
    listeners = {f"socket:[{row[9]}]" for row in rows if row[3] == "0A"}
    return any(file.resolve().name in listeners for file in (folder / "fd").iterdir())


def test_rank_0_opens_no_port_while_it_waits(agent):
    settings = under(agent, 0, 2, ROUNDEL_STALL_CHECK_TIME_SECONDS=0.1)
    with jobs.started(*jobs.alone("init()"), **settings) as first:
        jobs.read_until(first, "warning: rank 1 of 2 has not come to init()")
        assert listens(agent)
        assert not listens(first)


def test_ranks_that_never_come_are_named(agent):
    [(_, output)] = run_ranks(agent, "init()", [0], 3, ROUNDEL_START_TIMEOUT=0.2)
    assert "ranks 1, 2 of 3 have not come to init() in 0.2 s" in output
    # That error, which the store has kept, is no answer to a later rank.
    [(_, output)] = run_ranks(agent, "init()", [1], 3, ROUNDEL_START_TIMEOUT=0.2)
    assert "rank 0 of 3 has not come to init() in 0.2 s" in output


def test_a_script_that_moves_the_port_gets_the_remedy(agent):
    code = f"os.environ['MASTER_PORT'] = '{jobs.free_port()}'; init()"
    [(_, output)] = run_ranks(agent, code, [0], 2)
    assert "If the script sets MASTER_ADDR or MASTER_PORT, leave them to torchrun" in output


@pytest.mark.matrix
def test_the_ranks_that_have_come_learn_who_is_missing(agent):
    for _, output in run_ranks(agent, "init()", [2, 0], 3, ROUNDEL_START_TIMEOUT=5):
        assert "rank 1 of 3 has not come to init()" in output


@pytest.mark.matrix
@pytest.mark.parametrize("killed", [0, 2])
def test_no_rank_waits_at_its_exit_for_one_that_was_killed(agent, killed):
    code = f"init(); own = rank(); shutdown(); own == {killed} and os.kill(os.getpid(), 9)"
    results = run_ranks(agent, code, range(3), 3, ROUNDEL_PEER_TIMEOUT_SECONDS=3)
    assert f"rank {killed} has ended abruptly" in results[1][1]


@pytest.mark.matrix
def test_the_ranks_outlast_a_suspended_agent(agent):
    code = "init(); print('joined', flush=True); time.sleep(9 + 3 * rank())"
    with contextlib.ExitStack() as stack:
        settings = [under(agent, rank, 2, ROUNDEL_PEER_TIMEOUT_SECONDS=2) for rank in range(2)]
        ranks = [stack.enter_context(jobs.started(*jobs.alone(code), **s)) for s in settings]
        for process in ranks:
            jobs.read_until(process, "joined\n")
        agent.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(subprocess.TimeoutExpired):
                ranks[0].wait(8)
        finally:
            agent.send_signal(signal.SIGCONT)
        assert [process.communicate(timeout=jobs.DEADLINE)[0] for process in ranks] == ["", ""]
