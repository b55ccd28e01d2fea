"""One process's embedding, with PyTorch's own tools, and batches that the ranks share unevenly."""

import torch
from torch import nn
from torch.testing import assert_close

import roundel.torch as hvd
from roundel.torch import sparse

RATE = 0.1


class RowwiseAdagrad(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in (p for p in group["params"] if p.grad is not None):
                gradient, state = weight.grad.to_dense(), self.state[weight]
                state["sum"] = state.get("sum", 0.1) + gradient.square().mean(1, keepdim=True)
                weight -= group["lr"] * gradient / state["sum"].sqrt()


# Without an epsilon or a start, these would turn rounding errors into whole steps.
ADAGRAD, ADAM = {"initial_accumulator_value": 0.1}, {"eps": 1e-3}
OPTIMIZERS = {
    "sgd": (lambda: sparse.SGD(), lambda p: torch.optim.SGD(p, RATE)),
    "adagrad": (
        lambda: sparse.Adagrad(**ADAGRAD),
        lambda p: torch.optim.Adagrad(p, RATE, **ADAGRAD),
    ),
    "rowwise": (lambda: sparse.RowwiseAdagrad(**ADAGRAD), lambda p: RowwiseAdagrad(p, RATE)),
    "adam": (lambda: sparse.Adam(**ADAM), lambda p: torch.optim.SparseAdam(list(p), RATE, **ADAM)),
}
KINDS = ["unfused", "fused", "dynamic"]


def placements():
    return ["rows", f"rank:{hvd.size() - 1}", "replicated", "auto"]


def weights_for(rows, width, seed=0):
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(seed))


def table_of(weights, kind, method="sgd", module=sparse.ShardedEmbedding, **options):
    if kind != "unfused":
        options["optimizer"] = OPTIMIZERS[method][0]()
    if kind == "dynamic":
        options["num_embeddings"] = None
    return module.from_pretrained(weights, **options)


def plain_table(weights):
    return nn.Embedding.from_pretrained(weights.clone(), freeze=False, sparse=True)


def optimizer_for(model, method="sgd", distributed=True, **options):
    optimizer = OPTIMIZERS[method][1](model.parameters())
    return hvd.DistributedOptimizer(optimizer, **options) if distributed else optimizer


def ids_for(step, rank, rows, count=5):
    return torch.randint(rows, (count,), generator=torch.Generator().manual_seed(100 * step + rank))


def assert_holds(table, weights, **tolerances):
    keys, rows = table.gather()
    assert keys.tolist() == list(range(len(weights)))
    assert_close(rows, weights.detach(), **{"rtol": 1e-4, "atol": 1e-5, **tolerances})


class Model(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.table, self.head = table, nn.Linear(table.embedding_dim, 1)
        with torch.no_grad():
            self.head.weight.copy_(weights_for(1, table.embedding_dim, seed=1))
            self.head.bias.zero_()

    def forward(self, ids):
        return self.head(self.table(ids)).sin().sum()


def loss_of(model, step, rows, ranks=None):
    """This rank's, or for a plain model the mean of the ranks'."""
    if isinstance(model.table, sparse.Table):
        return model(ids_for(step, hvd.rank(), rows))
    ranks = range(hvd.size()) if ranks is None else ranks
    return sum(model(ids_for(step, rank, rows)) for rank in ranks) / hvd.size()


def assert_same_model(model, reference):
    assert_holds(model.table, reference.table.weight)
    assert_close(model.head.state_dict(), reference.head.state_dict(), rtol=1e-4, atol=1e-5)
    hvd.verify_mirrored(model)
