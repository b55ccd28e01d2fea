"""Checkpoints of tables that pass from one job to another."""

import shutil
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jobs

SUITE = {"PYTHONPATH": str(jobs.ROOT / "tests/python/ranks")}
VERSION_1 = jobs.ROOT / "tests/checkpoints/version1"

SAVE_AND_DIE = """
import os, signal, sys
import roundel.torch as hvd
from roundel.torch.sparse import _checkpoint
from checkpoints import *
hvd.init()
model = Recommender().train_on(range(STEPS_BEFORE_SAVING))
model.save(sys.argv[1])
model.train_on([9])
if hvd.rank() == 1:
    _checkpoint.read_rows = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
model.save(sys.argv[1])
"""
GO_ON = """
import sys
import roundel.torch as hvd
from checkpoints import *
hvd.init()
assert_goes_on_as_if_never_stopped(sys.argv[1], "rows")
Recommender("rank:0").load(sys.argv[1]).save(sys.argv[1])
"""


@pytest.mark.parametrize("rank_counts", [[1], jobs.in_matrix([3, 1])], ids=str)
def test_a_checkpoint_of_2_ranks_outlasts_kill_9_in_the_next_save(tmp_path, rank_counts):
    _, output = jobs.run(*jobs.python(2, SAVE_AND_DIE), tmp_path, **SUITE)
    assert len(list(tmp_path.glob("data-*"))) == 2, output
    for ranks in rank_counts:
        jobs.succeed(*jobs.python(ranks, GO_ON), tmp_path, **SUITE)
        assert len(list(tmp_path.glob("data-*"))) == 1


def export(*arguments):
    return jobs.run(sys.executable, "-m", "roundel.sparse", "export", VERSION_1, *arguments)


def test_a_delta_applies_to_an_export_without_metadata(tmp_path):
    full, old, delta = (tmp_path / name for name in ("full", "old", "delta"))
    export("fused", full)
    save_file({"weight": load_file(full)["weight"] * np.float32(np.arange(7) != 2)[:, None]}, old)
    assert export("fused", delta, "--since", old) == (0, "")
    assert load_file(delta)["keys"].tolist() == [2]
    apply = [sys.executable, "-m", "roundel.sparse", "apply", old, delta]
    assert jobs.run(*apply) == (0, "")
    assert old.read_bytes() == full.read_bytes()
    status, output = jobs.run(*apply)
    assert status == 1
    assert output.startswith("error: ")


def test_stored_deltas_of_format_1(tmp_path):
    """The first changes key 2 by one step of SGD, and adds key 5. The second removes the rest."""
    folder = jobs.ROOT / "tests/checkpoints/delta1"
    served = shutil.copy(folder / "export.safetensors", tmp_path)
    before = load_file(served)["weight"]
    deltas = folder / "first.safetensors", folder / "second.safetensors"
    jobs.succeed(sys.executable, "-m", "roundel.sparse", "apply", served, *deltas)
    after = load_file(served)
    assert after["keys"].tolist() == [2, 5]
    expected = [before[2] - 0.1, [-1.4837265, -1.0626305, -0.21028246]]
    np.testing.assert_allclose(after["weight"], expected, rtol=1e-6)


def test_export_writes_a_whole_table(tmp_path):
    static, dynamic = (
        [load_file(p) for p in sorted(VERSION_1.glob(f"*/table{i}-*"))] for i in (0, 2)
    )
    assert export("../x", tmp_path / "out") == (0, "")
    [rows] = load_file(tmp_path / "out").values()
    assert [rows[rank::2].tolist() for rank in range(2)] == [s["weight"].tolist() for s in static]

    assert export('d "é"\n', tmp_path / "out") == (0, "")
    keys, rows = (np.concatenate([shard[name] for shard in dynamic]) for name in ("keys", "weight"))
    whole = load_file(tmp_path / "out")
    assert whole["keys"].tolist() == sorted(keys)
    assert whole["weight"].tolist() == rows[keys.argsort()].tolist()

    status, output = export("nothing", tmp_path / "other")
    assert (status, output[:44]) == (1, "error: the checkpoint has no table 'nothing'")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
