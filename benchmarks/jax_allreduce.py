"""Times a jitted sum of ResNet-50's tensors. Rank 0 prints the medians in microseconds, as JSON.

usage, under a launcher: jax_allreduce.py roundel|mpi4jax|psum|none

Each library's time is that of its faster way: on the list of tensors, or on all of them in one.
`none` does not communicate: each rank adds what it knows the others to hold.
"""

import importlib
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shapes import resnet50

RANK = int(os.environ["PMI_RANK"])
SIZE = int(os.environ["PMI_SIZE"])
WARM_UP, REPEATS = 3, 10

Function = Callable[..., Any]


def start(library: str) -> tuple[Function, Function, Function]:
    """The sum of a list, what makes a function of that this rank's part, and what places data."""
    if library == "roundel":
        hvd = importlib.import_module("roundel.jax")
        hvd.init()
        return lambda arrays: hvd.allreduce(arrays, op=hvd.Sum), lambda f: f, jnp.array
    if library == "none":
        importlib.import_module("roundel.jax").init()  # The ranks start together.
        others = sum(range(SIZE)) - SIZE * RANK
        return lambda arrays: [a * SIZE + others for a in arrays], lambda f: f, jnp.array
    if library == "mpi4jax":
        import mpi4jax
        from mpi4py import MPI

        return (
            lambda arrays: [mpi4jax.allreduce(a, MPI.SUM) for a in arrays],
            lambda f: f,
            jnp.array,
        )
    port = os.environ["WORKER_PORTS"].split()[0]
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, SIZE, RANK, coordinator_bind_address=address)
    mesh, rows = jax.sharding.Mesh(jax.devices(), "ranks"), jax.P("ranks")
    return (
        lambda arrays: jax.lax.psum(arrays, "ranks"),
        lambda f: jax.shard_map(f, mesh=mesh, in_specs=rows, out_specs=rows),
        lambda own: jax.make_array_from_process_local_data(jax.NamedSharding(mesh, rows), own),
    )


def in_one(add_up: Function) -> Function:
    def joined(arrays: list[jax.Array]) -> list[jax.Array]:
        [total] = add_up([jnp.concatenate(arrays)])
        return list(jax.lax.split(total, list(map(len, arrays))))

    return joined


def measure(add_up: Function, place: Function, donates: bool) -> float:
    patterns = [(np.arange(n, dtype=np.float32) + i) % 241 for i, n in enumerate(resnet50())]
    compiled = jax.jit(add_up, donate_argnums=(0,) if donates else ())
    arrays = compiled([place(pattern + RANK) for pattern in patterns])
    for array, pattern in zip(arrays, patterns):
        if not np.array_equal(array.addressable_data(0), pattern * SIZE + sum(range(SIZE))):
            raise RuntimeError("wrong result")
    times = []
    for _ in range(WARM_UP + REPEATS):
        begin = time.perf_counter()
        arrays = jax.block_until_ready(compiled(arrays))
        times.append(time.perf_counter() - begin)
    return statistics.median(times[WARM_UP:]) * 1e6


def main(library: str) -> None:
    add_up, per_rank, place = start(library)
    medians = {
        workload: min(measure(per_rank(way), place, donates) for way in (add_up, in_one(add_up)))
        for workload, donates in (("jit", False), ("jit, donated", True))
    }
    if RANK == 0:
        print(json.dumps(medians))


if __name__ == "__main__":
    main(*sys.argv[1:])
