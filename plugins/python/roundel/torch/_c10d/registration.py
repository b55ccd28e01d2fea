"""Makes `torch.distributed.init_process_group("roundel")` work."""

import functools
import os
import socket
import tempfile
from collections.abc import Iterator
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qs, urlparse

import torch
import torch.distributed as dist
from _roundel_autoload import name_backend

from roundel import _native
from roundel.common._lifecycle import (
    init,
    is_initialized,
    local_rank,
    local_size,
    rank,
    size,
    start,
)
from roundel.common._objects import broadcast_object
from roundel.torch._c10d.rendezvous import through_store
from roundel.torch._compat import rendezvous_handlers


@functools.cache
def register() -> None:
    if not dist.is_available():
        return
    name_backend()
    from_environment = rendezvous_handlers()["env"]

    def rendezvous(url: str, **options: Any) -> object:
        query = parse_qs(urlparse(url).query)
        given = _given(query, "rank", "RANK"), _given(query, "world_size", "SIZE")
        needed = ["MASTER_ADDR", "MASTER_PORT"]
        needed += [key.upper() for key in ("rank", "world_size") if key not in query]
        if all(map(os.environ.get, needed)) and not _is_roundelruns_group(*given):
            return from_environment(url, **options)
        return _rendezvous(*given, **options)

    rendezvous_handlers()["env"] = rendezvous


def _given(query: dict[str, list[str]], key: str, roundelruns: str) -> int:
    """Returns the rank or the size that the program or torchrun has chosen, or -1."""
    if key in query:
        return int(query[key][0])
    value = os.environ.get(key.upper())
    is_default = _is_under_roundelrun() and value == os.environ.get(f"ROUNDEL_{roundelruns}")
    return -1 if is_default else int(value or -1)


def _is_under_roundelrun() -> bool:
    return os.environ.get("TORCHELASTIC_RUN_ID", "").startswith(_native.RUN_ID_PREFIX)


def _is_roundelruns_group(given_rank: int, given_size: int) -> bool:
    """Whether roundelrun launched this job, and the given rank and size match it or are unset.

    Such a group uses Roundel's store, which opens no port in a job on one host, and can be created
    again.
    """
    if not _is_under_roundelrun():
        return False
    launched = int(os.environ["ROUNDEL_RANK"]), int(os.environ["ROUNDEL_SIZE"])
    own_rank, own_size = (rank(), size()) if is_initialized() else launched
    return given_rank in (-1, own_rank) and given_size in (-1, own_size)


def _require_place(given_rank: int, given_size: int) -> None:
    if given_rank not in (-1, rank()) or given_size not in (-1, size()):
        raise ValueError(
            f"init_process_group takes this process for rank {given_rank} of {given_size}, but to "
            f"Roundel it is rank {rank()} of {size()}: give the rank and size that the launcher "
            "has set, or call init() after init_process_group"
        )


def _rendezvous(
    given_rank: int, given_size: int, timeout: timedelta = timedelta(minutes=30), **_: object
) -> Iterator[tuple[dist.Store, int, int]]:
    """Creates a store. The engine needs none, but groups on other back ends do."""
    init()
    _require_place(given_rank, given_size)
    store: dist.Store | None = None
    place: Any = None
    if rank() == 0 and local_size() == size():
        descriptor, place = tempfile.mkstemp(prefix="roundel-store-")  # The store removes it.
        os.close(descriptor)
    elif rank() == 0:
        store = dist.TCPStore(
            socket.gethostname(), 0, size(), True, timeout, wait_for_workers=False
        )
        place = (store.host, store.port)
    place = broadcast_object(place, 0, "roundel.store")
    if isinstance(place, str):
        store = dist.FileStore(place, size())
    elif store is None:
        store = dist.TCPStore(place[0], place[1], size(), False, timeout)
    os.environ.setdefault("LOCAL_RANK", str(local_rank()))
    os.environ.setdefault("LOCAL_WORLD_SIZE", str(local_size()))
    yield store, rank(), size()


def create_group(options: Any, _backend_options: object) -> dist.ProcessGroup:
    from roundel.torch._c10d.messages import open_mailboxes
    from roundel.torch._c10d.process_group import ProcessGroupRoundel
    from roundel.torch._c10d.unsorted_group import UnsortedGroup

    if options.global_ranks_in_group:
        init()
    else:
        start(lambda: through_store(options.store, options.group_rank, options.group_size))
        _require_place(options.group_rank, options.group_size)
        if size() > 1 and torch.cuda.device_count() == 0:
            # Without it, accelerate and Hugging Face's Trainer would train each rank alone.
            os.environ.setdefault("ACCELERATE_USE_CPU", "true")
    ranks = list(options.global_ranks_in_group or range(size()))
    open_mailboxes(options.group_id, tuple(sorted(ranks)))
    kind = ProcessGroupRoundel if ranks == sorted(ranks) else UnsortedGroup
    return kind(ranks, options.group_id, options.timeout)
