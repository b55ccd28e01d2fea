"""Fixtures for the suites that every rank of a job runs."""

import os

import pytest

from roundel.common._lifecycle import init, size

pytest.register_assert_rewrite("faults")


@pytest.fixture
def engine():
    init()
    assert size() == int(os.environ.get("EXPECTED_RANKS", size()))


@pytest.fixture
def several_ranks(engine):
    if size() == 1:
        pytest.skip("one rank cannot disagree")
