"""Measures the memory of rows of 16 bits, and of `to_local`. Rank 0 prints ratios as JSON.

usage, under a launcher: table_serving_memory.py [GIB]
"""

import json
import sys

import torch

import roundel.torch as hvd
from roundel.torch import sparse
from table_memory import BATCH, WIDTH, forget_peak, memory


def trained(rows: int, is_dynamic: bool, dtype: torch.dtype) -> tuple[sparse.Table, int]:
    """Returns a table with fused SGD, and the most that making and training it has added."""
    forget_peak()
    before = memory("VmRSS")
    count = None if is_dynamic else rows
    table = sparse.ShardedEmbedding(count, WIDTH, optimizer=sparse.SGD(0.1), dtype=dtype)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(table.parameters(), 0.1))
    for ids in torch.arange(rows).split(BATCH) if is_dynamic else ():
        table(ids[hvd.rank() :: hvd.size()])
    for _ in range(5):
        table(torch.randint(rows, (4096,))).sum().backward()
        optimizer.step()
    return table, memory("VmHWM") - before


def peak_of_to_local(table: sparse.Table, rows: int) -> float:
    """Returns the most that the call adds, over the whole table's rows in float32."""
    forget_peak()
    before = memory("VmRSS")
    sparse.to_local(table)
    return (memory("VmHWM") - before) / (4 * WIDTH * rows)


def main(gibibytes: str = "1") -> None:
    hvd.init()
    rows = int(float(gibibytes) * 2**30) // (4 * WIDTH)
    sparse.to_local(trained(BATCH, True, torch.float32)[0])  # The first use loads much of PyTorch.
    narrow = trained(rows, False, torch.bfloat16)[1]
    table, wide = trained(rows, False, torch.float32)
    ratios = {"bf16 over float32": narrow / wide, "static to_local": peak_of_to_local(table, rows)}
    ratios["dynamic to_local"] = peak_of_to_local(trained(rows, True, torch.float32)[0], rows)
    by_rank = hvd.allgather_object(ratios)
    if hvd.rank() == 0:
        print(json.dumps({name: max(each[name] for each in by_rank) for name in ratios}))


if __name__ == "__main__":
    main(*sys.argv[1:])
