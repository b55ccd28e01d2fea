"""Ranks on several hosts that no MPI launcher has started."""

import contextlib
import shlex
import sys

import pytest

import jobs

SUITE = jobs.ROOT / "build/release/tests/cpp/mpi_tests"
SSH = ["ssh", "-o", "StrictHostKeyChecking=accept-new"]


def succeed_on(commands):
    with contextlib.ExitStack() as stack:
        started = [
            stack.enter_context(jobs.started(*SSH, host, shlex.join(map(str, command))))
            for host, command in commands
        ]
        for process in started:
            output, _ = process.communicate(timeout=jobs.DEADLINE)
            assert process.returncode == 0, output


def with_variables(hosts, *command):
    address = [f"WORLD_SIZE={len(hosts)}", "MASTER_ADDR=host1", "MASTER_PORT=29500"]
    return [(host, ["env", f"RANK={rank}", *address, *command]) for rank, host in enumerate(hosts)]


def test_ranks_that_alternate_between_hosts():
    code = "init(); assert allgather_object(_native.local_rank()) == [0, 0, 1]"
    succeed_on(with_variables(["host1", "host2", "host1"], *jobs.alone(code)))


@pytest.mark.matrix
def test_conformance():
    succeed_on(with_variables(["host1", "host1", "host2"], SUITE, 2, 1))


@pytest.mark.matrix
def test_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes", 2, "--nproc-per-node", 2]
    rest = ["--master-addr", "host1", "--no-python", SUITE, 2, 2]
    succeed_on([(f"host{n + 1}", [*torchrun, "--node-rank", n, *rest]) for n in range(2)])
