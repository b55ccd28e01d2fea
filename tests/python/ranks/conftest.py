"""Every rank of a job runs these tests, in the same order."""

import os

import pytest

import roundel.torch as hvd
from roundel.torch import _reducer


@pytest.fixture(autouse=True)
def _engine():
    hvd.init()
    assert hvd.size() == int(os.environ.get("EXPECTED_RANKS", hvd.size()))


@pytest.fixture
def several_ranks():
    if hvd.size() == 1:
        pytest.skip("one rank cannot disagree")


@pytest.fixture
def gradients_start_at_once(monkeypatch):
    """As those of a large model do."""
    monkeypatch.setattr(_reducer, "_BUCKET_BYTES", 0)
