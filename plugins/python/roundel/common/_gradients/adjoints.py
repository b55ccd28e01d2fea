"""The gradients of collectives, in any framework.

They are the gradients of the sum of all ranks' losses. An optimizer that averages them thus gets
what one process would get from the mean loss over the whole batch.
"""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from roundel.common._ops import Adasum, Average, Max, Min, Product, Request, Sum

Array = TypeVar("Array", bound="Arithmetic")
"""A framework's tensor."""


class Arithmetic(Protocol):
    """The operators that this module applies to tensors."""

    def __add__(self: Array, other: Array, /) -> Array: ...

    def __mul__(self: Array, other: Array | float, /) -> Array: ...

    def __truediv__(self: Array, other: Array | float, /) -> Array: ...


class Backward(Protocol[Array]):
    """The operations that an adapter provides for the backward pass of one call."""

    def run(self, request: Request, arrays: Sequence[Array]) -> list[Array]:
        """Runs an allreduce, or a collective whose results have the forward inputs' shapes."""

    def own_rows(self, request: Request, arrays: Sequence[Array]) -> list[Array]:
        """Allreduces, and returns the rows that this rank gave to the forward allgather."""

    def keep_on_root(self, array: Array, root: int) -> Array:
        """Returns the array on the root, and zeros on the other ranks."""

    def member_count(self, like: Array) -> Array | int: ...

    def equal(self, array: Array, other: Array | int) -> Array:
        """Compares element by element, and returns ones and zeros in the array's dtype."""


def needs_inputs(forward: Request) -> bool:
    """Whether the gradient depends on the inputs, so that `weigh` must follow `pull_back`."""
    return forward.op in (Min, Max, Product)


def _sum_for(forward: Request) -> Request:
    return Request("allreduce", forward.name and f"{forward.name}.gradient", forward.ranks, Sum)


def pull_back(
    backward: Backward[Array], forward: Request, gradients: Sequence[Array]
) -> list[Array]:
    """Turns the gradients of a call's results into those of its inputs."""
    if forward.op == Adasum:
        raise NotImplementedError("op=Adasum has no gradient: detach its input, or use Average")
    total = _sum_for(forward)
    if forward.kind == "allgather":
        return backward.own_rows(total, gradients)
    if forward.kind == "broadcast":
        return [backward.keep_on_root(g, forward.root) for g in backward.run(total, gradients)]
    if forward.kind != "reducescatter":
        op = Sum if needs_inputs(forward) else forward.op
        return backward.run(forward._replace(name=total.name, op=op), gradients)
    # Each row of the result is on one rank, so gathering adds them up.
    sums = backward.run(total._replace(kind="allgather"), gradients)
    sums = [g * (forward.prescale * forward.postscale) for g in sums]
    return [g / backward.member_count(g) for g in sums] if forward.op == Average else sums


def weigh(
    backward: Backward[Array], forward: Request, gradients: Sequence[Array], inputs: Sequence[Array]
) -> list[Array]:
    """Multiplies the gradients by the derivative of a Min, Max or Product at this rank's inputs."""
    slopes = _product_slopes if forward.op == Product else _extreme_slopes
    request = _sum_for(forward)._replace(op=forward.op)
    own = slopes(backward, request, [array * forward.prescale for array in inputs])
    return [gradient * slope for gradient, slope in zip(gradients, own, strict=True)]


def _extreme_slopes(
    backward: Backward[Array], request: Request, inputs: list[Array]
) -> list[Array]:
    """Ranks that tie share the gradient equally, as in the frameworks' own reductions."""
    wins = list(map(backward.equal, inputs, backward.run(request, inputs)))
    winners = backward.run(request._replace(op=Sum), wins)
    return [own / count for own, count in zip(wins, winners, strict=True)]


def _product_slopes(
    backward: Backward[Array], request: Request, inputs: list[Array]
) -> list[Array]:
    """Returns the product of the other ranks' inputs, without dividing by zero."""
    zeros = [backward.equal(array, 0) for array in inputs]
    factors = [array + zero for array, zero in zip(inputs, zeros, strict=True)]
    products, counts = backward.run(request, factors), backward.run(request._replace(op=Sum), zeros)
    return [
        backward.equal(count, zero) * product / factor
        for zero, factor, product, count in zip(zeros, factors, products, counts, strict=True)
    ]
