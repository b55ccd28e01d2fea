"""Measures a rank's peak memory for a large table, over its even share. Rank 0 prints JSON.

usage, under a launcher: table_memory.py torch|tensorflow stateless|stateful|fused|dynamic GIB

It writes a checkpoint of the table and its state to the temporary folder.
"""

import json
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from roundel.sparse import RowwiseAdagrad

WIDTH, BATCH = 64, 1 << 16
STATE_WIDTHS = {"stateless": 0, "stateful": WIDTH, "fused": 1, "dynamic": 1}


class InTorch:
    def __init__(self) -> None:
        import torch

        import roundel.torch as hvd
        from roundel.torch import sparse

        self.torch, self.hvd, self.sparse = torch, hvd, sparse
        torch.optim.SGD([torch.zeros(1)], 0.1).step()  # Its first use imports much of PyTorch.

    def make(self, kind: str, rows: int, fused: RowwiseAdagrad | None) -> None:
        count = None if kind == "dynamic" else rows
        self.table = self.sparse.ShardedEmbedding(count, WIDTH, optimizer=fused)
        stock = self.torch.optim.Adagrad if kind == "stateful" else self.torch.optim.SGD
        self.optimizer = self.hvd.DistributedOptimizer(stock(self.table.parameters(), 0.1))

    def look_up(self, ids: np.ndarray) -> Any:
        return self.table(self.torch.from_numpy(ids)).detach().numpy()

    def train(self, ids: np.ndarray) -> None:
        self.optimizer.zero_grad()
        self.table(self.torch.from_numpy(ids)).sum().backward()
        self.optimizer.step()

    def save(self, folder: str) -> None:
        self.sparse.save(folder, self.table, self.optimizer)

    def load(self, folder: str) -> None:
        self.sparse.load(folder, self.table, self.optimizer)


class InTensorFlow:
    def __init__(self) -> None:
        import tensorflow as tf

        import roundel.tensorflow as hvd
        from roundel.tensorflow import sparse

        self.tf, self.hvd, self.sparse = tf, hvd, sparse
        tf.keras.optimizers.SGD().apply_gradients([(tf.ones(1), tf.Variable([0.0]))])

    def make(self, kind: str, rows: int, fused: RowwiseAdagrad | None) -> None:
        if kind == "dynamic":
            self.table = self.sparse.DynamicVariable(WIDTH, optimizer=fused)
        else:
            self.table = self.sparse.Variable(shape=[rows, WIDTH], optimizer=fused)
        optimizers = self.tf.keras.optimizers
        stock = optimizers.Adagrad if kind == "stateful" else optimizers.SGD
        self.optimizer = self.hvd.DistributedOptimizer(stock(0.1))

    def look_up(self, ids: np.ndarray) -> Any:
        return self.sparse.all2all_dense_embedding(self.table, self.tf.constant(ids))

    def train(self, ids: np.ndarray) -> None:
        with self.tf.GradientTape() as tape:
            rows = self.look_up(ids)
        self.optimizer.apply_gradients([(tape.gradient(rows, self.table), self.table)])

    def save(self, folder: str) -> None:
        self.sparse.dump(folder, [self.table], self.optimizer)

    def load(self, folder: str) -> None:
        self.sparse.load(folder, [self.table], self.optimizer)


def memory(field: str) -> int:
    [kibibytes] = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) << 10


def forget_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def main(framework: str, kind: str, gibibytes: str) -> None:
    job = InTorch() if framework == "torch" else InTensorFlow()
    hvd = job.hvd
    hvd.init()
    rows = int(float(gibibytes) * 2**30) // (4 * WIDTH)
    share = rows * 4 * (WIDTH + STATE_WIDTHS[kind]) / hvd.size()
    before, peaks = memory("VmRSS"), {}

    def note(phase: str) -> None:
        peaks[phase] = max(hvd.allgather_object((memory("VmHWM") - before) / share))
        forget_peak()

    job.make(kind, rows, RowwiseAdagrad() if kind in ("fused", "dynamic") else None)
    for first in range(0, rows if kind == "dynamic" else 0, BATCH):
        job.look_up(np.arange(first + hvd.rank(), first + BATCH, hvd.size()))
    note("initialising")
    for _ in range(5):
        job.train(np.random.randint(rows, size=BATCH))
    note("training")

    probe = np.arange(0, rows, rows // 1000)
    saved = job.look_up(probe)
    with tempfile.TemporaryDirectory() as own:
        folder = hvd.broadcast_object(own)
        job.save(folder)
        note("saving")
        job.train(probe)  # So that loading has something to undo.
        forget_peak()
        job.load(folder)
        note("loading")
    np.testing.assert_array_equal(job.look_up(probe), saved)
    if hvd.rank() == 0:
        print(json.dumps(peaks))


if __name__ == "__main__":
    main(*sys.argv[1:])
