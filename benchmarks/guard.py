"""What the guard against drift adds to a transformer's step in PyTorch.

usage: roundelrun -np 2 python benchmarks/guard.py

It is far below the noise between two runs, so the guard's own calls are timed inside real steps.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import roundel.torch as hvd
from roundel.common._mirroring.guard import LONGEST_INTERVAL, is_due
from roundel.torch._optim import reduction_round, versions
from roundel.torch._optim.optimizer_hooks import GuardedHooks

STEPS = 130
spent = [0.0]


def time_calls(owner: object, name: str) -> None:
    function: Callable[..., Any] = getattr(owner, name)

    def timed(*args: Any) -> Any:
        start = time.perf_counter()
        result = function(*args)
        spent[0] += time.perf_counter() - start
        return result

    setattr(owner, name, timed)


def main() -> None:
    hvd.init()
    time_calls(GuardedHooks, "_settings")
    time_calls(GuardedHooks, "_count_step")
    time_calls(versions, "checksum_of")
    time_calls(reduction_round, "checksum_of")
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 1024, 0, batch_first=True), 6)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1e-4))
    hvd.mirror(model, optimizer)
    steps, guard = [], {False: list[float](), True: list[float]()}
    for step in range(1, STEPS + 1):
        x, y = torch.randn(2, 4, 32, 256)
        spent[0], start = 0, time.perf_counter()
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
        steps.append(time.perf_counter() - start)
        guard[is_due(step)].append(spent[0])
    whole, between, checked = map(statistics.median, (steps, guard[False], guard[True]))
    if hvd.rank() == 0:
        print(f"step: {whole * 1e3:.1f} ms")
        print(
            f"guard between checks: {between / whole:.2%}; in a checked step: {checked / whole:.1%}"
        )
        print(f"over a long run: {(between + checked / LONGEST_INTERVAL) / whole:.2%}")


if __name__ == "__main__":
    main()
