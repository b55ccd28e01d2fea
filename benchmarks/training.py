"""Times a transformer's training step. Rank 0 prints the medians in microseconds, as JSON.

usage, under a launcher: training.py [adamw] CONTENDER ...

The contenders take turns every few steps, since a shared machine's speed drifts within seconds:

  none      no communication
  lockstep  no communication, but the ranks wait for each other after backward
  gloo, distributed
            DistributedDataParallel, on gloo or on Roundel
  gloo-fsdp, distributed-fsdp
            FSDP2 on them
  roundel, horovod
  roundel-sharded, gloo-sharded
            with `shard_state=True`, and DistributedDataParallel with ZeroRedundancyOptimizer

They step with SGD, or with AdamW if the first argument is `adamw`.
"""

import json
import statistics
import sys
import time
from typing import Any

import torch
from torch import nn

import libraries

TURNS = 10
WARM_UP_STEPS = 2
TIMED_STEPS = 3


def shard(model: Any, group: Any) -> None:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    mesh = DeviceMesh.from_group(group, "cpu")
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)


class Contender:
    def __init__(self, name: str, kind: Any) -> None:
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True)
        self.model: nn.Module = nn.TransformerEncoder(layer, num_layers=6)
        self.is_sharded, name = name.endswith("-fsdp"), name.removesuffix("-fsdp")
        if self.is_sharded:
            shard(self.model, libraries.start_group(libraries.BACKENDS[name]))
        shards_state, name = name.endswith("-sharded"), name.removesuffix("-sharded")
        self.optimizer = kind(self.model.parameters(), lr=0.01)
        self.barrier = (
            libraries.start_horovod_api("roundel").barrier if name == "lockstep" else None
        )
        self.add_up = None if name in ("none", "lockstep") else libraries.start(name)
        self.times: list[float] = []
        if self.is_sharded:
            return
        if name in libraries.BACKENDS:
            group = libraries.start_group(libraries.BACKENDS[name])
            self.model = nn.parallel.DistributedDataParallel(
                self.model, process_group=group, gradient_as_bucket_view=True
            )
            if shards_state:
                from torch.distributed.optim import ZeroRedundancyOptimizer

                self.optimizer = ZeroRedundancyOptimizer(
                    self.model.parameters(), kind, group, parameters_as_bucket_view=True, lr=0.01
                )
        elif self.add_up:
            hvd = libraries.start_horovod_api(name)
            options = {"shard_state": True} if shards_state else {}
            self.optimizer = hvd.DistributedOptimizer(
                self.optimizer, self.model.named_parameters(), **options
            )

    def step(self) -> float:
        inputs, targets = torch.randn(2, 4, 32, 256)
        start = time.perf_counter()
        self.optimizer.zero_grad()
        nn.functional.mse_loss(self.model(inputs), targets).backward()
        if self.barrier:
            self.barrier()
        self.optimizer.step()
        return time.perf_counter() - start

    def take_turn(self) -> None:
        self.times += [self.step() for _ in range(WARM_UP_STEPS + TIMED_STEPS)][WARM_UP_STEPS:]

    def check_replicas(self) -> None:
        if self.add_up and not self.is_sharded:
            mine = nn.utils.parameters_to_vector(self.model.parameters()).detach()
            first = mine.clone() if libraries.RANK == 0 else torch.zeros_like(mine)
            self.add_up([first], ["weights"])
            if not torch.equal(first, mine):
                raise RuntimeError("the replicas differ")


def main(*names: str) -> None:
    torch.set_num_threads(1)
    kind = torch.optim.AdamW if names[0] == "adamw" else torch.optim.SGD
    contenders = {name: Contender(name, kind) for name in names if name != "adamw"}
    gate = next((c.add_up for c in contenders.values() if c.add_up), None)
    torch.manual_seed(1 + libraries.RANK)
    for _ in range(TURNS):
        for contender in contenders.values():
            if gate:
                gate([torch.zeros(1)], ["gate"])
            contender.take_turn()
    for contender in contenders.values():
        contender.check_replicas()
    if libraries.RANK == 0:
        print(json.dumps({n: statistics.median(c.times) * 1e6 for n, c in contenders.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
