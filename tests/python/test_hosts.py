"""Runs the suite in hosts/ on three hosts made of network namespaces, through a real sshd."""

import sys

import pytest

import jobs

WITH_HOSTS = jobs.ROOT / "ci/with-hosts"


@pytest.mark.parametrize(
    "part", sorted((jobs.ROOT / "tests/python/hosts").glob("test_*.py")), ids=lambda path: path.stem
)
def test_across_namespaces(part):
    status, reason = jobs.run(WITH_HOSTS, "--check")
    if status != 0:
        pytest.skip(reason.strip())
    command = [sys.executable, "-m", "pytest", "-xq", "-p", "no:cacheprovider", part]
    jobs.succeed(WITH_HOSTS, "--networks", 2, 3, *command, deadline=600)
