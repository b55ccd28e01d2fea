"""How jobs fail across hosts."""

import socket

import pytest

import faults
import jobs
import network


@pytest.mark.sampled
class TestAcrossHosts(faults.Faults):
    @pytest.fixture(params=network.PLACEMENTS)
    def placement(self, request):
        return request.param

    def test_a_link_goes_down(self, job):
        with job.running(), network.unplugged("host2"):
            status, last_line = job.end(faults.PEER_TIMEOUT + faults.TIME_TO_END)
        assert status != 0
        assert last_line.startswith(job.blame(2)), job.output
        assert "its host is down or cut off" in last_line


def failure_of(tmp_path, *flags):
    job = faults.Job(network.placement(2, 2), tmp_path)
    status, output = jobs.run(*jobs.bare(3, "init()", *flags), deadline=20, **job.settings)
    assert status != 0
    job.assert_no_process_stays()
    return output.splitlines()[-1]


@pytest.mark.parametrize(
    ("flags", "host", "cause"),
    [
        ("-H host1:2,host4", "2 on host host4", "Could not resolve hostname"),
        ("-H host1:2,10.77.0.9", "2 on host 10.77.0.9", "No route to host"),
        ("-H localhost:2,host2 -p 23", "2 on host host2", "Connection refused"),
        ("-H host1:3 -p 2222", "0 on host host1", "Permission denied"),
    ],
)
def test_ssh_fails(tmp_path, flags, host, cause):
    last_line = failure_of(tmp_path, *flags.split())
    assert f"rank {host} failed first: it could not be reached with ssh" in last_line
    assert cause in last_line


def test_a_host_that_never_answers(tmp_path):
    jobs.succeed(
        "ip", "neighbour", "replace", "10.77.0.8", "lladdr", "02:00:00:00:00:08", "dev", "front0"
    )
    last_line = failure_of(tmp_path, "-H", "host1:2,10.77.0.8", "--start-timeout", 6)
    assert "rank 2 on host 10.77.0.8 failed first: it did not start within 6.0 s" in last_line


def test_a_host_lacks_the_interface(tmp_path):
    last_line = failure_of(tmp_path, "-H", "host1:2,host2", "--network-interface", "net1host1")
    assert "rank 2 on host host2 failed first" in last_line
    assert "no interface matches --network-interface net1host1" in last_line
    assert "net1host2 (10.77.1.2)" in last_line


def test_a_host_lacks_the_working_directory(tmp_path, monkeypatch):
    folder = f"/dev/shm/{tmp_path.name}"  # Each host has its own.
    jobs.succeed("mkdir", folder)
    monkeypatch.chdir(folder)
    try:
        last_line = failure_of(tmp_path, "-H", f"{socket.gethostname()}:2,host2")
    finally:
        jobs.succeed("rmdir", folder)
    assert "rank 2 on host host2 failed first" in last_line
    assert f"cannot enter the working directory '{folder}'" in last_line
