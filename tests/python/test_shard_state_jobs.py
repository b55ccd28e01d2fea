"""`shard_state=True` in whole jobs. ranks/test_shard_state.py has the rest."""

import re

import jobs

TRAINER = """
import os, torch, roundel.torch as hvd
hvd.init()
torch.manual_seed(0)
model, rows = torch.nn.Linear(5, 3).double(), torch.randn(6, 6, 5).double()
optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters(), 0.1), shard_state=True)

def take_step(step):
    optimizer.zero_grad()
    model(rows[step, hvd.rank() :: hvd.size()]).square().mean().backward()
    optimizer.step()
"""

ELASTIC = """
@hvd.elastic.run
def train(state):
    print("from step", state.step, flush=True)
    while state.step < int(os.environ["LAST"]):
        take_step(state.step)
        state.step += 1
        state.commit()
    take_step(5)

train(hvd.elastic.TorchState(model, optimizer, step=0))
trained = model.weight.detach().clone()
torch.manual_seed(0)
model = torch.nn.Linear(5, 3).double()
optimizer = torch.optim.Adam(model.parameters(), 0.1)
for step in [*range(int(os.environ["LAST"])), 5]:
    optimizer.zero_grad()
    model(rows[step]).square().mean().backward()
    optimizer.step()
print("difference", (trained - model.weight).abs().max().item(), flush=True)
"""


def test_a_commit_of_two_ranks_goes_on_on_three(tmp_path):
    for ranks, first in [(2, 0), (3, 2)]:
        flags = ["--state-dir", tmp_path, "--job-name", "shards"]
        output = jobs.succeed(*jobs.python(ranks, TRAINER + ELASTIC, *flags), LAST=str(first + 2))
        assert output.count(f"from step {first}") == ranks, output
        differences = re.findall(r"difference (\S+)", output)
        assert max(map(float, differences)) < 1e-12


def test_saving_on_one_rank_raises():
    code = "take_step(0)\nif hvd.rank() == 0:\n    optimizer.state_dict()"
    status, output = jobs.run(*jobs.python(2, TRAINER + code))
    assert status != 0
    assert "all ranks must call optimizer.state_dict()" in output
