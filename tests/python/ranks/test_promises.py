"""The public names stay, and the manual's samples work."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import public_names
import roundel.torch as hvd
from loops import compare, sgd
from manual import run_sample
from roundel.torch import sparse


@pytest.mark.parametrize(
    "module", ["torch", "torch.elastic", "torch.elastic.state", "torch.sparse", "sparse"]
)
def test_public_names(module):
    public_names.check(f"roundel.{module}")


def own_model():
    torch.manual_seed(hvd.rank())
    model = nn.Linear(3, 1)
    return {"model": model, "optimizer": sgd(model.parameters())}


def train(model, optimizer, steps=1):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(2, 3)).sum().backward()
        optimizer.step()


def assert_mirrored(model):
    weights = hvd.allgather(model.weight.detach())
    assert torch.equal(weights, weights[:1].expand_as(weights))


def test_the_lines_that_make_a_script_distributed():
    for names in (
        run_sample("README", 0, **own_model()),
        run_sample("training", 0, hvd=hvd, **own_model()),
    ):
        train(names["model"], names["optimizer"])
        assert_mirrored(names["model"])


def test_accumulating():
    def loop(run):
        optimizer = run.wrap(sgd(run.model.parameters()))
        if run.distributed:
            run_sample("training", 1, optimizer=optimizer, batches=[0, 1, 2], loss_of=run.loss)
        else:
            sum(map(run.loss, range(3))).backward()
            optimizer.step()

    compare(loop)


def test_uneven_data():
    names = run_sample("README", 0, **own_model())
    steps = (train(names["model"], names["optimizer"]) for _ in range(1 + hvd.rank()))
    run_sample("training", 2, **names, loader=steps)
    assert_mirrored(names["model"])


def test_resuming(tmp_path):
    def build():
        parts = own_model()
        return parts | {"scheduler": torch.optim.lr_scheduler.StepLR(parts["optimizer"], 2)}

    before, path = build(), tmp_path / "checkpoint"
    train(before["model"], before["optimizer"])
    before["scheduler"].step()
    torch.save({name: part.state_dict() for name, part in before.items()} | {"epoch": 1}, path)
    names = run_sample("training", 3, torch=torch, hvd=hvd, path=path, **build())
    assert (names["progress"], names["scheduler"].last_epoch) == ({"epoch": 1}, 1)
    assert torch.equal(names["model"].weight, hvd.broadcast(before["model"].weight.detach(), 0))


def test_process_sets():
    if hvd.size() < 3:
        pytest.skip("it names rank 2")
    before = hvd.stats()["collectives"]["allreduce"]["bytes"]
    run_sample("pytorch", 0, hvd=hvd, tensor=torch.ones(5))
    sent = hvd.stats()["collectives"]["allreduce"]["bytes"] - before
    assert sent == (0 if hvd.rank() == 1 else 20)


def test_the_back_end():
    model = run_sample("pytorch", 1, model=own_model()["model"])["model"]
    train(model, sgd(model.parameters()))
    dist.destroy_process_group()
    assert_mirrored(model.module)


def test_elastic_training():
    seen = []

    def loss_of(outputs, targets):
        seen.extend(targets.tolist())
        return outputs.sum()

    dataset = torch.utils.data.TensorDataset(torch.ones(6, 3), torch.arange(6))
    names = run_sample("elastic", 0, torch=torch, dataset=dataset, loss_of=loss_of, **own_model())
    assert torch.bincount(hvd.allgather(torch.tensor(seen))).tolist() == [10] * 6
    assert_mirrored(names["model"])


@pytest.mark.slow
def test_tables():
    ids = torch.tensor([hvd.rank(), 7])
    inputs = {"users": ids, "items": ids, "tags": ids, "offsets": torch.arange(2)}
    head = nn.Linear(192, 1)
    names = run_sample("embeddings", 0, torch=torch, head=head, loss_of=torch.sum, **inputs)
    after = names["tables"]({"user": ids})["user"]
    assert not torch.equal(after, names["rows"]["user"])
    assert_mirrored(head)


@pytest.mark.slow
def test_serving(tmp_path):
    table, ids, path = sparse.ShardedEmbedding(5, 2), torch.arange(3), tmp_path / "model.pt2"
    if torch.__version__ >= "2.4":  # Older ones cannot save an export.
        run_sample(
            "serving", 0, sparse=sparse, hvd=hvd, torch=torch, model=table, ids=ids, path=path
        )
    rows = table(ids)
    assert not path.exists() or torch.equal(torch.export.load(path).module()(ids), rows)
    assert path.exists() == (hvd.rank() == 0 and torch.__version__ >= "2.4")


def test_checkpoints(tmp_path):
    table = sparse.ShardedEmbedding(5, 2, optimizer=sparse.SGD(0.1))
    folder = hvd.broadcast_object(tmp_path / "saved")
    run_sample("checkpoints", 0, sparse=sparse, folder=folder, model=table, optimizer=None)
    assert (folder / "manifest.json").exists()
