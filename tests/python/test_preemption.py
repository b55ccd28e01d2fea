"""is_preempted() tells all ranks of SIGTERM at the same step."""

import functools
import re
import signal
import sys
import textwrap

import pytest

import faults
import jobs

START = """
import itertools, subprocess
from roundel.common._basics import is_preempted
init()
def train(each_step=lambda step: None):
    for step in itertools.count():
        if is_preempted():
            return os.write(1, b"told at %d\\n" % step)
        step == 1 and rank() == 0 and print("all run", flush=True)
        each_step(step)
def preempt_myself():
    os.kill(os.getpid(), signal.SIGTERM)
"""


def program(code):
    return START + textwrap.dedent(code)


def terminate(command, deadline=jobs.DEADLINE):
    with jobs.started(*command) as job:
        output = jobs.read_until(job, "all run")
        job.terminate()
        output += job.communicate(timeout=deadline)[0]
    return job.returncode, output


@pytest.mark.parametrize(
    "job",
    [jobs.in_matrix(functools.partial(jobs.bare, 3)), jobs.bare_on_two_hosts],
    ids=["roundelrun", "mpiexec"],
)
def test_the_signal_of_one_rank_reaches_all_in_the_next_step(job):
    code = (
        "train(lambda step: (step, rank()) == (4, 2) and preempt_myself()); assert is_preempted()"
    )
    assert re.findall(r"told at (\d+)", jobs.succeed(*job(program(code)))) == ["5"] * 3


def test_rank_0_saves_with_its_workers_alive_though_the_others_have_left():
    code = """
        worker = subprocess.Popen(["sleep", "1000"])
        train()
        rank() == 0 or sys.exit(143)
        time.sleep(2)
        print("saved, with worker", worker.poll())
    """
    wrapper = ["bash", "-c", '"$@"; sleep 1000', "bash"]
    status, output = terminate(jobs.bare(2, program(code), *wrapper))
    assert status == 128 + signal.SIGTERM
    first, second = re.findall(r"told at (\d+)", output)
    assert first == second
    assert "saved, with worker None" in output
    assert "--grace-period" not in output


def test_the_programs_handlers_run_whether_set_before_or_after_the_first_call():
    code = """
        signal.signal(signal.SIGTERM, lambda *_: print("earlier"))
        is_preempted()
        replaced = signal.signal(signal.SIGTERM, lambda *given: (print("later"), replaced(*given)))
        is_preempted()
        preempt_myself()
        print(is_preempted())
        signal.signal(signal.SIGTERM, lambda *_: print("last"))
        preempt_myself()
    """
    assert jobs.succeed(*jobs.bare(1, program(code))).split() == [
        "later",
        "earlier",
        "True",
        "last",
    ]


def test_a_forked_worker_still_dies_of_the_signal_and_another_thread_cannot_catch_it():
    code = """
        import concurrent.futures, multiprocessing
        with concurrent.futures.ThreadPoolExecutor() as threads:
            print(repr(threads.submit(is_preempted).exception()))
        is_preempted()
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[1000])
        worker.start(); worker.terminate(); worker.join()
        print("worker", worker.exitcode, is_preempted())
    """
    output = jobs.succeed(*jobs.bare(1, program(code)))
    assert "ValueError('is_preempted() can catch SIGTERM only from the main thread" in output
    assert "worker -15 False" in output


def test_workers_outlive_a_signal_to_all_processes_only_if_their_rank_does():
    code = """
        import multiprocessing
        def work(pipe):
            while True:
                pipe.send(pipe.recv())
        def signal_from_outside():
            ours, theirs = multiprocessing.Pipe()
            worker = multiprocessing.get_context("fork").Process(target=work, args=[theirs])
            worker.start(); theirs.close(); ours.send(0); ours.recv()
            yield
            subprocess.check_call(f"kill {worker.pid}", shell=True)
            try:
                ours.send("alive"); print(ours.recv())
            except (EOFError, OSError):
                print("dead")
            worker.terminate(); worker.join()
        list(signal_from_outside())
        for _ in signal_from_outside():
            is_preempted()
    """
    assert jobs.succeed(*jobs.alone(program(code))).split() == ["dead", "alive"]


@pytest.mark.parametrize("method", ["spawn", jobs.in_matrix("forkserver")])
def test_so_does_a_worker_that_is_importing_the_script(tmp_path, method):
    (tmp_path / "train.py").write_text(
        jobs.WITHOUT_TORCH
        + """
import multiprocessing, subprocess
from roundel.common._basics import is_preempted
def work(started):
    started.set()
    time.sleep(1000)
if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    context.set_forkserver_preload([])
    worker = context.Process(target=work, args=[started := context.Event()])
    init()
    is_preempted()
    worker.start()
    print(started.wait(30))
    worker.terminate(); worker.join()
    print(worker.exitcode)
else:
    subprocess.check_call(f"kill {os.getpid()}", shell=True)
    helper = subprocess.Popen(["sleep", "20"])
    helper.terminate()
    assert helper.wait() == -15
"""
    )
    assert jobs.succeed(sys.executable, tmp_path / "train.py", method).split() == ["True", "-15"]


@pytest.mark.matrix
def test_so_does_the_fork_server_without_which_its_workers_count_as_dead():
    code = """
        import multiprocessing, subprocess
        from roundel.common._basics import is_preempted
        init()
        is_preempted()
        worker = multiprocessing.get_context("forkserver").Process(target=time.sleep, args=[60])
        worker.start()
        server = open(f"/proc/{worker.pid}/stat").read().rpartition(")")[2].split()[1]
        subprocess.check_call(f"kill {server}", shell=True)
        worker.join(1)
        print(worker.exitcode)
        os.kill(worker.pid, signal.SIGTERM); worker.join()
        print(worker.exitcode)
    """
    assert jobs.succeed(*jobs.alone(code)).split() == ["None", "-15"]


@pytest.mark.matrix
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_data_loader_serves_a_preempted_rank_under_torchrun(tmp_path, method):
    (tmp_path / "train.py").write_text(
        f"""
import sys, torch, roundel.torch as hvd
if __name__ == "__main__":
    hvd.init()
    options = dict(num_workers=1, multiprocessing_context={method!r}, persistent_workers=True)
    batches = iter(torch.utils.data.DataLoader(range(10**9), **options))
    for batch in batches:
        if hvd.is_preempted():
            print("saved", len([next(batches) for _ in range(20)]), flush=True)
            sys.exit(0)
        batch == 1 and print("all run", flush=True)
"""
    )
    assert "saved 20" in terminate([*jobs.torchrun(1), tmp_path / "train.py"])[1]


def test_a_failure_does_not_wait_for_the_grace_period():
    code = """
        import multiprocessing
        multiprocessing.get_context("fork").Process(target=time.sleep, args=[1000]).start()
        train(lambda step: (step, rank()) == (4, 1) and os._exit(3))
    """
    command = jobs.bare(2, program(code), "--grace-period", 1000)
    status, output = jobs.run(*command, ROUNDEL_PEER_TIMEOUT_SECONDS="0")
    assert status == 3
    assert "told" not in output


@pytest.mark.matrix
def test_nor_does_a_rank_that_dies_before_its_first_call():
    code = """
        rank() == 1 and time.sleep(1000)
        signal.signal(signal.SIGALRM, lambda *_: print("all run"))
        signal.alarm(1)
        train()
    """
    status, output = terminate(jobs.bare(2, program(code)), 2 * faults.TIME_TO_END)
    assert status == 128 + signal.SIGTERM
    assert "told" not in output


def test_the_manuals_loop():
    code = f"""
        import types
        sys.path.insert(0, {str(jobs.ROOT / "tests/python")!r})
        import manual
        hvd = types.SimpleNamespace(is_preempted=is_preempted, rank=rank)
        def train_step(batch):
            batch == 3 and preempt_myself()
        names = dict(loader=range(9), train_step=train_step, save_checkpoint=print)
        manual.run_sample("training", 4, hvd=hvd, sys=sys, **names)
    """
    assert jobs.succeed(*jobs.bare(1, program(code))) == "3\n"
