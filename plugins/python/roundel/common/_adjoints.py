"""Horovod's conventions for the gradients of collectives, apart from the arithmetic."""

from roundel.common._ops import Average, Request, Sum


def backward_of(forward: Request) -> Request:
    """The collective that the results' gradients go through.

    Of its results, an allgather's gradient is this rank's rows, and a broadcast's is zero except on
    the root. A reducescatter's gradients are first multiplied by its scales, and under Sum by the
    number of members.
    """
    name = f"{forward.name}.gradient" if forward.name else None
    if forward.kind in ("allreduce", "alltoall"):
        return forward._replace(name=name)
    if forward.kind in ("allgather", "broadcast"):
        return Request("allreduce", name, forward.ranks, Average)
    assert forward.kind == "reducescatter", forward.kind
    if forward.op not in (Average, Sum):
        raise NotImplementedError("reducescatter has a gradient only for Average and Sum")
    return Request("allgather", name, forward.ranks)
