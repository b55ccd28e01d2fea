"""Every rank of a job runs these tests, in the same order."""

import pytest

from roundel.torch import _reducer


@pytest.fixture(autouse=True)
def _in_a_job(engine):
    pass


@pytest.fixture
def gradients_start_at_once(monkeypatch):
    """As those of a large model do."""
    monkeypatch.setattr(_reducer, "_LEAST_BUCKET", 0)
    monkeypatch.setattr(_reducer, "bucket_bytes", lambda _: 0)
