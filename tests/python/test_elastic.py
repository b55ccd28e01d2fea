"""Elastic training on one host: kills, changes of size, and jobs that resume."""

import json
import os
import re
import shutil
import sys

import pytest

import elastic_jobs
import jobs
from elastic_jobs import Training

FITTER = elastic_jobs.TRAINER.with_name("fitter.py")


# Seed 0 kills rank 0 as it starts, and then rank 1 after a commit.
@pytest.mark.parametrize(("kills", "seed"), [(2, 0), jobs.in_matrix(3, 1)])
def test_kills_change_no_bit(tmp_path, kills, seed):
    elastic_jobs.soak(tmp_path, kills, seed, [], tables=["tables"])


@pytest.mark.parametrize("sizes", [[2, 1, 2], [3, 2, 4]], ids=str)
@pytest.mark.matrix
def test_tables_in_memory_follow_the_size(tmp_path, sizes):
    first, second, third = (f"localhost:{size}" for size in sizes)
    plan = {2: second, 5: third}
    job = elastic_jobs.assert_resizes(tmp_path, first, plan, sizes, tables=["tables"])
    assert "it needs --state-dir on shared storage" in job.output


@pytest.mark.matrix
def test_a_job_that_is_killed_whole_resumes(tmp_path):
    folder = tmp_path / "a $tate\ndir"
    job = Training(tmp_path, ["-np", 2, "--state-dir", folder], 10**9, "tables")
    with job.running():
        job.await_event("committed", step=3)
        os.killpg(job.launcher.pid, 9)
    job.end_soon()
    with job.running():
        last = job.finish()
    assert job.all("resumed", rank=0)[1]["step"] >= 3
    assert last["weights"] == elastic_jobs.undisturbed(tmp_path, 2, last["step"], "tables")
    assert [path.stat().st_mode & 0o77 for path in [folder, *folder.iterdir()]] == [0] * 3


WITH_TENSORFLOW = jobs.ROOT / "build/tensorflow/bin/python"


@pytest.mark.parametrize(
    ("backend", "python", "options"),
    [
        ("jax", sys.executable, ["once", "uneven"]),
        jobs.in_matrix("tensorflow", WITH_TENSORFLOW, ["each", "tables"]),
        jobs.in_matrix("jax", sys.executable, ["once"]),
        jobs.in_matrix("jax", sys.executable, ["each"]),
        jobs.in_matrix("torch", sys.executable, ["once", "uneven"]),
        jobs.in_matrix("torch", sys.executable, ["once"]),
        jobs.in_matrix("torch", sys.executable, ["each"]),
        jobs.in_matrix("tensorflow", WITH_TENSORFLOW, ["once"]),
    ],
)
def test_fit_goes_on_where_it_was(tmp_path, backend, python, options):
    def fit(name, fatal_steps):
        (tmp_path / name).mkdir()
        script = [python, FITTER, tmp_path / name, fatal_steps, *options]
        command = [jobs.ROUNDELRUN, "-np", 2, "--min-np", 2, *script]
        output = jobs.succeed(*command, KERAS_BACKEND=backend, TF_USE_LEGACY_KERAS="0")
        return json.loads(re.search("outcome (.*)", output)[1]), output

    # One kill comes during the warm-up, and one while the callbacks wait for a better epoch.
    outcome, output = fit("killed", "[7, 15]")
    assert f"from epoch 1, batch {1 if 'uneven' in options else 2}" in output
    assert outcome == fit("undisturbed", "[]")[0]
    assert outcome["batches"] == [0, 1, 2, 3] * 5
    assert outcome["saved"] == ([] if "tables" in options else ["1", "2"])


VERSION_1 = """
import torch, horovod.torch as hvd
hvd.init()
model = torch.nn.Linear(2, int(os.environ["OUTPUTS"]), bias=False, dtype=torch.bfloat16)
optimizer = torch.optim.SGD(model.parameters(), 1.0, momentum=0.5)
sampler = hvd.elastic.ElasticSampler(range(9))
state = hvd.elastic.TorchState(model, optimizer, sampler=sampler, losses=[])
hvd.elastic.run(lambda state: None)(state)
print(model.weight.tolist(), optimizer.state[model.weight]["momentum_buffer"].tolist())
print(sampler.state_dict(), state.losses)
"""


def test_version_1_opens_and_only_for_its_model(tmp_path):
    folder = shutil.copytree(jobs.ROOT / "tests/checkpoints/elastic1", tmp_path / "state")
    flags = ["--as-horovod", "--state-dir", folder, "--job-name", "version 1"]
    job = jobs.python(1, "import os" + VERSION_1, *flags)
    status, output = jobs.run(*job, OUTPUTS="2")
    assert status != 0
    assert "starting again" not in output
    assert output.splitlines()[-1].endswith(
        "is of another model or program: in 'model', 'weight' is bfloat16 [2, 2] here, and "
        "bfloat16 [1, 2] there"
    )
    assert jobs.succeed(*job, OUTPUTS="1").splitlines() == [
        "[[1.0, 2.0]] [[3.0, 4.0]]",
        "{'epoch': 5, 'processed_num': 6} [0.5, 0.25]",
    ]
