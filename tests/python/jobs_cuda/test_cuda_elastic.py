"""An elastic job whose model is on a real GPU."""

import re
import sys

import pytest

import jobs

TRAINS = """
import os, signal, sys, torch
import roundel.torch as hvd
hvd.init()
torch.cuda.set_device(hvd.local_rank() % torch.cuda.device_count())
torch.manual_seed(hvd.rank())
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1)).cuda()
optimizer = torch.optim.Adam(model.parameters(), 0.1, fused=True)
optimizer = hvd.DistributedOptimizer(optimizer, shard_state=sys.argv[1] == "True")
scaler = torch.amp.GradScaler(growth_interval=2)
resets = os.environ["TORCHELASTIC_RESTART_COUNT"]

@hvd.elastic.run
def train(state):
    while state.step < 6:
        optimizer.zero_grad()
        scaler.scale(model(torch.randn(4, 8, device="cuda")).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        if f"{hvd.rank()} {state.step} {resets}" == sys.argv[2]:
            signal.raise_signal(signal.SIGKILL)
        state.step += 1
        state.commit()

train(hvd.elastic.TorchState(model, optimizer, scaler=scaler, step=0))
print("ended", resets, scaler.get_scale(), model[2].weight.tolist())
"""


def ends_of(shard_state, killed_at):
    launcher = [jobs.ROUNDELRUN, "-np", 2, "--min-np", 2, jobs.ROOT / "ci/share-gpu"]
    output = jobs.succeed(*launcher, sys.executable, "-c", TRAINS, shard_state, killed_at)
    return re.findall(r"ended (\d) (.*)", output)


@pytest.mark.parametrize("shard_state", [False, True])
def test_a_reset_changes_no_bit(shard_state):
    [(resets, expected), _] = ends_of(shard_state, "never")
    assert resets == "0"
    assert ends_of(shard_state, "1 3 0") == [("1", expected)] * 2
