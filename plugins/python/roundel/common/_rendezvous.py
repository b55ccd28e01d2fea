"""Ways to reach the other ranks that only Python knows. The engine reads the variables itself."""

import functools
import sys
from collections.abc import Callable

from roundel import _native


def _from_ray_train() -> _native.Rendezvous | None:
    """Only Ray's TorchTrainer sets torchrun's variables, so the others need this."""
    if "ray.train" not in sys.modules:
        return None
    import ray.train
    import ray.util

    try:
        context = ray.train.get_context()
        rank, size = context.get_world_rank(), context.get_world_size()
    except (RuntimeError, DeprecationWarning):
        # This process is not a Ray Train worker. Under Ray Tune, the error is the warning.
        return None
    if size is None or size == 1:
        return None

    @functools.cache
    def broadcast(address: str = "") -> str:
        from ray.train.collective import broadcast_from_rank_zero

        return str(broadcast_from_rank_zero(address))

    def publish(address: str) -> None:
        broadcast(address)

    return _native.Rendezvous(rank, size, ray.util.get_node_ip_address(), publish, broadcast)


sources: list[Callable[[], _native.Rendezvous | None]] = [_from_ray_train]
"""Each adapter appends its own source. Later ones are asked first."""


def find_rendezvous() -> _native.Rendezvous | None:
    return next(filter(None, (source() for source in reversed(sources))), None)
