"""Wrappers that start a rank, and the processes that a rank starts."""

import sys

import pytest

import jobs

GATHER = "init(); print(f'ranks {allgather_object(rank())}')"
WRAPPER = [sys.executable, "-c", "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))"]
LAUNCHERS = {"roundelrun": [jobs.ROUNDELRUN, "-np", 2], "mpiexec": [jobs.mpiexec(), "-n", 2]}


def test_a_wrapper_may_start_one_script_after_another():
    twice = "import subprocess, sys; [subprocess.check_call(sys.argv[1:]) for _ in 'ab']"
    output = jobs.succeed(*jobs.python(2, twice), *jobs.alone(GATHER))
    assert output.count("ranks [0, 1]") == 4


@pytest.mark.matrix
def test_so_may_a_shell_or_else_it_gets_the_remedy():
    twice = ["sh", "-c", '"$@" && "$@"', "sh", *jobs.alone(GATHER)]
    assert jobs.succeed(*LAUNCHERS["roundelrun"], *twice).count("ranks [0, 1]") == 4
    assert "this launcher starts MPI only once" in jobs.run(*LAUNCHERS["mpiexec"], *twice)[1]


@pytest.mark.parametrize("first", ["", jobs.in_matrix("import roundel")])
def test_a_wrapped_script_may_import_mpi4py_before_init(first):
    code = f"{first}\nfrom mpi4py import MPI; assert MPI.COMM_WORLD.size == 2{jobs.WITHOUT_TORCH}"
    output = jobs.succeed(*LAUNCHERS["roundelrun"], *WRAPPER, sys.executable, "-c", code + GATHER)
    assert output.count("ranks [0, 1]") == 2


@pytest.mark.matrix
def test_a_wrapper_around_one_rank_alone_gets_the_remedy():
    code = f"""
        import os, subprocess, sys
        command = {jobs.alone(GATHER)!r}
        os.environ["RANK"] == "0" or os.execv(command[0], command)
        sys.exit(subprocess.call(command, env=os.environ | {{"ROUNDEL_START_TIMEOUT": "0.5"}}))
    """
    assert "pass it close_fds=False" in jobs.run(*jobs.python(2, code))[1]


def test_a_wrapped_rank_that_fails_is_named():
    code = "init(); rank() == 1 and {}['loss']; barrier()"
    status, output = jobs.run(*LAUNCHERS["roundelrun"], *WRAPPER, *jobs.alone(code))
    assert status == 1
    assert "rank 1 on host localhost failed first: it raised KeyError: 'loss'" in output


def test_a_wrapper_under_mpiexec_works_or_gets_the_remedy():
    """Yama and Docker forbid a process to take a descriptor from its parent."""
    status, output = jobs.run(*LAUNCHERS["mpiexec"], *WRAPPER, *jobs.alone(GATHER))
    take = "ctypes.CDLL(None).syscall(438, os.pidfd_open(os.getppid()), 1, 0)"  # pidfd_getfd
    probe = f"import ctypes, os; exit({take} < 0)"
    if jobs.run(*WRAPPER, sys.executable, "-c", probe)[0] == 0:
        assert (status, output.count("ranks [0, 1]")) == (0, 2)
    else:
        assert "pass close_fds=False to subprocess" in output


@pytest.mark.parametrize("launcher", ["roundelrun", jobs.in_matrix("mpiexec")])
def test_a_child_has_its_ranks_place_and_cannot_communicate(tmp_path, launcher):
    (tmp_path / "train.py").write_text(
        jobs.WITHOUT_TORCH
        + """
import multiprocessing, shlex, subprocess
from roundel.common._basics import ProcessSet, global_process_set
last = ProcessSet([1])
init(process_sets=[last])

def ask():
    assert (global_process_set.rank(), global_process_set.size()) == (rank(), 2)
    assert (last.included(), last.size()) == (rank() == 1, 1)
    try:
        barrier()
    except ValueError as error:
        return rank(), size(), str(error)

if sys.argv[1:] == ["child"]:
    own, ranks, error = ask()
    assert ranks == 2 and f"child of rank {own}" in error
    sys.exit(own + 5)
if __name__ == "__main__":
    for method in ("spawn", "forkserver"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            own, ranks, error = pool.apply(ask)
        assert (own, ranks) == (rank(), 2) and f"child of rank {own}" in error
    child = [sys.executable, __file__, "child"]
    assert subprocess.call(child, env=os.environ.copy()) == rank() + 5
    assert os.system(shlex.join(child)) >> 8 == rank() + 5
    barrier()
"""
    )
    assert jobs.succeed(*LAUNCHERS[launcher], sys.executable, tmp_path / "train.py") == ""


@pytest.mark.matrix
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_worker_survives_the_scripts_import_of_mpi4py(tmp_path, ranks):
    (tmp_path / "train.py").write_text(
        f"""
from mpi4py import MPI
import concurrent.futures, multiprocessing
{jobs.WITHOUT_TORCH}
init()
if __name__ == "__main__":
    for method in ("spawn", "forkserver"):
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
            assert pool.submit(size).result() == {ranks}
"""
    )
    jobs.succeed(jobs.ROUNDELRUN, "-np", ranks, sys.executable, tmp_path / "train.py")


@pytest.mark.matrix
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_child_whose_environment_is_older_than_init_is_no_rank(tmp_path, launcher):
    (tmp_path / "train.py").write_text(
        jobs.WITHOUT_TORCH
        + """
import multiprocessing, subprocess
if sys.argv[1:] == ["child"]:
    init()
    assert not _native.is_initialized()
    sys.exit(rank() + 5)
if __name__ == "__main__":
    earlier = os.environ.copy()
    server = multiprocessing.get_context("forkserver")
    server.set_forkserver_preload(["roundel.common._lifecycle"])
    server.Pool(1).terminate()
    init()
    with server.Pool(1) as pool:
        assert pool.apply(rank) == rank()
    assert subprocess.call([sys.executable, __file__, "child"], env=earlier) == rank() + 5
"""
    )
    jobs.succeed(*LAUNCHERS[launcher], sys.executable, tmp_path / "train.py")


def start_from_a_rank(command):
    return (
        f"import subprocess; init(); rank() or subprocess.run({command!r}, check=True); barrier()"
    )


def test_a_native_child_is_refused():
    _, output = jobs.run(*jobs.bare(2, start_from_a_rank([str(jobs.BIN / "roundel-bench")])))
    assert "roundel-bench: this process is a child of rank 0" in output


def test_a_rank_may_start_a_job_of_its_own():
    inner = [str(word) for word in jobs.bare(2, GATHER)]
    assert jobs.succeed(*jobs.bare(2, start_from_a_rank(inner))) == "ranks [0, 1]\n" * 2


@pytest.mark.parametrize("launcher", [[], [jobs.ROUNDELRUN, "-np", 1, "--no-prefix"]])
def test_the_child_of_a_single_rank_is_a_job_of_its_own(launcher):
    code = start_from_a_rank(jobs.alone(GATHER))
    assert jobs.succeed(*launcher, *jobs.alone(code)) == "ranks [0]\n"


def test_only_one_process_becomes_a_rank():
    code = """
        (reader, writer), (done, finish) = os.pipe(), os.pipe()
        if os.fork() == 0:
            init()
            os.write(writer, b"x")
            os.read(done, 1)
            sys.exit()
        os.read(reader, 1)
        try:
            init()
        except Exception as error:
            print(error)
        os.write(finish, b"x")
        os.wait()
    """
    assert "another process has called init() as rank 1" in jobs.succeed(*jobs.bare(2, code))
