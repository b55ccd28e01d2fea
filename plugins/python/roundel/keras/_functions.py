"""The collectives, with the arguments that `horovod.keras` has."""

from roundel.common._compression import Compressor, Unchanged
from roundel.common._keras._types import Tensor, Value
from roundel.common._ops import Average, choose_op
from roundel.keras._backends.active import backend


def allreduce(
    value: Value,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: Compressor = Unchanged,
) -> Tensor:
    """The default op is Average."""
    total = backend.adapter.allreduce(
        backend.to_tensor(value), name=name, op=choose_op(average, op), compression=compression,
        prescale_factor=prescale_factor, postscale_factor=postscale_factor,
    )  # fmt: skip
    return backend.evaluate(total)


def allgather(value: Value, name: str | None = None) -> Tensor:
    return backend.evaluate(backend.adapter.allgather(backend.to_tensor(value), name=name))


def broadcast(value: Value, root_rank: int, name: str | None = None) -> Tensor:
    copy = backend.adapter.broadcast(backend.to_tensor(value), root_rank, name=name)
    return backend.evaluate(copy)


def reducescatter(value: Value, name: str | None = None, op: int = Average) -> Tensor:
    share = backend.adapter.reducescatter(backend.to_tensor(value), name=name, op=op)
    return backend.evaluate(share)


def broadcast_global_variables(root_rank: int) -> None:
    """Only Keras 2 in a v1 graph has any."""
    backend.evaluate(backend.adapter.broadcast_global_variables(root_rank))
