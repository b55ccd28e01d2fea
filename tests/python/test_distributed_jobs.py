"""Whole jobs on the torch.distributed back end: early exits, and messages that stay pending."""

import sys
import textwrap

import pytest

import jobs

pytestmark = pytest.mark.matrix

EARLY_EXIT = """
import os, threading, time, torch, torch.distributed as dist
dist.init_process_group("roundel")
value, rank = torch.tensor([7.0 * (dist.get_rank() == 0)]), dist.get_rank()
"""


@pytest.mark.parametrize(
    "end",
    [
        "dist.destroy_process_group()",
        "exit(0)",
        "os._exit(0)",
        "rank or os._exit(0)",
        "threading.Thread(target=os._exit, args=[0]).start(), time.sleep(1), print('went on')",
    ],
)
def test_a_rank_may_exit_first(end):
    chain = """
        rank > 0 and (dist.recv(value, rank - 1), time.sleep(1))
        rank < 2 and dist.send(value, rank + 1)
        print(value.item(), flush=True)
    """
    assert jobs.succeed(*jobs.python(3, EARLY_EXIT + textwrap.dedent(chain) + end)) == "7.0\n" * 3


def test_a_failing_os_exit_waits_for_nobody():
    status, output = jobs.run(
        *jobs.python(2, EARLY_EXIT + "os._exit(3) if rank else time.sleep(999)")
    )
    assert (status, "rank 1" in output) == (3, True), output


def test_os_exit_ends_the_process_even_if_leaving_the_job_raises():
    code = """
        from roundel.common._lifecycle import before_shutdown
        rank and before_shutdown(lambda: 1 / 0)
        try:
            os._exit(0)
        except Exception:
            print("went", "on")
    """
    status, output = jobs.run(*jobs.python(2, EARLY_EXIT + textwrap.dedent(code)))
    assert (status, "ZeroDivisionError" in output, "went on" in output) == (1, True, False), output


def test_a_forked_child_exits_without_its_rank():
    code = "os.wait() if os.fork() else os._exit(0)\ndist.all_reduce(value)\nprint(value.item())"
    assert jobs.succeed(*jobs.python(2, EARLY_EXIT + code)) == "7.0\n" * 2


def test_a_pytorch_that_reads_only_the_older_entry_point_finds_the_back_end():
    program = """
        import sys, torch, torch.distributed as dist
        version, torch.__version__ = torch.__version__, type(torch.__version__)("2.13.0")
        torch._import_device_backends()
        torch.__version__ = version
        dist.Backend._ensure_backend_registered = lambda name: None
        assert "roundel" not in sys.modules
        dist.init_process_group("roundel")
        dist.all_reduce(value := torch.ones(1))
        print(value.item())
    """
    assert jobs.succeed(*jobs.python(2, program)) == "2.0\n" * 2


SPAWNED = """
import sys, time, torch, torch.distributed as dist
def main(rank):
    dist.init_process_group("roundel", f"file://{sys.argv[2]}", rank=rank, world_size=3)
    exec(sys.argv[3])
if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, nprocs=3, start_method=sys.argv[1])
"""


def spawned(folder, method, code):
    (folder / "train.py").write_text(SPAWNED)
    return sys.executable, folder / "train.py", method, folder / "store", textwrap.dedent(code)


@pytest.mark.parametrize(
    ("method", "end"), [("spawn", "0"), ("fork", "0"), ("fork", "sys.exit(0)")]
)
def test_a_child_of_multiprocessing_may_exit_first(tmp_path, method, end):
    code = f"""
        rest = dist.new_group([1, 2])
        (time.sleep(1), dist.barrier(rest), print("went on")) if rank else {end}
    """
    assert jobs.succeed(*spawned(tmp_path, method, code)).count("went on") == 2


@pytest.mark.parametrize(("method", "other"), [("spawn", "dist.barrier()"), ("fork", "pass")])
def test_a_child_that_raises_ends_the_job_with_its_error(tmp_path, method, other):
    code = f"""
        if rank == 1:
            dist.irecv(torch.ones(1), 0)
            raise ValueError("the " + "cause")
        {other}
        time.sleep(1000)
    """
    status, output = jobs.run(*spawned(tmp_path, method, code))
    assert status != 0
    assert "ValueError: the cause" in output


def test_a_group_on_gloo_learns_of_the_exit():
    code = 'side = dist.new_group(backend="gloo"); dist.barrier(); rank and dist.barrier(side)'
    status, output = jobs.run(*jobs.python(2, EARLY_EXIT + code), GLOO_SOCKET_IFNAME="lo")
    assert status != 0
    assert "by peer" in output


def test_a_receive_from_any_source_waits_for_the_ranks_that_remain():
    code = """
        rank == 2 and (time.sleep(2), dist.send(value, 1))
        if rank == 1:
            print("from", dist.recv(value))
            raise ValueError("its own")
    """
    status, output = jobs.run(*jobs.python(3, EARLY_EXIT + textwrap.dedent(code)))
    assert status != 0
    assert "from 2" in output
    assert "rank 1 on host localhost failed first: it raised ValueError: its own" in output


def test_what_a_rank_has_started_before_its_exit_still_ends():
    code = """
        rank and time.sleep(1)
        dist.recv(value, 0) if rank else dist.isend(value.clone(), 1).get_future()
        rank and print(value.item())
    """
    assert jobs.succeed(*jobs.python(2, EARLY_EXIT + textwrap.dedent(code))) == "7.0\n"


def test_futures_complete_after_the_main_thread_has_ended():
    code = """
        import threading
        def train():
            threading.main_thread().join()
            print(dist.all_reduce(value, async_op=True).get_future().wait()[0].item())
        threading.Thread(target=train).start()
    """
    assert jobs.succeed(*jobs.python(2, EARLY_EXIT + textwrap.dedent(code))) == "7.0\n" * 2


def test_finalizers_see_no_engine():
    code = """
        import atexit
        atexit.register(lambda: print(_native.is_initialized()))
        from roundel import _native
    """
    assert jobs.succeed(*jobs.python(2, textwrap.dedent(code) + EARLY_EXIT)) == "False\n" * 2


def test_the_wait_at_exit_is_reported_and_is_no_stall():
    code = EARLY_EXIT + "rank or (time.sleep(5), print('saved'))"
    times = {"ROUNDEL_STALL_CHECK_TIME_SECONDS": "2", "ROUNDEL_STALL_SHUTDOWN_TIME_SECONDS": "3"}
    output = jobs.succeed(*jobs.python(2, code), **times)
    assert "at its exit for the other ranks to exit" in output
    assert "saved" in output
    assert "stalled" not in output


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


@pytest.mark.parametrize(
    "call", ["dist.all_reduce(value)", "dist.recv(value, 0)", "dist.recv(value)", "hvd.join()"]
)
def test_what_needs_such_a_rank_fails_at_once(call):
    code = f"import roundel.torch as hvd; rank and {call}"
    status, output = jobs.run(
        *jobs.python(2, EARLY_EXIT + code), ROUNDEL_DEADLOCK_TIMEOUT_SECONDS="0"
    )
    assert status != 0
    assert "cannot complete: rank 0 has exited" in output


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


@pytest.mark.parametrize("others", ["dist.all_reduce(value)", "time.sleep(1000)"])
@pytest.mark.parametrize("pending", ["0", "dist.irecv(value, 1).get_future()"])
def test_a_rank_that_is_failing_does_not_wait(others, pending):
    command = jobs.python(2, EARLY_EXIT + f"{others} if rank else ({pending}, exit(3))")
    assert jobs.run(*command, ROUNDEL_DEADLOCK_TIMEOUT_SECONDS="0")[0] == 3
