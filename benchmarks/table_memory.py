"""Measures a rank's peak memory for a large table, over its even share. Rank 0 prints JSON.

usage, under a launcher: table_memory.py stock|fused|dynamic [GIB]

It writes a checkpoint of that size to the temporary folder.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

import torch

import roundel.torch as hvd
from roundel.torch import sparse

WIDTH, BATCH = 64, 1 << 16


def memory(field: str) -> int:
    [kibibytes] = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) << 10


def main(kind: str, gibibytes: str = "8") -> None:
    hvd.init()
    rows = int(float(gibibytes) * 2**30) // (4 * WIDTH)
    share = rows * 4 * (WIDTH + (kind != "stock")) / hvd.size()
    torch.optim.SGD([torch.zeros(1)], 0.1).step()  # Its first use imports much of PyTorch.
    before, peaks = memory("VmRSS"), {}

    def note(phase: str) -> None:
        peak = torch.tensor((memory("VmHWM") - before) / share)
        peaks[phase] = hvd.allreduce(peak, op=hvd.Max).item()
        Path("/proc/self/clear_refs").write_text("5")

    fused = None if kind == "stock" else sparse.RowwiseAdagrad()
    table = sparse.ShardedEmbedding(None if kind == "dynamic" else rows, WIDTH, optimizer=fused)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(table.parameters(), 0.1))
    for first in range(0, rows if kind == "dynamic" else 0, BATCH):
        table(torch.arange(first, first + BATCH)[hvd.rank() :: hvd.size()])
    note("initialising")
    for _ in range(5):
        optimizer.zero_grad()
        table(torch.randint(rows, (BATCH,))).sum().backward()
        optimizer.step()
    note("training")

    probe = torch.arange(0, rows, rows // 1000)
    saved = table(probe).detach()
    with tempfile.TemporaryDirectory() as own:
        folder = hvd.broadcast_object(own)
        sparse.save(folder, table, optimizer)
        note("saving")
        table(probe).sum().backward()
        optimizer.step()
        sparse.load(folder, table, optimizer)
        note("loading")
    torch.testing.assert_close(table(probe), saved, rtol=0, atol=0)
    if hvd.rank() == 0:
        print(json.dumps(peaks))


if __name__ == "__main__":
    main(*sys.argv[1:])
