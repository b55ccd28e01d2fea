"""The manual's command lines start the jobs that they describe."""

import json
import re

import pytest

import jobs
import manual
import tutorial

# It needs a build, and test_examples.py has its like.
ELSEWHERE = "build/examples"
LINES = [
    line
    for line in manual.command_lines(but="tutorial")
    if re.match(r"(\w+=\S+ )*(roundelrun|mpiexec) ", line) and ELSEWHERE not in line
]
OUR_NAMES = {
    "a:4,b:4": "host1:4,host2:4",
    "-iface eth0": "-iface front0",
    "UCX_NET_DEVICES eth0": "UCX_NET_DEVICES net0host1,net0host2",
    "/shared/": "./",
}
TRAINING = """
init()
open(f"rank{rank()}", "w").write(str(len(allgather_object(rank()))))
"""


@pytest.fixture(scope="module")
def known_hosts():
    for host in ("host1", "host2"):
        jobs.succeed("ssh", "-o", "StrictHostKeyChecking=accept-new", host, "true")


@pytest.mark.usefixtures("known_hosts")
@pytest.mark.parametrize(
    "line", [jobs.in_matrix(line) if re.search("bench|horovod", line) else line for line in LINES]
)
@pytest.mark.sampled
def test_a_command_line(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    old_imports = "from horovod.torch import allgather_object, init, rank"
    for script in ("train.py", "old_train.py"):
        imports = old_imports if re.search("as.horovod", line) else jobs.WITHOUT_TORCH
        (tmp_path / script).write_text(imports + TRAINING)
    (tmp_path / "hosts").write_text("host1 slots=4\nhost2:4\n")
    (tmp_path / "hosts.sh").write_text("#!/bin/sh\ncat hosts\n")
    (tmp_path / "hosts.sh").chmod(0o755)
    for theirs, ours in OUR_NAMES.items():
        line = line.replace(theirs, ours)

    output = jobs.succeed("bash", "-c", line, deadline=300, PATH=f"{jobs.BIN}:/usr/bin:/bin")

    ranks = int(re.search(r" -np? (\d+)", line)[1])
    seen = {path.name: int(path.read_text()) for path in tmp_path.glob("rank*")}
    if "--dry-run" in line:
        assert "host2" in output
    trains = "train.py" in line and "--dry-run" not in line
    assert seen == {f"rank{rank}": ranks for rank in range(ranks if trains else 0)}
    for written in re.findall(r"\w+\.json", line):
        assert json.loads((tmp_path / written).read_text())


@pytest.mark.usefixtures("known_hosts")
def test_the_tutorial_resumes_on_two_hosts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tutorial.edit_up_to(3)
    jobs.succeed(*tutorial.commands_of(3)[-1])
    assert len(tutorial.follow(4)) == 1
