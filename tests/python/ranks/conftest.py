"""Every rank of a job runs these tests, in the same order."""

import pytest

from roundel.torch._optim import backward_hooks


@pytest.fixture(autouse=True)
def _in_a_job(engine):
    pass


@pytest.fixture
def gradients_start_at_once(monkeypatch):
    """As those of a large model do."""
    monkeypatch.setattr(backward_hooks, "_LEAST_BUCKET", 0)
    monkeypatch.setattr(backward_hooks, "bucket_bytes", lambda _: 0)
