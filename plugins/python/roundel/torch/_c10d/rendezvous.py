"""Lets the ranks find each other through PyTorch's store, when no MPI launcher has started them."""

from __future__ import annotations

import os
import socket

import torch.distributed as dist

from roundel import _native
from roundel.torch._compat import default_store, has_old_store_protocol, spawn_index

_KEY = "roundel/address"


def _is_torchruns(store: dist.TCPStore, rank: int, size: int) -> bool:
    names = "TORCHELASTIC_USE_AGENT_STORE", "MASTER_PORT", "RANK", "WORLD_SIZE"
    return list(map(os.environ.get, names)) == ["True", str(store.port), str(rank), str(size)]


def through_store(store: dist.Store, rank: int, size: int) -> _native.Rendezvous | None:
    """Returns None for torchrun's store, which the engine connects to by itself.

    Any other store shuts down before MPI does, so it is used only to share the address of Roundel's
    own store.
    """
    inner = store
    while isinstance(inner, dist.PrefixStore):
        inner = inner.underlying_store
    host = socket.gethostname()
    if isinstance(inner, dist.TCPStore):
        if _is_torchruns(inner, rank, size) and not has_old_store_protocol():
            return None
        host = inner.host

    def read() -> str:
        # Unlike `get`, this does not wait for the key. PyTorch 2.1 has no `check`.
        return bytes(store.compare_set(_KEY, "", "")).decode()

    return _native.Rendezvous(rank, size, host, lambda address: store.set(_KEY, address), read)


def _has_place() -> bool:
    size = os.environ.get("WORLD_SIZE")
    if size == "1":  # If a launcher has set it, it describes the parent and not this process.
        return "TORCHELASTIC_RUN_ID" not in os.environ
    return size is not None and "RANK" in os.environ


def find() -> _native.Rendezvous | None:
    if dist.is_available() and dist.is_initialized() and dist.get_backend() != "fake":
        return through_store(default_store(), dist.get_rank(), dist.get_world_size())
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and has_old_store_protocol():
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        return through_store(store, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    if spawn_index() and not _has_place():
        raise ValueError(
            "torch.multiprocessing.spawn has started several processes, and each would train "
            "alone. Before init(), set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, or call "
            "init_process_group. If they are meant to train apart, set WORLD_SIZE=1 and use no "
            "launcher"
        )
    return None
