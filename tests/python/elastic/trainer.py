"""An elastic PyTorch program, which writes what it does to FOLDER/events.

usage: trainer.py FOLDER [tables]

It ends at the step in FOLDER/last. At a step in FOLDER/plan it rewrites FOLDER/hosts, and waits
for that to take effect.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
from torch import nn

import roundel.torch as hvd
from roundel.torch import sparse

SAMPLES, BATCH = 100, 12
folder, has_tables = Path(sys.argv[1]), sys.argv[2:] == ["tables"]


def tell(event, **fields):
    line = json.dumps({"event": event, "rank": hvd.rank(), "pid": os.getpid(), **fields})
    with (folder / "events").open("a") as events:
        events.write(line + "\n")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(hvd.rank())
        options = {"placement": "rows", "seed": 1}
        self.tables = nn.ModuleList(
            [
                sparse.ShardedEmbedding(SAMPLES, 4, **options),
                sparse.ShardedEmbedding(None, 4, optimizer=sparse.Adam(eps=1e-3), **options),
            ]
            if has_tables
            else [nn.Embedding(SAMPLES, 4)]
        )
        self.head = nn.Linear(4, 1)

    def forward(self, ids):
        return self.head(sum(table(ids % 17) for table in self.tables)).squeeze(1)

    def weights(self):
        rows = [table.gather()[1] if has_tables else table.weight for table in self.tables]
        return torch.cat([t.flatten() for t in [*rows, *self.head.parameters()]]).tolist()


def follow_plan(state):
    plan = json.loads((folder / "plan").read_text()) if (folder / "plan").exists() else {}
    if (change := plan.get(str(state.step))) is None or change in state.changes:
        return
    state.changes.append(change)
    if hvd.rank() == 0:
        (folder / "draft").write_text(change)
        (folder / "draft").rename(folder / "hosts")
    while True:
        state.check_host_updates()
        time.sleep(0.02)


@hvd.elastic.run
def train(state):
    tell(
        "resumed", step=state.step, size=hvd.size(), whole=bool((state.ballast == state.step).all())
    )
    while True:
        state.sampler.set_epoch(state.epoch)
        batches = torch.tensor(list(state.sampler), dtype=torch.long).split(BATCH // hvd.size())
        for index, ids in enumerate(filter(len, batches)):
            follow_plan(state)
            if state.step >= hvd.broadcast_object(int((folder / "last").read_text())):
                return
            optimizer.zero_grad()
            (model(ids) - ids / SAMPLES).square().mean().backward()
            optimizer.step()
            scheduler.step()
            state.step += 1
            state.ballast.fill_(state.step)
            state.sampler.record_batch(index, len(ids))
            tell("committing", step=state.step, epoch=state.epoch, ids=ids.tolist())
            state.commit()
            tell("committed", step=state.step)
        state.epoch += 1
        state.sampler.set_epoch(state.epoch)


hvd.init()
tell("started")
model = Model()
optimizer = hvd.DistributedOptimizer(torch.optim.Adagrad(model.parameters(), 0.1, 0, 0, 0.1))
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
state = hvd.elastic.TorchState(
    model, optimizer, scheduler=scheduler, sampler=hvd.elastic.ElasticSampler(range(SAMPLES)),
    epoch=0, step=0, changes=[], ballast=torch.zeros(2_000_000),
)  # fmt: skip
state.register_reset_callbacks([lambda: tell("reset")])
train(state)
tell("ended", step=state.step, weights=model.weights())
