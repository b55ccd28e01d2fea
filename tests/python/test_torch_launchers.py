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


EARLY_EXIT = """
import time, torch, torch.distributed as dist
dist.init_process_group("roundel")
value, rank = torch.tensor([7.0 * (dist.get_rank() == 0)]), dist.get_rank()
"""


@pytest.mark.matrix
@pytest.mark.parametrize("end", ["dist.destroy_process_group()", "exit(0)"])
def test_a_rank_may_exit_first(end):
    chain = """
        rank > 0 and (dist.recv(value, rank - 1), time.sleep(1))
        rank < 2 and dist.send(value, rank + 1)
        print(value.item())
    """
    assert jobs.succeed(*jobs.python(3, EARLY_EXIT + textwrap.dedent(chain) + end)) == "7.0\n" * 3


@pytest.mark.matrix
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_child_of_multiprocessing_may_exit_first(tmp_path, method):
    code = """
        import sys, time, torch, torch.distributed as dist
        def main(rank):
            dist.init_process_group("roundel", f"file://{sys.argv[2]}", rank=rank, world_size=3)
            rest = dist.new_group([1, 2])
            if rank > 0:
                time.sleep(1)
                dist.barrier(rest)
                print("went on")
        if __name__ == "__main__":
            torch.multiprocessing.start_processes(main, nprocs=3, start_method=sys.argv[1])
    """
    program = script(tmp_path, textwrap.dedent(code))
    assert jobs.succeed(sys.executable, program, method, tmp_path / "store").count("went on") == 2


@pytest.mark.matrix
def test_what_a_rank_has_started_before_its_exit_still_ends():
    code = """
        rank and time.sleep(1)
        dist.recv(value, 0) if rank else dist.isend(value.clone(), 1).get_future()
        rank and print(value.item())
    """
    assert jobs.succeed(*jobs.python(2, EARLY_EXIT + textwrap.dedent(code))) == "7.0\n"


@pytest.mark.matrix
def test_futures_complete_after_the_main_thread_has_ended():
    code = """
        import threading
        def train():
            threading.main_thread().join()
            print(dist.all_reduce(value, async_op=True).get_future().wait()[0].item())
        threading.Thread(target=train).start()
    """
    assert jobs.succeed(*jobs.python(2, EARLY_EXIT + textwrap.dedent(code))) == "7.0\n" * 2


@pytest.mark.matrix
def test_the_wait_at_exit_is_reported_and_is_no_stall():
    code = EARLY_EXIT + "rank or (time.sleep(5), print('saved'))"
    times = {"ROUNDEL_STALL_CHECK_TIME_SECONDS": "2", "ROUNDEL_STALL_SHUTDOWN_TIME_SECONDS": "3"}
    output = jobs.succeed(*jobs.python(2, code), **times)
    assert "at its exit for the other ranks to exit" in output
    assert "saved" in output
    assert "stalled" not in output


@pytest.mark.matrix
def test_a_receive_from_any_source_stalls_only_while_it_waits():
    code = """
        rank == 0 and dist.send(value, 1)
        rank == 1 and print("from", dist.recv(value))
        dist.barrier()
        time.sleep(2)
        dist.barrier()
        print("idle", flush=True)
        dist.recv(value)
    """
    times = {"ROUNDEL_STALL_CHECK_TIME_SECONDS": "1", "ROUNDEL_DEADLOCK_TIMEOUT_SECONDS": "3"}
    status, output = jobs.run(*jobs.python(3, EARLY_EXIT + textwrap.dedent(code)), **times)
    assert status != 0
    before, after = output.split("idle", 1)
    assert "from 0" in before
    assert "stalled" not in before
    assert "stalled" in after
    assert "cannot match" in after


@pytest.mark.matrix
def test_a_new_group_does_not_meet_the_messages_of_a_destroyed_one():
    code = """
        if rank == 0:
            left = dist.irecv(torch.zeros(1)), dist.isend(torch.zeros(1), 1)
        dist.destroy_process_group()
        dist.init_process_group("roundel")
        work = dist.isend(torch.full([1], 7.0), 1 - rank)
        dist.recv(value)
        work.wait()
        print(value.item())
        dist.barrier()
    """
    assert jobs.succeed(*jobs.python(2, EARLY_EXIT + textwrap.dedent(code))) == "7.0\n" * 2


@pytest.mark.matrix
def test_a_message_that_has_arrived_outlasts_its_sender():
    code = """
        rank == 1 and dist.send(value, 0)
        rank == 0 and dist.recv(value)
        dist.barrier()
        rank == 2 and dist.send(value, 0)
        try:
            rank == 2 or dist.recv(value, 2, tag=1)
        except RuntimeError:  # Rank 2 has exited.
            rank == 0 and print("from", dist.recv(value))
    """
    assert jobs.succeed(*jobs.python(3, EARLY_EXIT + textwrap.dedent(code))) == "from 2\n"


@pytest.mark.matrix
@pytest.mark.parametrize("call", ["dist.all_reduce(value)", "dist.recv(value, 0)", "hvd.join()"])
def test_what_needs_such_a_rank_fails_at_once(call):
    code = f"import roundel.torch as hvd; rank and {call}"
    status, output = jobs.run(
        *jobs.python(2, EARLY_EXIT + code), ROUNDEL_DEADLOCK_TIMEOUT_SECONDS="0"
    )
    assert status != 0
    assert "cannot complete: rank 0 has exited" in output


@pytest.mark.matrix
def test_the_ranks_that_remain_go_on_after_such_a_failure():
    code = """
        rest = dist.new_group([1, 2])
        if rank > 0:
            try:
                dist.barrier()
            except RuntimeError:
                rank == 2 and dist.send(value, 1)
                rank == 1 and print("from", dist.recv(value))
                dist.barrier(rest)
        dist.destroy_process_group()
    """
    assert jobs.succeed(*jobs.python(3, EARLY_EXIT + textwrap.dedent(code))) == "from 2\n"


@pytest.mark.matrix
@pytest.mark.parametrize("others", ["dist.all_reduce(value)", "time.sleep(1000)"])
def test_a_rank_that_is_failing_does_not_wait(others):
    command = jobs.python(2, EARLY_EXIT + f"{others} if rank else exit(3)")
    assert jobs.run(*command, ROUNDEL_DEADLOCK_TIMEOUT_SECONDS="0")[0] == 3
