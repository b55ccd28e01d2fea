"""Every rank of a job runs these tests, in the same order."""

import os

import pytest

from roundel.common._gradients import buckets
from roundel.torch._optim import backward_hooks, gradient


@pytest.fixture(autouse=True)
def _in_a_job(engine, monkeypatch):
    if os.environ.get("TEST_FLAT_BUCKETS"):
        # Gradients on the host then go the way of those on a GPU, in buckets of a few.
        monkeypatch.setattr(gradient, "_BUCKETS_ON_HOST", True)
        monkeypatch.setattr(buckets, "_FLAT_BYTES", (500,))
        start_gradients_at_once(monkeypatch)


@pytest.fixture
def gradients_start_at_once(monkeypatch):
    """As those of a large model do."""
    start_gradients_at_once(monkeypatch)


def start_gradients_at_once(monkeypatch):
    monkeypatch.setattr(backward_hooks, "EAGER_BYTES", 0)
