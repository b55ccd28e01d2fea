"""The real Ray Train. ci/test-ray installs it, and runs this."""

import os
import sys
from pathlib import Path

import pytest

import jobs


@pytest.mark.parametrize("name", ["roundel", "gloo", "tensorflow", "keras", "jax"])
def test_workers_form_one_job(tmp_path, monkeypatch, name):
    python = jobs.WITH_TENSORFLOW if name in ("tensorflow", "keras") else sys.executable
    path = os.pathsep.join([os.environ["TEST_RAY"], str(jobs.ROOT / "tests/python")])
    monkeypatch.setattr(jobs, "STARTUP", None)  # It hides pandas, which Ray needs.
    script = Path(__file__).with_name("train.py")
    settings = {"PYTHONPATH": path, "RAY_USAGE_STATS_ENABLED": "0"}
    assert "trained" in jobs.succeed(python, script, name, tmp_path, deadline=300, **settings)
