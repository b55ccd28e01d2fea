"""The tutorial's steps on one host. hosts/test_manual.py has the step on two."""

import pytest

import jobs
import tutorial


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_one_process():
    assert len(tutorial.follow(1)) == 3


def test_two_ranks_resuming_and_a_failure():
    assert tutorial.follow(2) == tutorial.follow(3)

    tutorial.edit_up_to(5)
    [command], [shown] = tutorial.commands_of(5), tutorial.blocks_of(5, "text")
    status, output = jobs.run(*command, ROUNDEL_DEADLOCK_TIMEOUT_SECONDS="1")
    assert status == 1
    for line in shown.replace("30 s", "1.0 s").replace("...", "").splitlines():
        assert line.split("<stderr>:")[1] in output
