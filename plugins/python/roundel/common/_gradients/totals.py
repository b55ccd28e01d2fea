"""Tells whether a gradient of unknown origin may be a total, which a Sum would count twice."""

from collections.abc import Collection

REMEDY = (
    "Use op=Average, or reduce the gradients yourself for an optimizer that is not wrapped. If the "
    "allreduce was of metrics, reduce those one number at a time"
)


def may_be_total(size: float, largest: float, reduced: Collection[float]) -> bool:
    """Decides by sizes, in elements. Single numbers do not count, since most are metrics.

    Args:
        size: The gradient's.
        largest: That of the optimizer's largest gradient. A tensor as large may hold several.
        reduced: Those of the tensors that the program has reduced itself.
    """
    return (size > 1 and size in reduced) or 1 < largest <= max(reduced, default=0)
