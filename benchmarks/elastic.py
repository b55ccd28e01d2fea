"""Measures the cost of a commit, and the time from a kill to the next step.

usage: elastic.py [ROUNDS]
"""

from __future__ import annotations

import json
import os
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

from launching import json_from
from reporting import print_table, with_spread
from shapes import resnet50

WARM_UP, REPEATS = 3, 15


def write_durably(path: Path, data: memoryview) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT), "wb") as file:
        file.write(data)
        os.fsync(file.fileno())


def time_commits(plain_file: Path | None) -> None:
    """Between the commits, rank 0 copies the state's bytes in one piece, and writes them."""
    import torch

    import roundel.torch as hvd

    hvd.init()
    model = torch.nn.ParameterList([torch.randn(count) for count in resnet50()])
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for parameter in model:
        optimizer.state[parameter]["momentum_buffer"] = torch.randn_like(parameter)
    source, target = (memoryview(bytearray(os.urandom(8) * sum(resnet50()))) for _ in range(2))

    @hvd.elastic.run
    def measure(state: hvd.elastic.TorchState) -> dict[str, float]:
        times: dict[str, list[float]] = {"commit": [], "memcpy": [], "write": []}
        for _ in range(WARM_UP + REPEATS):
            hvd.barrier()
            start = time.perf_counter()
            state.commit()
            times["commit"].append((middle := time.perf_counter()) - start)
            if hvd.rank() == 0:
                target[:] = source
            times["memcpy"].append((copied := time.perf_counter()) - middle)
            if hvd.rank() == 0 and plain_file:
                write_durably(plain_file, source)
            times["write"].append(time.perf_counter() - copied)
        return {name: statistics.median(each[WARM_UP:]) for name, each in times.items()}

    medians = measure(hvd.elastic.TorchState(model, optimizer, step=0))
    if hvd.rank() == 0:
        print(json.dumps(medians))


def time_recovery(folder: Path, launched: float) -> None:
    import torch

    import roundel.torch as hvd

    hvd.init()
    model = torch.nn.ParameterList([torch.randn(count) for count in resnet50()])
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
    first, killed = folder / "first", folder / "killed"

    @hvd.elastic.run
    def train(state: hvd.elastic.TorchState) -> None:
        if hvd.rank() == 0 and not first.exists():
            first.write_text(str(ready - launched))
        while True:
            torch.stack([parameter.sum() for parameter in model]).sum().backward()
            optimizer.step()
            if hvd.broadcast_object(killed.exists()):
                return
            state.commit()
            if hvd.rank() == 0:
                killed.write_text(str(time.time()))
                os.kill(os.getpid(), signal.SIGKILL)

    ready = time.time()
    train(hvd.elastic.TorchState(model, optimizer))
    if hvd.rank() == 0:
        recovery = time.time() - float(killed.read_text())
        print(json.dumps({"start-up": float(first.read_text()), "recovery": recovery}))


def run_round() -> dict[str, float]:
    def job(flags: list[str], *arguments: str) -> dict[str, float]:
        launcher = ["roundelrun", "-np", "2", "--no-prefix", *flags]
        times: dict[str, float] = json_from([*launcher, sys.executable, __file__, *arguments])
        return times

    with tempfile.TemporaryDirectory() as folder:
        memory = job(["--min-np", "2"], "commits")
        disk = job(["--state-dir", f"{folder}/state"], "commits", f"{folder}/plain")
        kill = job(["--min-np", "2"], "recovery", folder, str(time.time()))
    return {
        "memcpy of the state, ms": memory["memcpy"] * 1e3,
        "Commit in memory, relative to memcpy": memory["commit"] / memory["memcpy"],
        "Commit under `--state-dir`, relative to memcpy": disk["commit"] / disk["memcpy"],
        "The same, over a plain write and fsync of its bytes": disk["commit"] / disk["write"],
        "Start-up, s": kill["start-up"],
        "From a kill to the end of the next step, less start-up, s": kill["recovery"]
        - kill["start-up"],
    }


if __name__ == "__main__":
    if sys.argv[1:2] == ["commits"]:
        time_commits(Path(sys.argv[2]) if sys.argv[2:] else None)
    elif sys.argv[1:2] == ["recovery"]:
        time_recovery(Path(sys.argv[2]), float(sys.argv[3]))
    else:
        rounds = [run_round() for _ in range(int((sys.argv[1:] or ["5"])[0]))]
        columns = {name: [each[name] for each in rounds] for name in rounds[0]}
        rows = [[name, with_spread(statistics.median(c), c)] for name, c in columns.items()]
        print_table(["", "Median (lowest to highest)"], rows)
