"""How jobs fail on one host."""

import os
import pty
import signal
import subprocess
import uuid

import pytest

import faults
import jobs
from roundel._commands import native_program


@pytest.mark.alone  # It compares the listing of /dev/shm.
class TestOnOneHost(faults.Faults):
    @pytest.fixture
    def placement(self):
        return faults.Placement(["localhost"] * 3, [])


def test_ctrl_c_in_a_terminal_reaches_each_rank_once():
    code = """
        signal.signal(signal.SIGINT, lambda *_: print("interrupted"))
        init(); barrier(); rank() or print("ready")
        while True:  # Python would put off a signal that comes just before one long sleep.
            time.sleep(0.01)
    """
    keyboard, terminal = pty.openpty()
    command = ["setsid", "--ctty", *map(str, jobs.bare(2, code))]
    with subprocess.Popen(command, stdin=terminal, stdout=subprocess.PIPE) as job:
        try:
            jobs.read_until(job, "ready")
            os.write(keyboard, b"\x03")
            output, _ = job.communicate(timeout=jobs.DEADLINE)
        finally:
            job.kill()
            os.close(keyboard)
            os.close(terminal)
    assert job.returncode == 128 + signal.SIGINT
    assert output.count(b"interrupted") == 2


def test_what_a_clean_job_has_started_ends_with_it(tmp_path):
    job = faults.Job(faults.Placement([], []), tmp_path)
    jobs.succeed(jobs.ROUNDELRUN, "-np", 2, "sh", "-c", "setsid sleep 1000 &", **job.settings)
    assert job.processes() == []


def test_a_cause_of_several_lines_is_told_on_the_last_one():
    code = r"init(); _native.shutdown('ran out of:\r\n  data\n\n\tpatience\n'); sys.exit(3)"
    status, output = jobs.run(*jobs.bare(1, code))
    assert status == 3
    assert output.endswith("failed first: it ran out of: data; patience\n")


@pytest.mark.matrix
def test_a_hosts_agent_outlives_any_silence_of_a_suspended_job():
    # The launcher gives it at least ten minutes, so this test takes the launcher's part.
    command = [native_program("roundel-shim"), "--keep-memory", uuid.uuid4().hex, str(10**8)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as agent:
        os.write(agent.stdin.fileno(), b"z")
        with pytest.raises(subprocess.TimeoutExpired):
            agent.wait(0.5)
        os.write(agent.stdin.fileno(), b"\0")
        assert agent.wait(jobs.DEADLINE) == 0
