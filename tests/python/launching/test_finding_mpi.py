"""Which MPI is loaded, and what a user is told. ci/test-mpis runs jobs on the others."""

from pathlib import Path

import pytest

import jobs
import roundel

LOADED = "init(); print({line.split()[-1] for line in open('/proc/self/maps') if 'libmpi' in line})"


def install(prefix, name):
    """Files with an MPI's names. Only loading them shows that they are empty."""
    for path in (prefix / "lib" / name, prefix / "bin/mpiexec"):
        path.parent.mkdir(parents=True)
        path.touch(0o755)
    return prefix


def check_build(**variables):
    return jobs.succeed(Path(roundel.__file__).parent / "bin/roundelrun", "-cb", **variables)


def test_importing_loads_no_mpi():
    jobs.succeed(*jobs.alone("assert 'libmpi' not in open('/proc/self/maps').read()"))


def test_check_build_says_which_was_found_and_why(tmp_path):
    site, chosen = (
        install(tmp_path / "a b", "libmpi.so.40"),
        install(tmp_path / "c", "libmpi.so.12"),
    )
    assert (
        f"library: {site}/lib/libmpi.so.40\n    family: Open MPI\n    mpiexec: {site}/bin/mpiexec\n"
        "    chosen because it is in LD_LIBRARY_PATH\n"
    ) in check_build(LD_LIBRARY_PATH=f"{site}/lib")
    for setting in (chosen, chosen / "lib", chosen / "lib/libmpi.so.12"):
        output = check_build(LD_LIBRARY_PATH=f"{site}/lib", ROUNDEL_MPI=str(setting))
        assert f"mpiexec: {chosen}/bin/mpiexec\n    chosen because ROUNDEL_MPI names it" in output


@pytest.mark.parametrize("name", ["libmpi.so.12", "libmpi.so.40"])
def test_mpiexec_brings_its_own_library(tmp_path, name):
    site = install(tmp_path, name)
    output = jobs.succeed(
        jobs.mpiexec(), "-n", 2, *jobs.alone(LOADED), LD_LIBRARY_PATH=f"{site}/lib"
    )
    assert output.count(str(Path(jobs.libmpi()).resolve())) == 2


@pytest.mark.parametrize("launcher", [[], [jobs.ROUNDELRUN, "-np", 1]])
def test_a_setting_that_names_no_mpi_is_refused(tmp_path, launcher):
    status, output = jobs.run(*launcher, *jobs.alone("init()"), ROUNDEL_MPI=str(tmp_path))
    assert status != 0
    assert f"ROUNDEL_MPI='{tmp_path}' is not an MPI library" in output


def test_a_broken_library_gets_the_remedy(tmp_path):
    site = install(tmp_path, "libmpi.so.12")
    _, output = jobs.run(*jobs.alone("init()"), LD_LIBRARY_PATH=f"{site}/lib")
    assert f"cannot load MPI ({site}/lib/libmpi.so.12" in output
    assert "because it is in LD_LIBRARY_PATH: mend it, or set ROUNDEL_MPI" in output


def test_mpi4py_may_be_imported_before_roundel():
    code = (
        "from mpi4py import MPI" + jobs.WITHOUT_TORCH + "init(); print(size(), MPI.COMM_WORLD.size)"
    )
    assert jobs.succeed(*jobs.python(2, code)) == "2 2\n" * 2


def test_mpi4py_may_start_mpi_under_mpiexec():
    code = "from mpi4py import MPI; init(); assert size() == MPI.COMM_WORLD.size == 2"
    jobs.succeed(jobs.mpiexec(), "-n", 2, *jobs.alone(code))
