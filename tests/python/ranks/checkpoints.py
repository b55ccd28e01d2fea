"""A model with every kind of table, whose training does not depend on the number of ranks."""

import torch
from torch import nn

import roundel.torch as hvd
from roundel.torch import sparse
from tables import ADAM, ids_for, weights_for

STEPS_BEFORE_SAVING = 3


class Recommender(nn.Module):
    def __init__(self, placement="rows", seed=0, fused=("fused",)):
        super().__init__()
        options = {"placement": placement, "seed": seed}

        def static(key, name):
            optimizer = sparse.Adam(**ADAM) if key in fused else None
            return sparse.ShardedEmbedding(7, 3, name=name, optimizer=optimizer, **options)

        self.tables = sparse.ShardedEmbeddingCollection(
            {
                "unfused": static("unfused", "../x"),
                "fused": static("fused", "fused"),
                "dynamic": sparse.ShardedEmbedding(
                    None, 3, name='d "é"\n', optimizer=sparse.Adam(**ADAM), admit_after=2,
                    expire_after=3, **options,
                ),
            }
        )  # fmt: skip
        self.head = nn.Parameter(weights_for(1, 3, seed))
        self.optimizers = [
            hvd.DistributedOptimizer(
                torch.optim.SparseAdam(list(self.tables.parameters()), 0.1, **ADAM), op=hvd.Sum
            ),
            hvd.DistributedOptimizer(torch.optim.Adam([self.head], 0.1, **ADAM), op=hvd.Sum),
        ]

    def train_on(self, steps):
        for step in steps:
            ids = ids_for(step, 0, 14, 12)[hvd.rank() :: hvd.size()]
            rows = self.tables(
                {"unfused": ids % 7, "fused": ids // 2, "dynamic": (ids - 5) * 10**12}
            )
            (sum(rows.values()) * self.head).sin().sum().backward()
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return self

    def contents(self):
        return [self.head.detach().clone(), *(table.gather() for table in self.tables.values())]

    def save(self, path):
        sparse.save(path, self, self.optimizers)

    def load(self, path):
        sparse.load(path, self, self.optimizers)
        return self


def assert_goes_on_as_if_never_stopped(path, placement, **options):
    later = range(STEPS_BEFORE_SAVING, 6)
    resumed = Recommender(placement, seed=5, **options).load(path).train_on(later)
    expected = Recommender().train_on(range(6))
    torch.testing.assert_close(resumed.contents(), expected.contents(), rtol=1e-4, atol=1e-5)
