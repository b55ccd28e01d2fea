"""Times four collectives from Python. Rank 0 prints microseconds by workload, as JSON.

usage, under a launcher: each_collective.py mpi|hvd|dist|many

`mpi` is mpi4py, and `dist` is torch.distributed on Roundel; both fill given outputs. `hvd` is
roundel.torch, whose allgather and alltoall make new ones. `many` submits lists of small tensors.
"""

import functools
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

SIZES = [8, 2**10, 2**14, 2**18, 2**22, 2**26]
COUNTS = [1000, 10_000, 100_000]


class Library(NamedTuple):
    rank: int
    size: int
    barrier: Callable[[], object]
    convert: Callable[[Any], Any]
    calls: dict[str, Callable[[Any, Any], Any]]
    """Each takes the input and the output. It returns a tensor only if that is a new one."""


def mpi() -> Library:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    calls: dict[str, Callable[[Any, Any], Any]] = {
        "allreduce": lambda own, _: world.Allreduce(MPI.IN_PLACE, own),
        "broadcast": lambda own, _: world.Bcast(own),
        "allgather": lambda own, output: world.Allgather(own, output),
        "alltoall": lambda own, output: world.Alltoall(own, output),
    }
    return Library(world.rank, world.size, world.Barrier, np.array, calls)


def roundel(way: str) -> Library:
    import torch
    import torch.distributed as dist

    import roundel.torch as hvd

    dist.init_process_group("roundel")
    calls: dict[str, Callable[[Any, Any], Any]] = {
        "allreduce": lambda own, _: dist.all_reduce(own),
        "broadcast": lambda own, _: dist.broadcast(own, 0),
        "allgather": lambda own, output: dist.all_gather_into_tensor(output, own),
        "alltoall": lambda own, output: dist.all_to_all_single(output, own),
    }
    if way == "hvd":
        calls = {
            "allreduce": lambda own, _: hvd.allreduce_(own, op=hvd.Sum),
            "broadcast": lambda own, _: hvd.broadcast_(own, 0),
            "allgather": lambda own, _: hvd.allgather(own),
            "alltoall": lambda own, _: hvd.alltoall(own),
        }
    return Library(hvd.rank(), hvd.size(), hvd.barrier, torch.tensor, calls)


def median_time(library: Library, repeats: int, call: Callable[..., Any], *given: Any) -> float:
    times = []
    for _ in range(9):
        library.barrier()
        start = time.perf_counter()
        for _ in range(repeats):
            call(*given)
        library.barrier()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:]) / repeats * 1e6


def measure(library: Library, name: str, nbytes: int) -> float:
    count, ranks = nbytes // 4, np.arange(library.size)
    expected = {
        "allreduce": np.full(count, ranks.sum()),
        "broadcast": np.zeros(count),
        "allgather": ranks.repeat(count),
        "alltoall": ranks.repeat(count // library.size),
    }[name]
    own = library.convert(np.full(count, library.rank, np.float32))
    output = library.convert(np.full(len(expected), -1, np.float32))
    result = library.calls[name](own, output)
    if result is None:
        result = own if name in ("allreduce", "broadcast") else output
    if not np.array_equal(result, expected):
        raise RuntimeError(f"{name} of {nbytes} bytes: wrong result")
    del result, expected
    own[:] = 0
    return median_time(library, min(max(2**22 // nbytes, 1), 200), library.calls[name], own, output)


def measure_lists(library: Library) -> dict[str, float]:
    import torch

    import roundel.torch as hvd

    def run(start: Callable[..., Any], tensors: list[Any]) -> None:
        for handle in [start(tensor) for tensor in tensors]:
            hvd.synchronize(handle)

    starts: dict[str, Callable[..., Any]] = {
        "allreduce": hvd.allreduce_async_,
        "broadcast": functools.partial(hvd.broadcast_async_, root_rank=0),
    }
    times = {}
    for count in COUNTS:
        tensors = [torch.zeros(256) for _ in range(count)]
        for name, start in starts.items():
            times[f"{name} {count}"] = median_time(library, 1, run, start, tensors)
    return times


def main(way: str) -> None:
    library = mpi() if way == "mpi" else roundel(way)
    if way == "many":
        times = measure_lists(library)
    else:
        times = {f"{c} {size}": measure(library, c, size) for size in SIZES for c in library.calls}
    if library.rank == 0:
        print(json.dumps(times))


if __name__ == "__main__":
    main(*sys.argv[1:])
