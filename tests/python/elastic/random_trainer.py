"""random_trainer.py FOLDER BATCH...: a loop whose state is mostly not named, and which is killed
once after each of these batches. It prints its last weights."""

import os
import random
import sys
import types
from pathlib import Path

import numpy as np
import torch

import roundel.torch as hvd

hvd.init()
for seed in (torch.manual_seed, random.seed, np.random.seed):
    seed(hvd.rank())
model = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1), torch.nn.Dropout())
noise = torch.Generator().manual_seed(hvd.rank())
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.5)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
optimizer = hvd.DistributedOptimizer(optimizer, backward_passes_per_step=2)
scaler = torch.amp.GradScaler("cpu", growth_interval=2)
average = torch.optim.swa_utils.AveragedModel(model)
hvd.mirror(model, optimizer, trainer=types.SimpleNamespace(averages=[average]))
data = torch.linspace(-1, 1, 96).view(24, 4)
sampler = hvd.elastic.ElasticSampler(data)
loader = torch.utils.data.DataLoader(data, batch_size=2, sampler=sampler)


@hvd.elastic.run
def train(state):
    while state.epoch < 3:
        for index, x in enumerate(loader):
            target = random.random() + np.random.rand() + torch.rand(1, generator=noise)
            scaler.scale((model(x) - target).square().mean()).backward()
            state.batches += 1
            if state.batches % 2 == 0:
                scaler.step(optimizer)
                scaler.update()
                scheduler.step()
                average.update_parameters(model)
                optimizer.zero_grad()
            sampler.record_batch(index, len(x))
            state.commit()
            mark = Path(sys.argv[1], str(state.batches))
            if mark.name in sys.argv[2:] and hvd.rank() == 1 and not mark.exists():
                mark.touch()
                os._exit(9)
        state.epoch += 1
        sampler.set_epoch(state.epoch)


train(hvd.elastic.TorchState(model, optimizer, sampler=sampler, noise=noise, epoch=0, batches=0))
means = hvd.allgather(model[0].running_mean).tolist()
weights = [each[1].weight.tolist() for each in (model, average.module)]
print("weights", weights, means, scaler.get_scale(), scheduler.last_epoch)
