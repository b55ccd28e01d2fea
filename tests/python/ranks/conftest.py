"""Every rank of a job runs these tests, in the same order."""

import pytest

from roundel.torch import _reducer


@pytest.fixture(autouse=True)
def _in_a_job(engine):
    pass


@pytest.fixture
def gradients_start_at_once(monkeypatch):
    """As those of a large model do."""
    monkeypatch.setattr(_reducer, "_BUCKET_BYTES", 0)
