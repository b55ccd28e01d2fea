"""Each loop runs twice: in one process on the whole batch, and on the ranks with a share each."""

import copy
import dataclasses

import torch
from torch import nn

import roundel.torch as hvd

ROWS_PER_RANK = 4
STEPS = 4


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 2)
        self.spare = nn.Linear(6, 2)

    def forward(self, x):
        return self.last(self.middle(self.first(x).tanh()).tanh())


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.1)


@dataclasses.dataclass
class Run:
    model: nn.Module
    distributed: bool

    def wrap(self, optimizer, **options):
        if not self.distributed:
            return optimizer
        return hvd.DistributedOptimizer(optimizer, self.model.named_parameters(), **options)

    def loss(self, batch, forward=None, only_rank=None):
        """The mean over this run's rows, of which `only_rank` may pick one rank's."""
        generator = torch.Generator().manual_seed(batch)
        rows = torch.randn(hvd.size(), ROWS_PER_RANK, 8, generator=generator, dtype=torch.float64)
        ranks = [hvd.rank()] if self.distributed else range(hvd.size())
        losses = [
            ((forward or self.model)(rows[rank, :, :6]) - rows[rank, :, 6:]).square().mean()
            for rank in ranks
            if only_rank in (None, rank)
        ]
        return sum(losses) / len(ranks)


def compare(loop, make_model=Net, tolerance=1e-12):
    torch.manual_seed(0)
    alone = make_model().double()
    initial = copy.deepcopy(alone.state_dict())
    torch.manual_seed(hvd.rank())
    replica = make_model().double()
    hvd.broadcast_parameters(replica.state_dict(), root_rank=0)

    loop(Run(alone, distributed=False))
    loop(Run(replica, distributed=True))

    assert any(not torch.equal(initial[key], value) for key, value in alone.state_dict().items())
    torch.testing.assert_close(replica.state_dict(), alone.state_dict(), rtol=0, atol=tolerance)
    for value in replica.state_dict().values():
        assert torch.equal(value, hvd.broadcast(value, 0))


def plain_loop(make_optimizer=sgd, set_to_none=True, **options):
    def loop(run):
        optimizer = run.wrap(make_optimizer(run.model.parameters()), **options)
        for step in range(STEPS):
            optimizer.zero_grad(set_to_none=set_to_none)
            run.loss(step).backward()
            optimizer.step()

    return loop


def replica(dtype=torch.float32, **options):
    model = nn.Linear(30, 30).to(dtype)
    optimizer = torch.optim.Adam(model.parameters(), 0.01, eps=1e-3)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), **options)
    hvd.mirror(model, optimizer)
    return model, optimizer


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        (model.weight.sum() + model.bias.sum() * hvd.rank()).backward()
        optimizer.step()


def is_last():
    return hvd.rank() == hvd.size() - 1
