"""Checkpoints of tables. test_checkpoints.py has those that need several jobs."""

import json
import resource
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import roundel.torch as hvd
from checkpoints import STEPS_BEFORE_SAVING, Recommender, assert_goes_on_as_if_never_stopped
from roundel.torch import sparse
from tables import placements

VERSION_1 = Path(__file__).parents[2] / "checkpoints/version1"


@pytest.fixture
def folder(tmp_path):
    yield hvd.broadcast_object(tmp_path / "a $b 'c'")
    hvd.barrier()


@pytest.fixture
def saved(folder):
    model = Recommender().train_on(range(STEPS_BEFORE_SAVING))
    model.save(folder)
    return model


def on_rank_0(action):
    hvd.barrier()
    result = action() if hvd.rank() == 0 else None
    return hvd.broadcast_object(result)


@pytest.mark.parametrize("placement", range(4))
def test_training_goes_on_under_any_placement(folder, placement):
    Recommender(placements()[placement]).train_on(range(STEPS_BEFORE_SAVING)).save(folder)
    assert_goes_on_as_if_never_stopped(folder, placements()[placement - 1])


@pytest.mark.parametrize("placement", range(3))
def test_format_version_1_saved_on_2_ranks(placement):
    assert_goes_on_as_if_never_stopped(VERSION_1, placements()[placement])


def test_fused_and_stock_optimizers_take_each_others_state(saved, folder):
    assert_goes_on_as_if_never_stopped(folder, "rows", fused=["unfused"])


def test_a_name_stays_a_name_and_a_save_replaces_the_last(saved, folder):
    on_rank_0((folder / "data-of-the-user").mkdir)
    saved.save(folder)
    assert list(folder.parent.iterdir()) == [folder]
    assert len(list(folder.iterdir())) == 3
    alone = sparse.ShardedEmbedding(7, 3, name="../x")
    sparse.load(folder, alone)
    assert_close(alone.gather(), saved.tables["unfused"].gather())


def test_dense_state_of_any_kind(folder):
    def make():
        model = nn.Sequential(nn.Embedding(3, 2, sparse=True), nn.BatchNorm1d(2).bfloat16())
        model.register_buffer("mask", torch.rand(9) > 0.5)
        return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    model, optimizer = make()
    hvd.mirror(model)
    model[0](torch.tensor([1])).sum().backward()
    optimizer.step()
    optimizer.param_groups[0]["lr"] = 0.5
    sparse.save(folder, model, optimizer)
    other, its_optimizer = make()
    sparse.load(folder, other, its_optimizer)
    assert_close(*(sparse.to_local(m).state_dict() for m in (other, model)), rtol=0, atol=0)
    assert its_optimizer.param_groups[0]["lr"] == 0.5
    assert_close(its_optimizer.state[other[0].weight], optimizer.state[model[0].weight])


def flip_last_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def replace(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("*/table2-*", lambda path: path.write_bytes(path.read_bytes()[:-1]), "is damaged: it has"),
        ("*/table2-*", flip_last_bit, "is damaged: it does not match"),
        ("*/table0-*", Path.unlink, "is missing"),
        ("*/dense*", flip_last_bit, "is damaged"),
        ("manifest.json", Path.unlink, "is missing"),
        ("manifest.json", lambda path: path.write_text("{"), "is damaged"),
        ("manifest.json", replace('"steps":3', '"steps":4'), "is damaged: it does not match"),
        ("manifest.json", replace('"version":1', '"version":2'), "has format version 2"),
    ],
)
def test_damage_is_refused_by_name_before_anything_changes(folder, pattern, damage, message):
    on_rank_0(lambda: shutil.copytree(VERSION_1, folder))
    path = on_rank_0(lambda: max(folder.glob(pattern)))
    on_rank_0(lambda: damage(path) and None)
    model = Recommender(seed=5)
    before = model.contents()
    with pytest.raises(ValueError, match=f"{path.name} {message}"):
        model.load(folder)
    assert_close(model.contents(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_embeddings": 8}, "is 8 x 3, but 7 x 3 in the checkpoint"),
        ({"name": "other"}, "no table 'other'"),
    ],
)
def test_a_table_that_does_not_fit_changes_no_other(options, message):
    wrong = {"num_embeddings": 7, "embedding_dim": 3, "name": "fused", **options}
    model = nn.Sequential(
        sparse.ShardedEmbedding(7, 3, name="../x", seed=5), sparse.ShardedEmbedding(**wrong)
    )
    before = model[0].gather()
    with pytest.raises(ValueError, match=message):
        sparse.load(VERSION_1, model)
    assert_close(model[0].gather(), before, rtol=0, atol=0)


def test_state_that_is_not_there_is_an_error_only_if_asked_for(folder):
    def make(fused):
        table = sparse.ShardedEmbedding(7, 3, name="t", optimizer=fused)
        return table, torch.optim.SGD(table.parameters(), 0.1)

    sparse.save(folder, *make(sparse.SGD()))
    table, optimizer = make(sparse.Adam())
    with pytest.raises(ValueError, match="needs 'first_moment'"):
        sparse.load(folder, table, optimizer)
    sparse.load(folder, table)


def test_a_disk_that_fills_on_one_rank_leaves_the_last_checkpoint(saved, folder):
    before = sorted(folder.rglob("*"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    large = sparse.ShardedEmbedding(300_000, 16, placement=f"rank:{hvd.size() - 1}")
    hvd.barrier()
    resource.setrlimit(resource.RLIMIT_FSIZE, (16 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match=r"cannot write .*table0-rank"):
            sparse.save(folder, large)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    hvd.barrier()
    assert sorted(folder.rglob("*")) == before
    assert_goes_on_as_if_never_stopped(folder, "rows")


def test_another_programs_manifest_is_not_overwritten(folder):
    on_rank_0(lambda: folder.mkdir() or (folder / "manifest.json").write_text('{"mine": 1}'))
    with pytest.raises(ValueError, match="not overwritten"):
        Recommender().save(folder)
    assert json.loads((folder / "manifest.json").read_text()) == {"mine": 1}


def test_a_model_may_have_gained_a_table_but_not_renamed_one(folder):
    def model_of(seed, *names, outputs=1):
        tables = {name: sparse.ShardedEmbedding(5, 2, seed=seed) for name in names}
        model = nn.ModuleDict({**tables, "head": nn.Linear(2, outputs)})
        return model, hvd.DistributedOptimizer(torch.optim.Adagrad(model.parameters()))

    old, optimizer = model_of(0, "user")
    hvd.mirror(old)
    sparse.save(folder, old, optimizer)
    new, optimizer = model_of(1, "tags", "user")
    fresh = new["tags"].gather()
    assert sparse.load(folder, new, optimizer) == ["tags"]
    assert_close((new["user"].gather(), new["tags"].gather()), (old["user"].gather(), fresh))
    assert_close(new["head"].state_dict(), old["head"].state_dict())
    with pytest.raises(ValueError, match=r"no table 'tags', but .*user"):
        sparse.load(folder, *model_of(1, "tags", "users"))
    wider, optimizer = model_of(1, "tags", "user", outputs=2)
    with pytest.raises(ValueError, match="With strict=False"):
        sparse.load(folder, wider, optimizer)
    assert sparse.load(folder, wider, optimizer, strict=False) == [
        "tags",
        "head.weight",
        "head.bias",
    ]
    assert_close(wider["user"].gather(), old["user"].gather())


def test_a_url_is_refused_and_a_tilde_is_the_home_folder(folder, monkeypatch):
    table = sparse.ShardedEmbedding(5, 2)
    on_rank_0(folder.mkdir)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(folder / "home"))
    for url in ("s3://bucket/run", Path("gs://bucket/run")):
        for call in (sparse.save, sparse.load):
            with pytest.raises(ValueError, match="is a URL"):
                call(url, table)
    sparse.save("~/run", table)
    sparse.load("~/run", table)
    assert [path.relative_to(folder) for path in folder.glob("*/*")] == [Path("home/run")]
