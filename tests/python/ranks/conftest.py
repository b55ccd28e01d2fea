"""Every rank of a job runs these tests, in the same order."""

import os

import pytest

import roundel.torch as hvd


@pytest.fixture(autouse=True)
def _engine():
    hvd.init()
    assert hvd.size() == int(os.environ.get("EXPECTED_RANKS", hvd.size()))


@pytest.fixture
def several_ranks():
    if hvd.size() == 1:
        pytest.skip("one rank cannot disagree")
