"""The conformance suite and the recommender give across hosts what they give on one."""

import collections
import functools
import re
import sys

import pytest

import jobs
import network

pytestmark = pytest.mark.parametrize("placement", network.PLACEMENTS)


def run_across(placement, *command):
    with network.counting() as sent:
        flags = ["-np", len(placement.hosts), *placement.flags]
        output = jobs.succeed(jobs.ROUNDELRUN, *flags, *command, deadline=300)
    for host in placement.hosts:
        # Starting a job takes a twentieth of this.
        assert sent[f"net0{host}"] + sent[f"net1{host}"] > 2 * 2**20
    return output


def test_conformance(placement):
    slots = collections.Counter(placement.hosts).values()
    output = run_across(placement, jobs.ROOT / "build/release/tests/cpp/mpi_tests", *slots)
    assert output.count("[  PASSED  ]") == len(placement.hosts)


RECOMMENDER = [sys.executable, jobs.ROOT / "examples/movielens.py", "--epochs", 1]


def error_in(output):
    return float(re.search(r"held-out ratings: ([\d.]+)", output)[1])


@functools.cache
def error_of_one_process():
    return error_in(jobs.succeed(*RECOMMENDER))


@pytest.mark.matrix
def test_recommender(placement):
    error = error_in(run_across(placement, *RECOMMENDER))
    assert error == pytest.approx(error_of_one_process(), abs=0.002)
