"""What reaches ranks on other hosts, and by which way."""

import json
import os
import re
import shutil
import sys

import pytest

import jobs
import network

MIB = 2**20
SWEEP = [jobs.BIN / "roundel-bench", "-b", "8M", "-e", "8M", "-n", 1, "--only", "roundel", "--json"]


def test_directory_environment_and_arguments_arrive_as_text(tmp_path, monkeypatch):
    folder = tmp_path / "a 'b' $HOME"
    folder.mkdir()
    monkeypatch.chdir(folder)
    words = [":", "", "a b", "$HOME", "`id`", "'\"", "*", "ü\n", "\udcff", *map(str, range(3000))]
    variables = {f"WORD_{index}": word for index, word in enumerate(words)} | {"a.b-c": "x" * 9999}
    code = """
        import json, os, socket, sys
        state = [socket.gethostname(), os.getcwd(), sys.prefix, sys.argv[1:], dict(os.environ)]
        json.dump(state, open(os.environ["ROUNDEL_RANK"], "w"))
    """
    *launcher, _, dash_c, program = jobs.python(3, code, "-H", "host1:2,host2")
    path = f"{jobs.BIN}:/usr/bin:/bin"
    (tmp_path / "startup").write_text("export WORD_0=overwritten")
    variables["BASH_ENV"] = str(tmp_path / "startup")
    jobs.succeed(*launcher, "python", dash_c, program, *words, PATH=path, **variables)
    for rank, (host, local, cross) in enumerate(
        [("host1", 0, 0), ("host1", 1, 0), ("host2", 0, 1)]
    ):
        *state, environment = json.loads((folder / str(rank)).read_text())
        assert state == [host, str(folder), sys.prefix, words]
        place = {"HOROVOD_LOCAL_RANK": str(local), "HOROVOD_CROSS_RANK": str(cross)}
        assert environment["PWD"] == str(folder)
        assert (variables | place).items() <= environment.items()


def test_only_ranks_that_share_a_host_get_a_thread_count():
    flags = ["-np", 3, "-H", "host1:2,host2"]
    command = [jobs.ROUNDELRUN, *flags, "sh", "-c", "echo ${OMP_NUM_THREADS:+set}"]
    lines = jobs.succeed("env", "-u", "OMP_NUM_THREADS", *command).splitlines()
    assert sorted(line for line in lines if line.startswith("[")) == [
        "[0]<stdout>:set",
        "[1]<stdout>:set",
        "[2]<stdout>:",
    ]


def test_port_identity_and_hostfile(tmp_path):
    key = shutil.copy(os.environ["HOSTS_KEY"], tmp_path / "my 'key' 100%")
    (tmp_path / "hosts").write_text("host3 slots=1\nhost1 slots=1\n")
    flags = ["-p", 2222, "-i", key, "--hostfile", tmp_path / "hosts"]
    script = "echo $(hostname) ${SSH_CONNECTION##* }"
    output = jobs.succeed(jobs.ROUNDELRUN, "-np", 2, *flags, "sh", "-c", script)
    assert "[0]<stdout>:host3 2222\n" in output
    assert "[1]<stdout>:host1 2222\n" in output


@pytest.mark.parametrize(
    ("choice", "used"), [("10.77.0.0/24", 0), ("10.77.1.0/24", 1), ("net1host1,net1host2", 1)]
)
def test_data_takes_the_chosen_network(tmp_path, choice, used):
    flags = ["-np", 3, "-H", "host1:2,host2", "--network-interface", choice]
    with network.counting() as sent:
        jobs.succeed(jobs.ROUNDELRUN, *flags, *SWEEP, "-o", tmp_path / "report")
    report = json.loads((tmp_path / "report").read_text())
    assert report["placement"] == [
        {"name": "host1", "ranks": [0, 1]},
        {"name": "host2", "ranks": [2]},
    ]
    least = 8 * MIB * report["results"][0]["roundel"]["calls"]
    for host in ("host1", "host2"):
        assert least < sent[f"net{used}{host}"] < 1.05 * least
        assert sent[f"net{1 - used}{host}"] < MIB


def test_container_bridges_with_one_address_are_avoided():
    def on_hosts(command):
        for host in ("host1", "host2"):
            jobs.succeed("ip", "-n", host, *command.split())

    on_hosts("link add docker0 up type veth peer name inner0")
    try:
        on_hosts("link set inner0 up")
        on_hosts("address add 172.17.0.1/16 dev docker0")
        jobs.succeed(jobs.ROUNDELRUN, "-np", 2, "-H", "host1,host2", *SWEEP)
    finally:
        on_hosts("link delete docker0")


def test_the_launchers_host_may_take_part():
    output = jobs.succeed(
        *jobs.bare(3, "init(); print(allgather_object(rank()))", "-H", "localhost,host2:2")
    )
    assert output.count("[0, 1, 2]") == 3


# Rank 0 serves at MASTER_PORT as PyTorch's store does, and the others connect to it.
MEETING = """
    import os, socket, time
    place = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if os.environ["RANK"] == "0":
        server = socket.create_server(("", place[1]))
        for _ in range(int(os.environ["WORLD_SIZE"]) - 1):
            server.accept()
    else:
        while socket.socket().connect_ex(place) != 0:
            time.sleep(0.01)
    names = "RANK LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE MASTER_ADDR".split()
    print("place", *(os.environ[name] for name in names))
"""


@pytest.mark.parametrize(
    ("flags", "address"),
    [
        ("-H host1:2,localhost", "10.77.0.1"),
        ("-H host2:2,host1 --network-interface 10.77.1.0/24", "10.77.1.2"),
        ("-H localhost:2,host2", "10.77.0.254"),
        jobs.in_matrix("-H localhost:2,host2 --network-interface 10.77.1.0/24", "10.77.1.254"),
        jobs.in_matrix("-H 127.0.1.1:2,host2", "10.77.0.254"),
    ],
)
def test_all_ranks_reach_rank_0_at_torchruns_address(flags, address):
    output = jobs.succeed(*jobs.python(3, MEETING, *flags.split()))
    assert sorted(re.findall("^place (.*)", output, re.MULTILINE)) == [
        f"{numbers} {address}" for numbers in ["0 0 2 0 2", "1 1 2 0 2", "2 0 1 1 2"]
    ]


@pytest.mark.parametrize(
    ("granted", "visible", "there"),
    [
        ("2,3", "0,1", ""),
        ("2,3", "1", "1"),
        jobs.in_matrix("2,3", "2,3", ""),
        jobs.in_matrix("", "0,1", "0,1"),
    ],
)
def test_slurms_hosts_get_the_users_gpus_and_not_this_nodes(granted, visible, there):
    output = jobs.succeed(
        *[jobs.ROUNDELRUN, "-np", 2, "sh", "-c", "echo $(hostname) [$CUDA_VISIBLE_DEVICES]"],
        SLURM_JOB_NODELIST="host[2-3]",
        SLURM_TASKS_PER_NODE="1(x2)",
        SLURM_JOB_GPUS=granted,
        CUDA_VISIBLE_DEVICES=visible,
    )
    assert f"[1]<stdout>:host3 [{there}]\n" in output


def test_the_variables_of_kubeflows_launcher(tmp_path):
    (tmp_path / "hostfile").write_text("host3:1\nhost1:2\n")
    output = jobs.succeed(
        *[jobs.ROUNDELRUN, "-np", 2, "hostname"],
        HYDRA_HOST_FILE=str(tmp_path / "hostfile"),
        HYDRA_LAUNCH_EXTRA_ARGS="-o ConnectionAttempts=10",
    )
    assert sorted(re.findall(r"\[\d\]<stdout>:.*", output)) == [
        "[0]<stdout>:host3",
        "[1]<stdout>:host1",
    ]


def test_run_from_python():
    code = """if True:
        import os, roundel, socket
        large = os.urandom(3_000_000)
        results = roundel.run(
            lambda: (socket.gethostname(), large), np=3, hosts="host2:2,host3", ssh_port=2222,
            ssh_identity_file=os.environ["HOSTS_KEY"], network_interfaces=["10.77.1.0/24"])
        assert results == [("host2", large), ("host2", large), ("host3", large)]
    """
    jobs.succeed(sys.executable, "-c", code)


def test_plain_mpiexec():
    code = jobs.WITHOUT_TORCH + "init(); print(allgather_object(os.uname().nodename))"
    flags = ["-hosts", "host1:2,host2:1", "-n", 3]
    for host in ("host1", "host2"):
        jobs.succeed("ssh", "-o", "StrictHostKeyChecking=accept-new", host, "true")
    output = jobs.succeed(jobs.mpiexec(), *flags, sys.executable, "-c", code)
    assert output.count("['host1', 'host1', 'host2']") == 3
