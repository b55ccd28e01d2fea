"""Times a step (lookup, backward, update) over 26 tables. Rank 0 prints microseconds as JSON.

usage, under a launcher:
    embeddings.py roundel|roundel-bf16|horovod|torchrec|torchrec-bags [ROWS [BATCH]]

Ids follow a Zipf law. At the end, a few rows are checked against the update that was due.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import libraries

TABLES, WIDTH, STEPS, WARM_STEPS, RATE = 26, 64, 25, 5, 1.0
NAMES = [f"t{number}" for number in range(TABLES)]


class Contender(NamedTuple):
    prepare: Callable[[list[Tensor]], object]
    """Brings ids into the library's form, which is not timed."""
    look_up: Callable[[Any], list[Tensor]]
    optimizer: torch.optim.Optimizer
    average: Callable[[Tensor], Tensor]


def with_horovod_api(library: str, rows: int) -> Contender:
    hvd = libraries.start_horovod_api(library.removesuffix("-bf16"))
    model: nn.Module
    if library == "horovod":  # Each rank has all rows, and gathers all gradients.
        model = nn.ModuleDict({name: nn.Embedding(rows, WIDTH, sparse=True) for name in NAMES})
    else:
        from roundel.torch import sparse

        options: dict[str, Any] = {"placement": "rows", "optimizer": sparse.SGD(RATE)}
        options["dtype"] = torch.bfloat16 if library.endswith("-bf16") else torch.float32
        tables = {name: sparse.ShardedEmbedding(rows, WIDTH, **options) for name in NAMES}
        model = sparse.ShardedEmbeddingCollection(tables)

    def look_up(ids: dict[str, Tensor]) -> list[Tensor]:
        if library == "horovod":
            return [model[name](ids[name]) for name in NAMES]
        return list(model(ids).values())

    optimizer = torch.optim.SGD(model.parameters(), RATE)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    return Contender(lambda ids: dict(zip(NAMES, ids)), look_up, optimizer, hvd.allreduce)


def with_torchrec(as_bags: bool, rows: int) -> Contender:
    """Bags of one id give the same rows by another path. Its own planner places the tables."""
    import torch.distributed as dist
    import torchrec
    from torch.distributed.optim import _apply_optimizer_in_backward

    libraries.start_group("gloo")
    config = torchrec.EmbeddingBagConfig if as_bags else torchrec.EmbeddingConfig
    kind = torchrec.EmbeddingBagCollection if as_bags else torchrec.EmbeddingCollection
    configs = [config(rows, WIDTH, name, feature_names=[name]) for name in NAMES]
    tables = kind(tables=configs, device=torch.device("meta"))
    _apply_optimizer_in_backward(torch.optim.SGD, tables.parameters(), {"lr": RATE})
    model = torchrec.distributed.DistributedModelParallel(tables, device=torch.device("cpu"))

    def prepare(ids: list[Tensor]) -> object:
        lengths = torch.ones(TABLES * len(ids[0]), dtype=torch.int32)
        return torchrec.KeyedJaggedTensor.from_lengths_sync(NAMES, torch.cat(ids), lengths)

    def look_up(ids: object) -> list[Tensor]:
        found = model(ids).wait()
        return [found.values()] if as_bags else [found[name].values() for name in NAMES]

    def average(tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor)
        return tensor / libraries.SIZE

    return Contender(prepare, look_up, model.fused_optimizer, average)


def time_copy(tensors: list[Tensor]) -> float:
    """One copy of as many bytes as a lookup gives, for scale."""
    targets, seconds = [tensor.clone() for tensor in tensors], []
    for _ in range(STEPS):
        start = time.perf_counter()
        for target, tensor in zip(targets, tensors):
            target.copy_(tensor)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def main(library: str, rows: int = 200_000, batch: int = 4096) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if library.startswith("torchrec"):
        prepare, look_up, optimizer, average = with_torchrec(library == "torchrec-bags", rows)
    else:
        prepare, look_up, optimizer, average = with_horovod_api(library, rows)
    probe, hits = torch.arange(1, 9), torch.zeros(8)

    def probed_rows() -> Tensor:
        with torch.no_grad():
            return look_up(prepare([probe] * TABLES))[0][:, :WIDTH].clone()

    before, random = probed_rows(), np.random.default_rng(libraries.RANK)
    shapes = [(batch, TABLES * WIDTH)] if library == "torchrec-bags" else [(batch, WIDTH)] * TABLES
    upstream = [torch.full(shape, 1 / batch) for shape in shapes]
    times = []
    for _ in range(STEPS):
        ids = [torch.from_numpy(random.zipf(1.1, batch) % rows) for _ in NAMES]
        hits += (ids[0][:, None] == probe).sum(0)
        prepared = prepare(ids)
        average(torch.zeros(1))
        start = time.perf_counter()
        optimizer.zero_grad()
        found = look_up(prepared)
        looked_up = time.perf_counter()
        torch.autograd.backward(found, upstream)
        sent = time.perf_counter()
        optimizer.step()
        end = time.perf_counter()
        times.append([end - start, looked_up - start, sent - looked_up, end - sent])

    expected = average(hits)[:, None].expand(-1, WIDTH) * RATE / batch
    errors, tolerance = before - probed_rows() - expected, 5e-3
    if library.endswith("-bf16"):  # Each value is rounded at random, so check the rows' means.
        errors, tolerance = errors.mean(1), 2.5e-2
    torch.testing.assert_close(errors, torch.zeros_like(errors), rtol=0, atol=tolerance)
    medians = [*map(statistics.median, zip(*times[WARM_STEPS:])), time_copy(upstream)]
    if libraries.RANK == 0:
        names = ["step", "lookup", "backward", "update", "copy"]
        print(json.dumps({name: seconds * 1e6 for name, seconds in zip(names, medians)}))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
