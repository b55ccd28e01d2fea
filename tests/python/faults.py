"""Tests of how jobs fail, for any placement. With `pytest -s`, each prints its time."""

import contextlib
import dataclasses
import os
import re
import signal
import time
import uuid
from pathlib import Path

import pytest

import jobs

# Set it to 30 to measure with the default.
PEER_TIMEOUT = float(os.environ.get("ROUNDEL_PEER_TIMEOUT_SECONDS", "3"))
# Twice what the manual says, since this is a deadline and no benchmark.
TIME_TO_END = 4

# Each rank has a child in a session of its own, which no signal to a group would reach.
PROGRAM = """
import ctypes, subprocess, threading
subprocess.Popen(["sleep", "1000"], start_new_session=True)
init(); barrier()
print(f"rank {rank()} is {os.getpid()}.")
barrier()
rank() == 0 and print("all run")
while True:
    if os.path.exists(action := f"{sys.argv[1]}/{rank()}"):
        exec(open(action).read())
    allgather_object(bytes(1000))
    time.sleep(0.01)
"""


@dataclasses.dataclass
class Placement:
    hosts: list[str]  # Of each rank.
    flags: list[str]
    # Whether all processes on this machine belong to the tests.
    private: bool = False


def shared_memory_files(private):
    folders = Path("/proc").glob("[0-9]*/root/dev/shm") if private else [Path("/dev/shm")]
    names = set()
    for folder in folders:
        with contextlib.suppress(OSError):
            names.update(os.listdir(folder))
    return names


def await_stop(processes):
    deadline = time.monotonic() + jobs.DEADLINE
    for process in processes:
        while "State:\tT" not in Path(f"/proc/{process}/status").read_text():
            assert time.monotonic() < deadline, process
            time.sleep(0.01)


class Job:
    def __init__(self, placement, folder):
        self.placement, self.folder, self.output = placement, folder, ""
        self.mark = uuid.uuid4().hex
        self.files = shared_memory_files(placement.private)
        self.settings = {"JOB_MARK": self.mark, "ROUNDEL_PEER_TIMEOUT_SECONDS": str(PEER_TIMEOUT)}

    @contextlib.contextmanager
    def running(self, preamble="", flags=()):
        flags = [*self.placement.flags, *flags]
        command = jobs.bare(len(self.placement.hosts), preamble + PROGRAM, *flags)
        with jobs.started(*command, self.folder, **self.settings) as self.launcher:
            self.output = jobs.read_until(self.launcher, "all run")
            self.start = time.monotonic()
            yield self

    def pid_of(self, rank):
        while not (found := re.search(rf"rank {rank} is (\d+)\.", self.output)):
            self.output += jobs.read_until(self.launcher, "")
        return int(found[1])

    def tell(self, rank, action):
        (self.folder / "draft").write_text(action)
        (self.folder / "draft").rename(self.folder / str(rank))

    def processes(self):
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                command = (process / "cmdline").read_bytes()
                marked = self.mark.encode() in (process / "environ").read_bytes()
                if marked or (self.placement.private and b"roundel-shim" in command):
                    found.append(command)
        return found

    def assert_no_process_stays(self, deadline=None):
        deadline = deadline or time.monotonic() + TIME_TO_END
        while left := self.processes():
            assert time.monotonic() < deadline, left
            time.sleep(0.02)

    def end(self, within=TIME_TO_END):
        """Gives the status and the last line, once nothing is left."""
        self.output += self.launcher.communicate(timeout=within)[0]
        self.assert_no_process_stays(self.start + within)
        print(f" {time.monotonic() - self.start:.2f} s: {self.output.splitlines()[-1]}")
        assert shared_memory_files(self.placement.private) <= self.files
        return self.launcher.returncode, self.output.splitlines()[-1]

    def blame(self, rank):
        return f"roundelrun: rank {rank} on host {self.placement.hosts[rank]} failed first: it "


class Faults:
    """A subclass gives the fixture `placement`, which has at least three ranks."""

    @pytest.fixture
    def job(self, placement, tmp_path):
        return Job(placement, tmp_path)

    @pytest.mark.parametrize(
        ("rank", "action", "status", "cause"),
        [
            (2, "os.kill(os.getpid(), 9)", 137, "was killed by signal 9"),
            (0, "ctypes.string_at(0)", 139, "was killed by signal 11 (Segmentation fault)"),
            (2, "{}['loss']", 1, "raised KeyError: 'loss'"),
            (1, "threading.Timer(1000, int).start(); {}['loss']", 1, "raised KeyError: 'loss'"),
            (2, "os.killpg(0, 9)", 137, "was killed by signal 9"),
            (1, "sys.exit(3)", 3, "exited with status 3"),
            (2, "os._exit(3)", 3, "exited with status 3"),
            (2, "sys.exit(0)", 1, "exited with status 0 while other ranks still communicated"),
            (0, "os._exit(0)", 1, "exited with status 0 in the middle of the job"),
        ],
    )
    def test_a_rank_ends(self, job, rank, action, status, cause):
        with job.running():
            job.tell(rank, action)
            got_status, last_line = job.end()
        assert last_line.startswith(job.blame(rank) + cause), job.output
        assert got_status == status

    def test_a_rank_is_stopped(self, job):
        with job.running():
            os.kill(job.pid_of(2), signal.SIGSTOP)
            status, last_line = job.end(PEER_TIMEOUT + TIME_TO_END)
        assert last_line.startswith(job.blame(2) + "was stopped by signal 19"), job.output
        assert status != 0

    @pytest.mark.parametrize(
        "number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL]
    )
    def test_the_launcher_gets_a_signal(self, job, number):
        with job.running():
            job.launcher.send_signal(number)
            status, last_line = job.end()
        if number == signal.SIGKILL:
            assert last_line == "roundelrun: the job was ended because roundelrun was killed"
        else:
            assert last_line.startswith(f"roundelrun: the job was ended by signal {number:d}")
            assert status == 128 + number

    def test_the_users_signals_are_passed_on_once(self, job):
        numbers, ranks = [signal.SIGUSR1, signal.SIGUSR2], len(job.placement.hosts)
        preamble = "".join(
            f"signal.signal({number:d}, lambda *_: os.write(1, b'{number.name}\\n'))\n"
            for number in numbers
        )
        with job.running(preamble):
            for number in numbers:
                os.killpg(job.launcher.pid, number)
                while job.output.count(number.name) < ranks:
                    job.output += jobs.read_until(job.launcher, "")
            job.launcher.terminate()
            assert job.end()[0] == 128 + signal.SIGTERM
        assert job.output.count("SIGUSR") == 2 * ranks

    @pytest.mark.parametrize(
        ("pause", "flags"),
        [(0, []), jobs.in_matrix(PEER_TIMEOUT + 1, []), jobs.in_matrix(4, ["--min-np", 1])],
    )
    def test_ctrl_z_suspends_the_job_and_fg_resumes_it(self, job, pause, flags):
        job.settings["ROUNDEL_STALL_SHUTDOWN_TIME_SECONDS"] = str(PEER_TIMEOUT)
        with job.running(flags=flags):
            # The others then wait in an operation, which lacks this rank just after the pause.
            job.tell(1, "os.remove(action); print('naps'); [time.sleep(0.05) for _ in range(10)]")
            job.output += jobs.read_until(job.launcher, "naps")
            processes = [job.launcher.pid, *map(job.pid_of, range(len(job.placement.hosts)))]
            os.killpg(job.launcher.pid, signal.SIGTSTP)
            await_stop(processes)
            time.sleep(pause)
            os.killpg(job.launcher.pid, signal.SIGCONT)
            job.tell(1, "allgather_object(bytes(1000)); sys.exit(3)")
            job.start = time.monotonic()
            if flags:
                job.output += jobs.read_until(job.launcher, "starting again")
                job.launcher.terminate()
            job.end()
        assert job.blame(1) + "exited with status 3" in job.output
        assert "stalled" not in job.output

    def test_ranks_that_ignore_signals_are_killed(self, job):
        with job.running("signal.signal(signal.SIGTERM, signal.SIG_IGN)", ["--grace-period", 0.5]):
            job.launcher.terminate()
            assert job.end()[0] == 128 + signal.SIGTERM
        assert (
            "0.5 s after the signal were killed: if they need longer, raise --grace-period"
            in job.output
        )

    def test_ranks_may_save_in_the_grace_period(self, job):
        preamble = "signal.signal(15, lambda *_: (time.sleep(2), print('saved'), os._exit(0)))"
        wrapper = ["bash", "-c", '"$@"; echo not reached', "bash"]
        with job.running(preamble, wrapper):
            job.launcher.terminate()
            assert job.end(2 + TIME_TO_END)[0] == 128 + signal.SIGTERM
        assert job.output.count("saved") == len(job.placement.hosts)
        assert "--grace-period" not in job.output

    def test_a_rank_exits_before_init(self, job):
        code = "os.environ['ROUNDEL_RANK'] == '2' or init()"
        command = jobs.bare(len(job.placement.hosts), code, *job.placement.flags)
        status, output = jobs.run(*command, **job.settings)
        assert status != 0
        assert job.blame(2) + "exited with status 0 without calling init()" in output
        job.assert_no_process_stays()

    def test_the_command_is_missing(self, job):
        flags = ["-np", len(job.placement.hosts), *job.placement.flags]
        status, output = jobs.run(jobs.ROUNDELRUN, *flags, "no-such-program", **job.settings)
        assert status == 127
        cause = "could not start: cannot run 'no-such-program': No such file or directory\n"
        assert output in [job.blame(rank) + cause for rank in range(len(job.placement.hosts))]
        job.assert_no_process_stays()
