"""The real torchrun and torch.multiprocessing.spawn."""

import sys
import textwrap

import pytest

import jobs

GATHER = "init(); assert allgather_object(rank()) == [0, 1]; print('met')"


def test_a_program_without_pytorch_restarts_under_torchrun():
    """Its second start finds the first one's address in torchrun's store."""
    code = GATHER + "; sys.exit(os.environ['TORCHELASTIC_RESTART_COUNT'] == '0')"
    output = jobs.succeed(*jobs.torchrun(2, "--max-restarts", 1, "--no-python"), *jobs.alone(code))
    assert output.count("met") >= 3


def script(folder, code):
    (folder / "train.py").write_text(textwrap.dedent(code))
    return folder / "train.py"


@pytest.mark.matrix
@pytest.mark.parametrize(
    "start",
    [
        "dist.init_process_group('roundel')",
        "import roundel.torch as hvd; hvd.init(); dist.init_process_group('roundel')",
        "import roundel.torch as hvd; dist.init_process_group('gloo'); hvd.init()",
    ],
)
def test_pytorch_under_torchrun(tmp_path, start):
    code = f"""
        import torch, torch.distributed as dist
        {start}
        import roundel.torch as hvd
        total = hvd.allreduce(torch.ones(1), op=hvd.Sum)
        dist.all_reduce(total)
        assert total == 4 and hvd.rank() == dist.get_rank()
        dist.destroy_process_group()
    """
    jobs.succeed(*jobs.torchrun(2), script(tmp_path, code))


@pytest.mark.matrix
@pytest.mark.parametrize("outer", [[jobs.mpiexec(), "-n", 1], [jobs.ROUNDELRUN, "-np", 1]])
def test_torchrun_inside_an_mpi_launcher(outer):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    meeting = [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    output = jobs.succeed(*outer, *torchrun, *meeting, "--no-python", *jobs.alone(GATHER))
    assert output.count("met") == 2


SPAWNING = """
import os, sys, torch, torch.distributed as dist, roundel.torch as hvd

def by_variables(rank, port):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    hvd.init()
    dist.init_process_group("gloo")  # It takes the same port.

def by_back_end(rank, port):
    dist.init_process_group("roundel", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)

def by_file(rank, port):
    dist.init_process_group("gloo", f"file://{__file__}.store", rank=rank, world_size=2)
    hvd.init()

def by_nothing(rank, port):
    hvd.init()

def by_size_only(rank, port):
    os.environ["WORLD_SIZE"] = "2"
    hvd.init()

def train(rank, how, port):
    globals()[how](rank, port)
    assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == hvd.size()
    print(f"met {hvd.size()}", flush=True)

if __name__ == "__main__":
    torch.multiprocessing.start_processes(train, sys.argv[2:], 2, start_method=sys.argv[1])
"""


@pytest.mark.parametrize(
    ("method", "how"),
    [
        ("fork", "by_back_end"),
        jobs.in_matrix("spawn", "by_back_end"),
        jobs.in_matrix("spawn", "by_variables"),
        jobs.in_matrix("forkserver", "by_file"),
    ],
)
def test_spawn(tmp_path, method, how):
    output = jobs.succeed(sys.executable, script(tmp_path, SPAWNING), method, how, jobs.free_port())
    assert output.count("met 2") == 2
    assert "roundel:" not in output


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("launcher", "how"),
    [([], "by_nothing"), ([], "by_size_only"), ([jobs.ROUNDELRUN, "-np", 1], "by_nothing")],
)
def test_spawned_processes_do_not_train_alone(tmp_path, launcher, how):
    method = "spawn" if launcher else "fork"
    command = [*launcher, sys.executable, script(tmp_path, SPAWNING), method, how, 0]
    status, output = jobs.run(*command)
    assert status != 0
    assert "each would train alone. Before init(), set RANK" in output
