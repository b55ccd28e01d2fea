"""Untouched Horovod scripts, and jobs on a part of the launcher's processes."""

import sys

import pytest

import jobs

SCRIPT = """
import subprocess, sys
import horovod
import horovod.torch as hvd
from horovod.common.exceptions import HorovodInternalError
from horovod.torch.mpi_ops import Sum
import torch, roundel.torch

assert __name__ == "__main__" and sys.argv[1:] == ["a b", "-m"]
assert hvd is horovod.torch and hvd.allreduce is roundel.torch.allreduce
assert hvd.allgather is not roundel.torch.allgather
assert HorovodInternalError is hvd.HorovodInternalError
assert roundel.torch.__spec__.name == "roundel.torch"
subprocess.run([sys.executable, "-c", "import horovod.common.exceptions"], check=True)
try:
    import horovod.spark
except ImportError as error:
    assert "Roundel stands in" in str(error)
hvd.init()
sys.stdout.write(f"total {hvd.allreduce(torch.ones(1), op=Sum).item()}\\n")
"""


@pytest.mark.parametrize(
    "start", [["--as-horovod", sys.executable], [sys.executable, "-u", "-m", "roundel.as_horovod"]]
)
@pytest.mark.sampled
def test_a_horovod_script_runs_beside_an_installed_horovod(tmp_path, start):
    installed = tmp_path / "site/horovod"
    installed.mkdir(parents=True)
    for name in ("__init__.py", "spark.py"):
        (installed / name).write_text("raise SystemExit('the real Horovod')")
    script = tmp_path / "train.py"
    script.write_text(SCRIPT)
    output = jobs.succeed(
        jobs.ROUNDELRUN, "-np", 2, *start, script, "a b", "-m", PYTHONPATH=str(installed.parent)
    )
    assert output.count("total 2.0") == 2


@pytest.mark.parametrize("start", ["-O -m {}", "-O -m{}", "-Om {}", "-Om{}"])
def test_the_alias_keeps_pythons_flags(tmp_path, start):
    script = tmp_path / "train.py"
    script.write_text("import horovod; print('optimized:', not __debug__)")
    words = start.format("roundel.as_horovod").split()
    assert "optimized: True" in jobs.succeed(sys.executable, *words, script)


def test_the_alias_is_off_unless_asked_for():
    status, output = jobs.run(sys.executable, "-c", "import roundel.as_horovod, horovod")
    assert status != 0
    assert "No module named 'horovod'" in output


def test_init_on_a_list_of_ranks():
    code = """
        launched = int(os.environ["ROUNDEL_RANK"])
        try:
            init([(launched + 1) % 3])
        except ValueError as error:
            assert "must list itself" in str(error)
        init([1] if launched == 1 else [2, 0])
        assert allgather_object(launched) == ([1] if launched == 1 else [2, 0])
        barrier(); shutdown(); init()
        assert size() == 3
        barrier()
    """
    jobs.succeed(*jobs.bare(3, code))


def test_mpi4py_communicators():
    code = """
        from mpi4py import MPI
        from roundel.common._process_sets import ProcessSet
        launched = MPI.COMM_WORLD.rank
        half = MPI.COMM_WORLD.Split(launched % 2, -launched)
        init(half)
        assert (rank(), size()) == (half.rank, half.size)
        assert allgather_object(launched) == half.allgather(launched)
        barrier(); shutdown()

        sets = [ProcessSet(half), ProcessSet([0, 1])]
        init(MPI.COMM_WORLD, process_sets=sets)
        assert sets[0].ranks == ([1] if launched == 1 else [0, 2])
        assert allgather_object(launched, process_set=sets[0]) == sets[0].ranks
        assert sets[1].process_set_id == 2
        barrier()
    """
    jobs.succeed(*jobs.bare(3, code))


def test_torchruns_variables_must_agree_with_the_job():
    code = "import roundel.torch, torch.distributed as dist; dist.init_process_group('gloo')"
    status, output = jobs.run(sys.executable, "-c", code, RANK="1", WORLD_SIZE="1")
    assert status != 0
    assert "rank 1 of 1, but to Roundel it is rank 0 of 1" in output


def test_verify_every_is_read_from_the_environment():
    code = """
        import torch, roundel.torch as hvd
        hvd.init()
        weight = torch.nn.Parameter(torch.zeros(1))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), [("w", weight)])
        for step in range(5):
            weight.data += hvd.rank() * (step == 2)
            optimizer.step()
    """
    status, output = jobs.run(*jobs.python(2, code), ROUNDEL_VERIFY_EVERY="3")
    assert status != 0
    assert "by step 3:\n  'w': ranks [1] differ from ranks [0]" in output
