"""The real Trainer, accelerate and Lightning. ci/test-trainers installs them, and runs this."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

import jobs

SCRIPT = Path(__file__).with_name("train.py")
TRAINERS = ["transformers", "accelerate", "lightning"]


@pytest.fixture(autouse=True)
def _with_the_trainers(monkeypatch):
    monkeypatch.setattr(jobs, "STARTUP", os.environ["TEST_TRAINERS"])  # The usual one hides pandas.


def roundelrun():
    return [jobs.ROUNDELRUN, "-np", 2, sys.executable]


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize("launcher", [roundelrun, lambda: jobs.torchrun(2)], ids=["ours", "torch"])
def test_the_recipe_trains_as_one_process(tmp_path, launcher, trainer):
    assert jobs.succeed(*launcher(), SCRIPT, trainer, "group", tmp_path).count("trained alike") == 2


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize("way", ["both", "optimizer"])
def test_so_does_a_wrapped_optimizer(tmp_path, way, trainer):
    assert jobs.succeed(*roundelrun(), SCRIPT, trainer, way, tmp_path).count("trained alike") == 2


def test_the_example_resumes_to_the_loss_of_an_unbroken_job(tmp_path):
    def loss_after(step, *flags):
        example = [jobs.ROOT / "examples/finetune_gpt2.py", tmp_path / "a", "--steps", 4, *flags]
        output = jobs.succeed(*roundelrun(), *example, deadline=600)
        return float(re.search(rf"After step {step}, the held-out loss is (\S+)", output)[1])

    unbroken = loss_after(4)
    shutil.rmtree(tmp_path / "a")
    assert loss_after(2, "--stop-after", 2) > unbroken
    stopped_at = (tmp_path / "a/checkpoint-2").stat().st_mtime
    assert loss_after(4) == unbroken
    assert (tmp_path / "a/checkpoint-4").stat().st_mtime > stopped_at
    shutil.rmtree(tmp_path / "a")
