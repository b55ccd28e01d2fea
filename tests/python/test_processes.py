"""What only a whole job can show: signals, exits, limits and resources."""

import json
import signal

import pytest

import jobs
from jobs import bare


def test_ctrl_c_interrupts_a_wait_and_the_handle_survives():
    code = """
        import os, signal, threading, torch, roundel.torch as hvd
        hvd.init()
        if hvd.rank() == 1:
            hvd.barrier()
        handle = hvd.allreduce_async(torch.ones(1), name="late", op=hvd.Sum)
        if hvd.rank() == 0:
            try:
                threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
                hvd.synchronize(handle)
            except KeyboardInterrupt:
                print("interrupted")
            hvd.barrier()
        assert hvd.synchronize(handle) == 2
    """
    assert "interrupted" in jobs.succeed(*jobs.python(2, code))


def test_ctrl_c_at_the_launcher_ends_the_job():
    code = "init(); barrier(); print('ready'); barrier() if rank() == 0 else time.sleep(1000)"
    with jobs.started(*bare(2, code)) as job:
        assert "ready" in job.stdout.readline()
        job.send_signal(signal.SIGINT)
        output, _ = job.communicate(timeout=jobs.DEADLINE)
    assert job.returncode == 128 + signal.SIGINT
    assert "KeyboardInterrupt" in output


def test_a_rank_that_exits_early_is_named():
    status, output = jobs.run(*bare(3, "init(); rank() == 1 or barrier('b')"))
    assert status != 0
    assert "barrier 'b' cannot complete: Roundel has been shut down by rank 1" in output


def test_a_rank_that_raises_ends_a_job_that_is_busy():
    status, output = jobs.run(*bare(2, "init(); 1 / rank(); time.sleep(1000)"))
    assert status != 0
    assert "ZeroDivisionError" in output


def test_a_rank_may_work_on_after_the_others_have_ended():
    code = "init(); barrier(); rank() == 0 and (time.sleep(2), print('saved by', rank()))"
    assert jobs.succeed(*bare(2, code)) == "saved by 0\n"


def test_an_unparsable_setting_on_one_rank_ends_the_job():
    code = """
        if os.environ["ROUNDEL_RANK"] == "1":
            os.environ["HOROVOD_FUSION_THRESHOLD"] = "lots"
        init()
    """
    status, output = jobs.run(*bare(2, code))
    assert status != 0
    assert "ValueError: HOROVOD_FUSION_THRESHOLD='lots' is not valid" in output


@pytest.mark.parametrize(
    ("limit", "warning"),
    [(1 << 20, "MPI will carry all data"), (8 << 20, "no room in the arena")],
)
@pytest.mark.sampled
def test_a_shortage_of_shared_memory_is_reported_and_survived(limit, warning):
    code = f"""
        import resource, torch, roundel.torch as hvd
        hvd.init(); hvd.barrier(); hvd.shutdown()  # MPI itself starts without the limit.
        resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))
        hvd.init()
        tensor = hvd.empty(4_000_000).fill_(1)
        assert not hvd.in_arena(tensor)
        assert hvd.allreduce_(tensor, op=hvd.Sum).eq(2).all()
    """
    assert warning in jobs.succeed(*jobs.python(2, code))


@pytest.mark.matrix
def test_past_2_to_the_31_elements_through_mpi():
    code = """
        import numpy, torch, roundel.torch as hvd
        hvd.init()
        array = numpy.ones(2**31 + 9, numpy.uint8)  # NumPy fills and searches it sooner.
        tensor = torch.from_numpy(array)
        tensor[-1] = 5
        hvd.allreduce_(tensor, op=hvd.Sum)
        assert tensor[-1] == 10 and array[:-1].min() == array[:-1].max() == 2
        tensor += hvd.rank()
        hvd.broadcast_(tensor, 1)
        assert tensor[-1] == 11 and array[:-1].min() == array[:-1].max() == 3
    """
    jobs.succeed(*jobs.python(2, code), ROUNDEL_SHARED_MEMORY="0")


@pytest.mark.parametrize("shared_memory", ["1", jobs.in_matrix("0")])
@pytest.mark.matrix
def test_memory_stays_small_and_flat(shared_memory):
    code = """
        import json, re, torch, roundel.torch as hvd
        def resident_mib():
            return int(re.search(r"VmRSS:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
        def peak_mib():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
        def run(first, last):
            for start in range(first, last, 100):
                names = range(start, start + 100)
                for handle in [hvd.allreduce_async_(small[i % 100], name=f"{i}") for i in names]:
                    hvd.synchronize(handle)

        large, small = torch.ones(2**27), list(torch.ones(100, 4))
        before = resident_mib()
        hvd.init()
        hvd.allreduce_(large)
        hvd.broadcast_(large, 0)
        run(0, 50_000)
        warm = resident_mib()
        run(50_000, 1_050_000)
        figures = torch.tensor([peak_mib() - before, resident_mib() - warm])
        figures = hvd.allreduce(figures, op=hvd.Max).tolist()
        hvd.rank() == 0 and print(json.dumps(figures))
    """
    output = jobs.succeed(*jobs.python(2, code), ROUNDEL_SHARED_MEMORY=shared_memory)
    total, growth = json.loads(output)
    print(f"peak {total:.1f} MiB, growth {growth * 1024:.0f} KiB")
    assert total < 64
    assert growth < 1


def test_an_idle_engine_does_not_poll():
    code = """
        import glob, re
        def status():
            threads = [open(path).read() for path in glob.glob("/proc/self/task/*/status")]
            return next(status for status in threads if "Name:\\troundel\\n" in status)
        def wake_ups():
            return int(re.search(r"^voluntary_ctxt_switches:\\s*(\\d+)", status(), re.M)[1])
        init(); barrier(); time.sleep(0.5)
        before = wake_ups()
        asleep = [time.sleep(0.17) or "State:\\tS" in status() for _ in range(10)]
        count = wake_ups() - before
        assert sum(asleep) > 5, asleep
        barrier()
        assert count < 10, count
    """
    jobs.succeed(*bare(2, code))


def test_a_process_set_does_not_wait_for_an_idle_rank_that_an_earlier_operation_needs(tmp_path):
    code = f"""
        import pathlib, time, torch, roundel.torch as hvd
        hvd.init()
        pair, done = hvd.add_process_set([0, 1]), pathlib.Path({str(tmp_path / "done")!r})
        while hvd.rank() == 2 and not done.exists():
            time.sleep(0.01)
        earlier = hvd.allreduce_async(torch.ones(1), name="all", op=hvd.Sum)
        if hvd.rank() < 2:
            hvd.poll(earlier)
            hvd.allreduce(torch.ones(1), name="pair", process_set=pair)
            done.touch()
        assert hvd.synchronize(earlier) == 3
    """
    jobs.succeed(*jobs.python(3, code))
