"""Times in-place float32 sums in one library. Rank 0 prints the medians in microseconds, as JSON.

usage, under a launcher: collectives.py LIBRARY [WORKLOAD ...]

LIBRARY is roundel, arena, distributed (torch.distributed on Roundel), horovod, gloo or mpi. With
`none`, all ranks at once only scale their own tensors, which memory's bandwidth bounds.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import libraries
from shapes import resnet50

WARM_UP = 3

# The tensors' element counts, and how often they are timed.
WORKLOADS = {
    "tiny": ([1], 300),
    "1MiB": ([2**18], 100),
    "16MiB": ([2**22], 8),
    "64MiB": ([2**24], 12),
    "resnet50": (list(resnet50()), 10),
    "1000x1KiB": ([256] * 1000, 10),
}


def scale(tensors: Sequence[Tensor], _names: Sequence[str]) -> None:
    for tensor in tensors:
        tensor *= libraries.SIZE


def measure(
    workload: str,
    add_up: libraries.SumInPlace,
    allocate: Callable[[int], Tensor],
    timed: libraries.SumInPlace,
) -> float:
    counts, repeats = WORKLOADS[workload]
    tensors = [allocate(count).uniform_() for count in counts]
    names = [f"{workload}.{index}" for index in range(len(counts))]
    gate = [torch.zeros(1)]
    times = []
    for _ in range(WARM_UP + repeats):
        for tensor in tensors:
            tensor /= libraries.SIZE
        add_up(gate, ["gate"])
        start = time.perf_counter()
        timed(tensors, names)
        times.append(time.perf_counter() - start)

    patterns = [(torch.arange(count) + index) % 241 for index, count in enumerate(counts)]
    for tensor, pattern in zip(tensors, patterns):
        tensor.copy_(pattern + libraries.RANK)
    add_up(tensors, names)
    for tensor, pattern in zip(tensors, patterns):
        if not torch.equal(tensor, (pattern * libraries.SIZE + sum(range(libraries.SIZE))).float()):
            raise RuntimeError(f"{workload}: wrong result")
    return statistics.median(times[WARM_UP:]) * 1e6


def main(library: str, *workloads: str) -> None:
    torch.set_num_threads(1)
    add_up = libraries.start("roundel" if library in ("arena", "none") else library)
    timed = scale if library == "none" else add_up
    allocate = libraries.start_horovod_api("roundel").empty if library == "arena" else torch.empty
    medians = {name: measure(name, add_up, allocate, timed) for name in workloads or WORKLOADS}
    if libraries.RANK == 0:
        print(json.dumps(medians))


if __name__ == "__main__":
    main(*sys.argv[1:])
