"""One build on each MPI. ci/test-mpis installs them, and runs this."""

import os
import sys
from pathlib import Path

import pytest

import jobs
import roundel

CACHE = Path(os.environ["TEST_MPIS"])
LIBRARIES = {
    "mpich": CACHE / "pypi-mpich/lib/libmpi.so.12",
    "standard": CACHE / "pypi-mpich/lib/libmpi_abi.so.1",
    "intel": CACHE / "intel-mpi/lib/libmpi.so.12",
    "openmpi": CACHE / "openmpi5/lib/libmpi.so.40",
}
# It checks Roundel's results and MPI's own, and so each constant of the ABI.
BENCH = [Path(roundel.__file__).parent / "bin/roundel-bench", "-e", "4K", "-n", 2, "-c", "all"]


def gather_with(name):
    return f"""
        init()
        assert allgather_object(rank()) == [0, 1]
        assert {str(LIBRARIES[name].resolve())!r} in open("/proc/self/maps").read()
    """


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
@pytest.mark.parametrize("name", LIBRARIES)
def test_under_roundelrun(name, dtype):
    settings = {"ROUNDEL_MPI": str(LIBRARIES[name]), "ROUNDEL_SHARED_MEMORY": "0"}
    jobs.succeed(jobs.ROUNDELRUN, "-np", 3, *BENCH, "--dtype", dtype, **settings)


@pytest.mark.parametrize("name", ["mpich", "intel", "openmpi"])
def test_a_sites_module_chooses_it_for_mpi4py_too(name):
    code = """
        from mpi4py import MPI
        init(MPI.COMM_WORLD.Split(0, -MPI.COMM_WORLD.rank))
        assert rank() == 1 - MPI.COMM_WORLD.rank
    """
    jobs.succeed(
        *jobs.bare(2, code + gather_with(name)), LD_LIBRARY_PATH=str(LIBRARIES[name].parent)
    )


def test_a_quiet_job_is_seen_to_start_under_open_mpi():
    command = [jobs.ROUNDELRUN, "-np", 2, "--start-timeout", 3, "sleep", 4]
    jobs.succeed(*command, ROUNDEL_MPI=str(LIBRARIES["openmpi"]))


def test_open_mpis_launcher_brings_its_library():
    mpiexec = [CACHE / "openmpi5/bin/mpiexec", "--allow-run-as-root", "--oversubscribe", "-n", 2]
    jobs.succeed(*mpiexec, *jobs.alone(gather_with("openmpi")))


@pytest.mark.parametrize("name", ["mpich", "standard", "intel"])
def test_under_torchrun(name):
    command = [*jobs.torchrun(2, "--no-python"), *jobs.alone(gather_with(name))]
    jobs.succeed(*command, ROUNDEL_MPI=str(LIBRARIES[name]))


LEAVES_WITH_OS_EXIT = """
import os, sys, time, torch, torch.distributed as dist
def main(rank):
    os.environ["RANK"] = str(rank)
    dist.init_process_group("roundel")
    rank or os._exit(0)
    time.sleep(1)
    print("went on")
if "RANK" in os.environ:
    main(int(os.environ["RANK"]))
elif __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=2)
"""


@pytest.mark.parametrize(
    ("name", "launcher"),
    [*((name, "roundelrun") for name in LIBRARIES), ("mpich", "torchrun"), ("mpich", "spawn")],
)
def test_a_rank_of_the_back_end_may_leave_with_os_exit(tmp_path, name, launcher):
    (script := tmp_path / "train.py").write_text(LEAVES_WITH_OS_EXIT)
    command = {
        "roundelrun": [jobs.ROUNDELRUN, "-np", 2, sys.executable],
        "torchrun": jobs.torchrun(2),
        "spawn": [
            "env",
            "WORLD_SIZE=2",
            "MASTER_ADDR=127.0.0.1",
            f"MASTER_PORT={jobs.free_port()}",
            sys.executable,
        ],
    }[launcher]
    # Without this setting, torchrun's ranks would give up on a rank that skips PMI's end.
    settings = {"ROUNDEL_MPI": str(LIBRARIES[name]), "ROUNDEL_PEER_TIMEOUT_SECONDS": "0"}
    assert "went on" in jobs.succeed(*command, script, **settings)
