"""Jobs under a container's limits, which a mount namespace and ulimit stand in for."""

import os

import pytest

import jobs

JOB = "init(); print(len(allgather_object(bytes(100_000))))"


def in_namespace(setup, *command):
    if jobs.run("unshare", "--mount", "true")[0] != 0:
        pytest.skip("making namespaces needs root")
    return ["unshare", "--mount", "sh", "-ec", f'{setup}; exec "$@"', "sh", *command]


def with_dev_shm(size, *command):
    return in_namespace(f"mount -t tmpfs -o size={size} tmpfs /dev/shm", *command)


@pytest.mark.parametrize("flags", [[], jobs.in_matrix(["--tcp"])])
def test_a_mebibyte_of_dev_shm_for_each_rank_is_enough(flags):
    assert jobs.succeed(*with_dev_shm("3m", *jobs.bare(3, JOB, *flags))) == "3\n" * 3


@pytest.mark.matrix
@pytest.mark.alone
def test_dockers_dev_shm_holds_64_ranks():
    command = with_dev_shm("64m", *jobs.bare(64, JOB, "--start-timeout", 300))
    assert jobs.succeed(*command, deadline=600).count("64\n") == 64


@pytest.mark.parametrize("launcher", [[jobs.ROUNDELRUN, "-np", 2], [jobs.mpiexec(), "-n", 2]])
def test_too_small_a_dev_shm_is_named(launcher):
    status, output = jobs.run(*with_dev_shm("64k", *launcher, *jobs.alone(JOB)))
    assert status != 0
    assert "64 of its 64 KiB are free" in output
    assert "--shm-size" in output


@pytest.mark.parametrize(
    ("size", "given", "taken"),
    [("1g", "sm,tcp", "sm,tcp"), ("4m", "sm,tcp", "sysv,tcp"), ("4m", "^ib", "^ib,posix")],
)
def test_the_users_transports_lose_only_what_does_not_fit(size, given, taken):
    command = with_dev_shm(size, jobs.ROUNDELRUN, "-np", 1, "--no-prefix", "printenv", "UCX_TLS")
    assert jobs.succeed(*command, UCX_TLS=given) == f"{taken}\n"


def test_a_rank_has_as_many_threads_as_its_quota_allows():
    if len(os.sched_getaffinity(0)) == 1:
        pytest.skip("one core leaves nothing to limit")
    # The quota is at the top of each hierarchy, above whatever cgroup the test runs in.
    setup = """
        mounts=$(awk '$3 ~ /^cgroup/ {print $2}' /proc/mounts)
        for mount in $mounts; do
            mount -t tmpfs tmpfs $mount
            echo 150000 100000 >$mount/cpu.max
        done"""
    command = [jobs.ROUNDELRUN, "-np", 1, "--no-prefix", "printenv", "OMP_NUM_THREADS"]
    assert jobs.succeed(*in_namespace(setup, "env", "-u", "OMP_NUM_THREADS", *command)) == "1\n"


def test_a_low_limit_on_open_files_is_raised():
    command = ["sh", "-c", 'ulimit -S -n 20; exec "$@"', "sh", *jobs.bare(2, JOB)]
    assert jobs.succeed(*command) == "2\n" * 2


@pytest.mark.parametrize(("flag", "said"), [("-S", "ranks 2"), ("", "raise it with `ulimit -n`")])
def test_a_rank_minds_that_limit_under_other_launchers(flag, said):
    code = "init(); print(f'ranks {size()}')"
    limited = ["sh", "-c", f'ulimit {flag} -n 16; exec "$@"', "sh", *jobs.alone(code)]
    assert said in jobs.run(jobs.mpiexec(), "-n", 2, *limited)[1]


def test_a_low_hard_limit_on_open_files_is_named():
    status, output = jobs.run("sh", "-c", 'ulimit -n 40; exec "$0" -np 2 true', jobs.ROUNDELRUN)
    assert status == 127
    assert "the limit is 40: raise it with `ulimit -n`" in output
