"""roundelrun gives its ranks the variables that torchrun would."""

import re
import socket

import pytest

import jobs

SHOW = "echo $MASTER_ADDR $MASTER_PORT $TORCHELASTIC_RUN_ID"


def shell(ranks, script, *flags):
    return [jobs.ROUNDELRUN, "-np", ranks, "--no-prefix", *flags, "sh", "-c", script]


def test_the_ranks_places():
    output = jobs.succeed(jobs.ROUNDELRUN, "-np", 2, "env", RANK="7", WORLD_SIZE="9")
    for rank in (0, 1):
        expected = f"""
            RANK={rank} LOCAL_RANK={rank} ROLE_RANK={rank} GROUP_RANK=0 ROLE_NAME=default
            WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 ROLE_WORLD_SIZE=2 GROUP_WORLD_SIZE=1
            MASTER_ADDR=127.0.0.1 TORCHELASTIC_USE_AGENT_STORE=False
            TORCHELASTIC_RESTART_COUNT=0 TORCHELASTIC_MAX_RESTARTS=0"""
        assert set(expected.split()) <= set(re.findall(rf"\[{rank}\]<stdout>:(.*)", output))


def test_a_job_has_its_port_and_its_id_to_itself():
    with jobs.started(*shell(1, f"{SHOW}; sleep 1000")) as first:
        _, port, run_id = jobs.read_until(first, "\n").split()
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(("", int(port)))
        socket.create_server(("", int(port))).close()  # As PyTorch's store does.
        [line] = set(jobs.succeed(*shell(2, SHOW)).splitlines())
    assert run_id.startswith("roundelrun-")
    assert port not in line.split()
    assert run_id not in line


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"MASTER_ADDR": "head", "MASTER_PORT": "81"}, "head 81"),
        ({"MASTER_ADDR": "head"}, r"head \d{4,5}"),
        ({"MASTER_PORT": "81"}, "127.0.0.1 81"),
        ({"MASTER_ADDR": "head", "MASTER_PORT": "81", "RANK": "0"}, r"127.0.0.1 \d{4,5}"),
    ],
)
def test_the_users_address_is_kept_and_an_outer_launchers_is_not(variables, expected):
    assert re.match(f"{expected} ", jobs.succeed(*shell(1, SHOW), **variables))


def test_each_world_has_its_own_id_and_counts_the_restarts():
    script = (
        "echo world $TORCHELASTIC_RESTART_COUNT/$TORCHELASTIC_MAX_RESTARTS $TORCHELASTIC_RUN_ID"
    )
    _, output = jobs.run(*shell(1, f"{script}; false", "--min-np", 1, "--reset-limit", 1))
    worlds = dict(re.findall(r"^world (\S+) (roundelrun-\w+)", output, re.MULTILINE))
    assert list(worlds) == ["0/1", "1/1"]
    assert worlds["0/1"] != worlds["1/1"]


@pytest.mark.matrix
def test_a_script_for_torchrun_runs_on_gloo():
    code = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(total)
        print("total", total.item())
        dist.destroy_process_group()
    """
    assert jobs.succeed(*jobs.python(2, code)).count("total 3") == 2


@pytest.mark.matrix
def test_the_back_end_may_be_made_again_and_follows_a_job_of_some_ranks():
    code = """
        import os, torch.distributed as dist, roundel.torch as hvd
        hvd.init([int(os.environ["RANK"])])
        for _ in range(2):
            dist.init_process_group("roundel")
            assert (dist.get_rank(), dist.get_world_size()) == (0, 1)
            dist.destroy_process_group()
    """
    jobs.succeed(*jobs.python(2, code))
