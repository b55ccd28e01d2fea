"""Elastic jobs across hosts, each with a memory of its own."""

import re

import pytest

import elastic_jobs
import faults
import jobs
import network
from elastic_jobs import COUNTER, Training, discovery_in, replace

COUNTING = """
@run
def train(state):
    hosts = allgather_object(os.environ["ROUNDEL_HOSTNAME"])
    rank() == 0 and print(f"at {state.step} on {' '.join(hosts)};")
    while not any(allgather_object(os.path.exists(sys.argv[1] + "/stop"))):
        state.step += 1
        state.commit()
        state.step == 3 and rank() == 0 and print("under way")
        time.sleep(0.01)
train(state)
"""


def counting(folder, *flags, top=""):
    job = jobs.bare(2, COUNTER + top + COUNTING, *flags)
    return jobs.started(*job, folder, ROUNDEL_PEER_TIMEOUT_SECONDS=str(faults.PEER_TIMEOUT))


def step_on(hosts, launcher):
    return int(re.search(rf"at (\d+) on {hosts};", jobs.read_until(launcher, f"on {hosts};"))[1])


def test_a_full_memory_is_an_error_that_leaves_the_last_commit():
    code = """
@run
def train(state):
    state.step = bytes(100 << 20)
    try:
        state.commit()
    except OSError as error:
        print(error)
    state.restore()
    print(f"back at {state.step};")
train(state)"""
    small = ["unshare", "--mount", "sh", "-ec", 'mount -t tmpfs -o size=64m tmpfs /dev/shm; "$@"']
    output = jobs.succeed(*small, "sh", *jobs.bare(1, COUNTER + code, "--min-np", 1))
    assert "/dev/shm needs room for two commits" in output
    assert "back at 0;" in output


@pytest.mark.matrix
def test_kills_change_no_bit(tmp_path):
    elastic_jobs.soak(tmp_path, 2, 2, ["-H", "host1,host2"])


@pytest.mark.matrix
def test_hosts_come_and_go_with_tables(tmp_path):
    plan = {2: "host2:2", 5: "host3:3\nhost2:1"}
    flags = ["--state-dir", tmp_path / "state"]
    elastic_jobs.assert_resizes(tmp_path, "host1\nhost2:2", plan, [3, 2, 4], flags, ["tables"])


@pytest.mark.matrix
def test_tables_outlive_a_lost_host(tmp_path):
    flags = ["-np", 2, "--min-np", 1, "-H", "host1,host2", "--state-dir", tmp_path / "state"]
    job = Training(tmp_path, flags, 10**9, "tables")
    with job.running(ROUNDEL_PEER_TIMEOUT_SECONDS="5"):
        job.await_event("committed", step=3)
        with network.unplugged("host2"):
            job.await_event("resumed", size=1)
            job.end_soon()
            last = job.finish()
    expected = elastic_jobs.undisturbed(tmp_path, 2, last["step"], "tables")
    assert last["weights"] == pytest.approx(expected, abs=1e-4)


def test_a_job_with_tables_in_memory_takes_no_other_host(tmp_path):
    pin = "from roundel.common._elastic.world import tell; tell(_native.EventType.PINNED)"
    with counting(tmp_path, *discovery_in(tmp_path, "host1:2"), top=pin) as launcher:
        jobs.read_until(launcher, "under way")
        replace(tmp_path / "hosts", "host2:2")
        jobs.read_until(launcher, "waiting for hosts")
        replace(tmp_path / "hosts", "host2:2\nhost1:2")
        assert step_on("host1 host1", launcher) >= 3
        (tmp_path / "stop").touch()
        assert launcher.wait(30) == 0


def test_tables_on_several_hosts_need_a_state_dir(tmp_path):
    job = Training(tmp_path, ["-np", 2, "--min-np", 1, "-H", "host1,host2"], 1, "tables")
    status, output = jobs.run(*job.command)
    assert status == 1
    assert output.splitlines()[-1].endswith("give roundelrun a --state-dir on shared storage")
    assert "starting again" not in output


def test_a_state_dir_that_is_not_shared():
    flags = ["-H", "host1,host2", "--state-dir", "/dev/shm/state of the switch"]
    output = jobs.run(*jobs.bare(2, COUNTER + "run(print)(state)", *flags))[1]
    jobs.succeed("rm", "-r", flags[-1])
    assert "must be on shared storage" in output.splitlines()[-1]


def test_all_hosts_are_replaced_at_once(tmp_path):
    earlier_state = "run(State.commit)(State())"
    with counting(tmp_path, *discovery_in(tmp_path, "host1:2"), top=earlier_state) as launcher:
        jobs.read_until(launcher, "under way")
        replace(tmp_path / "hosts", "host2\nhost3")
        assert step_on("host2 host3", launcher) >= 3
        (tmp_path / "stop").touch()
        assert launcher.wait(30) == 0
    assert not [name for name in faults.shared_memory_files(True) if "roundel-state" in name]


def test_each_host_has_the_values_of_rank_0():
    code = """
@run
def train(state):
    print("with", state.step)
    if state.step == 0:
        state.step = 10 + rank()
        state.commit()
        sys.exit(1)
train(state)"""
    output = jobs.succeed(*jobs.bare(2, COUNTER + code, "-H", "host1,host2", "--min-np", 2))
    assert re.findall(r"with (\d+)\n", output) == ["0", "0", "10", "10"]


def test_an_unfinished_commit_yields_to_a_later_one_of_its_number():
    code = """
from roundel.common._elastic.world import current_world
@run
def train(state):
    if current_world().number == 0:
        sys.exit(1)
    if current_world().number == 2:
        return print("with", state.step)
    state.step = "acknowledged"
    state.commit()
    if rank() == 0:  # As if this host had been away since it alone wrote one in the first world.
        state.step = "unfinished"
        state._commits._store.write((1, 0), 0, state._capture())
    barrier()
    sys.exit(1)
train(state)"""
    output = jobs.succeed(*jobs.bare(2, COUNTER + code, "-H", "host1,host2", "--min-np", 2))
    assert output.count("with acknowledged") == 2


def test_a_host_that_always_fails_is_left_out(tmp_path):
    code = "assert os.environ['ROUNDEL_HOSTNAME'] != 'host1'; print('on', size())"
    output = jobs.succeed(*jobs.bare(2, COUNTER + code, "-H", "host1,host2", "--min-np", 1))
    assert "host host1 is left out for 10" in output
    assert output.endswith("on 1\n")


def test_rank_0s_host_is_cut_off_and_comes_back(tmp_path):
    flags = ["-H", "host1,host2", "--min-np", 1, "--blacklist-cooldown-range", 1, 1]
    with counting(tmp_path, *flags, "--start-timeout", 5) as launcher:
        jobs.read_until(launcher, "under way")
        with network.unplugged("host1"):
            alone = step_on("host2", launcher)
        assert step_on("host2 host1", launcher) > alone >= 3
        (tmp_path / "stop").touch()
        assert launcher.wait(30) == 0


def test_the_job_does_not_start_afresh_when_all_copies_are_lost(tmp_path):
    flags = ["-H", "host1:2,host2:2", "--max-np", 2, "--min-np", 2, "--elastic-timeout", 2]
    with counting(tmp_path, *flags) as launcher:
        jobs.read_until(launcher, "under way")
        with network.unplugged("host1"):
            output = launcher.communicate(timeout=60)[0]
    assert launcher.returncode == 1
    assert "no host that had the last commit in its memory (host1)" in output.splitlines()[-1]
