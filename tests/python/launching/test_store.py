"""Jobs that no MPI launcher has started, and whose ranks meet at Roundel's own store."""

import contextlib
import socket
import time

import pytest

import jobs

SUM = "init(); print('ranks', allgather_object(rank()), 'of', size())"


def place(rank, size, port, **more):
    variables = {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return {name: str(value) for name, value in (variables | more).items()}


def run_all(code, environments):
    """Returns each process's exit status and output."""
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(jobs.started(*jobs.alone(code), **e)) for e in environments]
        outputs = [process.communicate(timeout=jobs.DEADLINE)[0] for process in started]
    return [(process.returncode, output) for process, output in zip(started, outputs, strict=True)]


def run_ranks(code, ranks, size, **more):
    port = jobs.free_port()
    return run_all(code, [place(rank, size, port, **more) for rank in ranks])


def connect_when_open(port):
    for _ in range(jobs.DEADLINE * 50):
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection(("127.0.0.1", port))
        time.sleep(0.02)
    pytest.fail("rank 0 has never listened")


@pytest.mark.parametrize("host", ["127.0.0.1", jobs.in_matrix("localhost")])
def test_four_variables_are_enough(host):
    code = (
        SUM + "; shutdown(); init(); assert _native.local_size() == len(allgather_object(0)) == 3"
    )
    assert run_ranks(code, [2, 1, 0], 3, MASTER_ADDR=host) == [(0, "ranks [0, 1, 2] of 3\n")] * 3


def test_it_listens_only_at_the_named_address_and_until_all_have_joined():
    port = jobs.free_port()
    code = """
        import socket
        init()
        assert socket.socket().connect_ex(("127.0.0.1", int(os.environ["MASTER_PORT"]))) != 0
        barrier()
    """
    with jobs.started(*jobs.alone(code), **place(0, 2, port)) as first:
        # Neither of these strangers may disturb the job.
        with connect_when_open(port) as talker, connect_when_open(port), socket.socket() as probe:
            talker.sendall(b"GET / HTTP/1.0\n\n")
            assert probe.connect_ex(("127.0.0.2", port)) != 0
            jobs.succeed(*jobs.alone(code), **place(1, 2, port))
        assert first.wait(jobs.DEADLINE) == 0


def test_ranks_that_never_come_are_named():
    [(status, output)] = run_ranks("init()", [0], 3, ROUNDEL_START_TIMEOUT="0.5")
    assert status == 1
    assert "ranks 1, 2 of 3 have not come to init() in 0.5 s" in output
    assert "ROUNDEL_START_TIMEOUT" in output
    [(status, output)] = run_ranks("init()", [1], 2, ROUNDEL_START_TIMEOUT="0.2")
    assert status == 1
    assert "rank 0 of 2 has not come to init() in 0.2 s: cannot connect to 127.0.0.1:" in output


@pytest.mark.matrix
def test_the_ranks_that_have_come_learn_who_is_missing():
    for status, output in run_ranks("init()", [2, 0], 3, ROUNDEL_START_TIMEOUT="5"):
        assert status == 1
        assert "rank 1 of 3 has not come to init()" in output


def test_a_process_that_does_not_belong_is_refused_and_the_job_goes_on():
    port = jobs.free_port()
    with contextlib.ExitStack() as stack:
        first, *twins = (
            stack.enter_context(jobs.started(*jobs.alone(SUM), **place(rank, 3, port)))
            for rank in (0, 1, 1)
        )
        _, output = jobs.run(*jobs.alone(SUM), **place(1, 2, port))
        assert "started as rank 1 of 2, but rank 0's job has 3 ranks" in output
        for _ in range(jobs.DEADLINE * 50):
            if refused := [twin for twin in twins if twin.poll() is not None]:
                break
            time.sleep(0.02)
        assert "two processes were started as rank 1" in refused[0].stdout.read()
        jobs.succeed(*jobs.alone(SUM), **place(2, 3, port))
        assert first.wait(jobs.DEADLINE) == 0


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as other:
        _, output = jobs.run(*jobs.alone("init()"), **place(0, 2, other.getsockname()[1]))
    assert "Address already in use. MASTER_ADDR must be an address of rank 0's host" in output


@pytest.mark.parametrize(
    ("variables", "error"),
    [
        (place(0, 2, ""), "WORLD_SIZE is 2, but MASTER_PORT is not set"),
        (place(2, 2, 1), "RANK='2' is not a rank: with WORLD_SIZE=2 there are 0 to 1"),
        (place("", 2, 1), "sees only this one: set RANK too"),
        (place(0, 2, "http"), "MASTER_PORT='http' is not a whole number"),
        ({"HOROVOD_SIZE": "2"}, "started 2 ranks (HOROVOD_SIZE)"),
        (
            {"OMPI_COMM_WORLD_SIZE": "2", "ROUNDEL_MPI": jobs.libmpi()},
            "this launcher needs Open MPI",
        ),
    ],
)
def test_ranks_that_cannot_meet_do_not_train_alone(variables, error):
    status, output = jobs.run(*jobs.alone("init()"), **variables)
    assert status == 1
    assert error in output


def test_variables_that_are_set_after_init_are_refused():
    _, output = jobs.run(*jobs.alone("init(); os.environ.update(RANK='0', WORLD_SIZE='2'); init()"))
    assert "call init() only after the variables are set" in output


def test_roundelruns_only_rank_may_set_the_variables_itself():
    code = "os.environ['WORLD_SIZE'] = '2'; os.environ['ROUNDEL_START_TIMEOUT'] = '0.1'; init()"
    assert "rank 1 of 2 has not come" in jobs.run(*jobs.bare(1, code))[1]


def test_a_trial_of_ray_tune_is_a_job_of_its_own(tmp_path):
    (tmp_path / "ray").mkdir()
    (tmp_path / "ray/util.py").touch()
    (tmp_path / "ray/train.py").write_text("def get_context(): raise DeprecationWarning")
    output = jobs.succeed(*jobs.alone("import ray.train; " + SUM), PYTHONPATH=str(tmp_path))
    assert output == "ranks [0] of 1\n"


@pytest.mark.parametrize("restarts", ["0", "3"])
def test_an_elastic_script_is_refused_if_torchrun_would_lose_its_commits(restarts):
    code = """
        from roundel.common._elastic.run import State, run
        init()
        run(State.commit)(State(step=0))
    """
    status, output = jobs.run(*jobs.alone(code), TORCHELASTIC_MAX_RESTARTS=restarts)
    assert status == ("commits do not outlive a restart by torchrun" in output) == (restarts != "0")


@pytest.mark.matrix
@pytest.mark.parametrize("nodes", ["--nnodes=1:1", "--nnodes=1:2", "--nnodes 1:2", ""])
def test_so_it_is_if_nodes_may_join(nodes):
    code = "from roundel.common._elastic.run import State, run; init(); run(id)(State(step=0))"
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    flags = [*nodes.split(), *meeting, "--rdzv-conf=last_call_timeout=1", "--no-python"]
    status, output = jobs.run(*jobs.torchrun(1, *flags), *jobs.alone(code), PET_NNODES="1:3")
    assert status == ("commits do not outlive a restart" in output) == ("1:1" not in nodes)


def test_world_size_alone_is_another_programs():
    assert jobs.succeed(*jobs.alone(SUM), WORLD_SIZE="2") == "ranks [0] of 1\n"


def test_a_rank_that_dies_while_mpi_starts_is_named():
    port = jobs.free_port()
    with jobs.started(*jobs.alone("init()"), **place(0, 2, port)) as first:
        with connect_when_open(port) as second:
            second.sendall(b"roundel-store-1 _ 1 2 elsewhere\n")
            assert second.makefile().readline() == "joined 1\n"
        output, _ = first.communicate(timeout=jobs.DEADLINE)
    assert first.returncode == 1
    assert (
        output
        == "roundel: error: init() cannot complete: rank 1 has ended while MPI was starting\n"
    )


@pytest.mark.parametrize("killed", [0, jobs.in_matrix(1)])
def test_no_rank_waits_at_its_exit_for_one_that_was_killed(killed):
    code = (
        f"init(); own = rank(); barrier(); shutdown(); own == {killed} and os.kill(os.getpid(), 9)"
    )
    _, output = run_ranks(code, [0, 1], 2)[1 - killed]
    assert f"rank {killed} has ended abruptly" in output


def test_a_rank_that_raises_fails_the_others():
    results = run_ranks("init(); 1 / rank(); barrier()", [0, 1], 2)
    assert [status for status, _ in results] == [1, 1]
    assert "shut down by rank 0, which raised ZeroDivisionError" in results[1][1]


def test_a_sites_open_mpi_is_passed_over(tmp_path):
    (tmp_path / "libmpi.so.40").touch()
    results = run_ranks(SUM, [0, 1], 2, LD_LIBRARY_PATH=tmp_path)
    assert results == [(0, "ranks [0, 1] of 2\n")] * 2


def test_srun_without_mpi():
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "node7", "SLURM_STEP_ID": "0"}
    step["SLURM_JOB_ID"] = str(jobs.free_port())
    results = run_all(SUM, [step | {"SLURM_PROCID": rank} for rank in "01"])
    assert results == [(0, "ranks [0, 1] of 2\n")] * 2


def test_mpi4py_works_after_init_and_is_refused_before():
    code = "init(); from mpi4py import MPI; print(MPI.COMM_WORLD.allreduce(1))"
    assert run_ranks(code, [0, 1], 2) == [(0, "2\n")] * 2
    [(_, output)] = run_ranks("from mpi4py import MPI; init()", [0], 2)
    assert "Call init() first" in output
