"""Exchanges the keys, rows and gradients of tables on a GPU, and does the owners' part.

The engine's command for these tables carries no ids. It makes the ranks agree, and tells those that
have joined to take part. A *header* with the counts then travels on the host, and the data through
NCCL. Tables of one width form a *group*, whose data travel together.

A *key* is a table's place in its group times `KEYS_PER_TABLE`, plus a row's position in the shard.
"""

import contextlib
import json
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from roundel import _native
from roundel.common._ops import AS_BFLOAT16, AS_FLOAT16, UNCOMPRESSED, Request, synchronize_all
from roundel.common.exceptions import HorovodInternalError
from roundel.torch._ops.submit import start, start_into

KEYS_PER_TABLE = 1 << 40

# Operations whose names begin with "roundel.sparse." wait for the ranks that have joined. A rank
# whose tables are on the host sends floats under the header's name, so it gets an error too.
_HEADER, _KEYS, _VALUES = (f"roundel.sparse.{name}" for name in ("rows", "keys", "values"))
_WIRE = {UNCOMPRESSED: torch.float32, AS_FLOAT16: torch.float16, AS_BFLOAT16: torch.bfloat16}
_REMEDY = "Move each table to the GPU on all ranks, or on none"

Weights = Mapping[int, Tensor]
"""This rank's shards on the GPU, by the engine's id of the table."""


class Outgoing(NamedTuple):
    """What a rank sends for one group."""

    tables: list[int]
    counts: list[list[int]]
    """For each rank, how many keys of each table."""
    keys: Tensor
    """Ordered by rank and then by table, as `counts` is. Each rank's keys ascend."""
    gradients: Tensor | None = None


class Gradient(NamedTuple):
    """What has arrived for one shard."""

    values: Tensor
    carry: float
    """The factor for the gradient that earlier passes have left."""


class _Header(NamedTuple):
    on_gpu: list[int]
    groups: list[list[int]]
    """Empty if the sender has joined."""
    counts: list[list[int]]
    """For each group, how many keys of each table the receiver gets."""
    compression: int
    carries: list[tuple[int, float]]
    """The tables whose gradient is wanted, each with `Gradient.carry`, or NaN if unknown."""


class _GroupState(NamedTuple):
    sent: Outgoing
    counts: list[list[int]]
    """For each rank, how many keys of each table come from it."""


def some_have_joined() -> bool:
    """Whether any rank has joined. All ranks that have not must call it."""
    return len(_native.exchange(b"", "roundel.tables.active", None)) < _native.size()


@contextlib.contextmanager
def explaining_devices(names: Iterable[str]) -> Iterator[None]:
    """Rewords the engine's error for ranks that disagree on which tables are on a GPU.

    In that case one rank's header is paired with the rows that another sends from the host.
    """
    try:
        yield
    except HorovodInternalError as error:
        if not str(error).startswith(f"Mismatched alltoall '{_HEADER}'"):
            raise
        raise HorovodInternalError(
            f"Mismatched devices: rank {_native.rank()} and another differ in which of the tables "
            f"{list(names)} are on a GPU. {_REMEDY}"
        ) from None


def _exchange_headers(headers: Sequence[_Header]) -> list[_Header]:
    lines = [json.dumps(header).encode() + b"\n" for header in headers]
    packed = torch.frombuffer(bytearray(b"".join(lines)), dtype=torch.uint8)
    handle = start(Request("alltoall", _HEADER, ()), [packed], list, list(map(len, lines)))
    arrived = bytes(_native.synchronize(handle)[0].tolist())
    return [_Header(*json.loads(line)) for line in arrived.splitlines()]


def _require_same_devices(headers: Sequence[_Header]) -> None:
    used = {table for header in headers for group in header.groups for table in group}
    for rank, header in enumerate(headers):
        if not used.issubset(header.on_gpu):
            raise HorovodInternalError(
                f"Mismatched devices: rank {rank} has a table on the host that other ranks have "
                f"on a GPU. {_REMEDY}"
            )


def _nothing_for(tables: list[int], weights: Weights) -> Outgoing:
    like, counts = weights[tables[0]], [[0] * len(tables)] * _native.size()
    keys = like.new_empty(0, dtype=torch.int64)
    return Outgoing(tables, counts, keys, like.new_empty(0, like.shape[1]))


def _begin(
    weights: Weights,
    outgoing: Sequence[Outgoing],
    compression: int = UNCOMPRESSED,
    carries: Sequence[tuple[int, float]] = (),
) -> tuple[list[_Header], list[_GroupState]]:
    """Returns the headers of the ranks that have not joined, and the groups to exchange."""
    tables = [sent.tables for sent in outgoing]
    headers = _exchange_headers(
        [
            _Header(
                list(weights), tables, [sent.counts[rank] for sent in outgoing], compression,
                list(carries),
            )
            for rank in range(_native.size())
        ]
    )  # fmt: skip
    _require_same_devices(headers)
    active = [header for header in headers if header.groups]
    outgoing = outgoing or [_nothing_for(group, weights) for group in active[0].groups]
    return active, [
        _GroupState(
            sent, [h.counts[index] if h.groups else [0] * len(sent.tables) for h in headers]
        )
        for index, sent in enumerate(outgoing)
    ]


def _start_alltoall(
    name: str, tensor: Tensor, sent: list[list[int]], received: list[list[int]]
) -> int:
    output = tensor.new_empty(sum(map(sum, received)), *tensor.shape[1:])
    request, splits = Request("alltoall", name, ()), list(map(sum, sent))
    return start_into(request, [tensor], [output], operator.itemgetter(0), splits)


def _by_table(values: Tensor, counts: list[list[int]]) -> tuple[Tensor, ...]:
    """Splits values that are in the order of their keys."""
    return values.split_with_sizes(list(map(sum, zip(*counts, strict=True))))


def exchange_rows(
    weights: Weights, outgoing: Sequence[Outgoing] = (), compression: int = UNCOMPRESSED
) -> tuple[list[int], list[Tensor]]:
    """Answers all ranks' keys. A rank that has joined sends none.

    Returns:
        The tables that took part, and for each group the rows of this rank's keys.
    """
    headers, groups = _begin(weights, outgoing, compression)
    results = []
    for sent, counts in groups:
        keys = _native.synchronize(_start_alltoall(_KEYS, sent.keys, sent.counts, counts))
        keys, order = keys.sort()
        wanted = zip(sent.tables, _by_table(keys % KEYS_PER_TABLE, counts), strict=True)
        rows = torch.cat([weights[table].index_select(0, positions) for table, positions in wanted])
        rows = rows.to(_WIRE[headers[0].compression])
        rows = torch.empty_like(rows).index_copy_(0, order, rows)
        rows = _native.synchronize(_start_alltoall(_VALUES, rows, counts, sent.counts))
        results.append(rows.float())
    return [table for sent, _ in groups for table in sent.tables], results


def merge(keys: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Sorts the keys, and puts the sum of each key's rows into one of them. The others become zero.

    Dropping those would need their number on the host. Each sum is in the given order, so that
    replicas get the same bits.
    """
    if not len(keys):
        return keys, rows
    keys, order = keys.sort(stable=True)
    return keys, functional.embedding_bag(order, rows, torch.searchsorted(keys, keys), mode="sum")


def as_sparse(positions: Tensor, rows: Tensor, like: Tensor, is_coalesced: bool = False) -> Tensor:
    return torch.sparse_coo_tensor(
        positions[None], rows, like.shape, check_invariants=False, is_coalesced=is_coalesced
    )


def exchange_gradients(
    weights: Weights, outgoing: Sequence[Outgoing] = (), carries: Sequence[tuple[int, float]] = ()
) -> dict[int, Gradient]:
    """Sends gradients to the rows' owners. A rank that has joined sends none.

    Returns:
        The gradient of this rank's shard of each table that the ranks have given a carry for.
    """
    headers, groups = _begin(weights, outgoing, carries=carries)
    known = {table: c for header in headers for table, c in header.carries if not math.isnan(c)}
    sums = {}
    for sent, counts in groups:
        assert sent.gradients is not None
        keys, rows = synchronize_all(
            [
                _start_alltoall(_KEYS, sent.keys, sent.counts, counts),
                _start_alltoall(_VALUES, sent.gradients, sent.counts, counts),
            ]
        )
        if sum(map(any, counts)) > 1:
            keys, rows = merge(keys, rows)
        parts = _by_table(keys % KEYS_PER_TABLE, counts), _by_table(rows, counts)
        for table, positions, values, *by_rank in zip(sent.tables, *parts, *counts, strict=True):
            has_one_sender = max(by_rank) == sum(by_rank)
            sums[table] = as_sparse(positions, values, weights[table], has_one_sender)
    return {table: Gradient(sums[table], known.get(table, 1.0)) for table, _ in headers[0].carries}
