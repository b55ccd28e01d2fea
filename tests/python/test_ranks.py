"""Runs the suite in ranks/ as jobs. PyTorch is slow to import, so each job runs all of it."""

import sys

import pytest

import jobs

SUITE = jobs.ROOT / "tests/python/ranks"
NEED_3_RANKS = [
    "test_join.py::test_a_join_does_not_overwrite_drift_between_ranks_that_stop_together",
    "test_promises.py::test_process_sets",
]


def check(ranks, *launcher, files=(SUITE,)):
    choice = [] if ranks == 2 else ["-m", "not slow"]
    jobs.run_suite(ranks, [*launcher, sys.executable], [*files, *choice])


@pytest.mark.matrix
def test_without_a_launcher():
    check(1)


@pytest.mark.parametrize("ranks", [2, jobs.in_matrix(3)])
def test_under_roundelrun(ranks):
    check(ranks, jobs.ROUNDELRUN, "-np", ranks)


@pytest.mark.parametrize(
    "files",
    [
        [SUITE / name for name in ("test_collectives.py", *NEED_3_RANKS)],
        jobs.in_matrix([SUITE]),
    ],
)
def test_on_two_hosts_under_plain_mpiexec(files):
    check(3, *jobs.on_two_hosts(), files=files)


@pytest.mark.matrix
def test_tables_on_4_ranks():
    python = [jobs.ROUNDELRUN, "-np", 4, sys.executable]
    jobs.run_suite(4, python, sorted(SUITE.glob("test_*table*.py")))
