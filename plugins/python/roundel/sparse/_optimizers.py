"""Fused optimizers, which the engine runs on a table's rows when the program's optimizer steps."""

import dataclasses

from roundel import _native
from roundel.common._types import Function

Rate = float | Function | None
"""A number; a function of how many steps the table has taken; or None, for the rate that the
program's optimizer has at that step."""


@dataclasses.dataclass
class FusedOptimizer:
    lr: Rate = None

    def _fields(self) -> tuple[str, float, float, float, float]:
        """Returns the method's name, epsilon, the initial accumulator and the two betas."""
        raise NotImplementedError


@dataclasses.dataclass
class SGD(FusedOptimizer):
    """Plain SGD, run in the engine.

    Args:
        lr: The learning rate: a number, a function of the table's step count, or None to follow the
            program's optimizer.
    """

    def _fields(self) -> tuple[str, float, float, float, float]:
        return "sgd", 0, 0, 0, 0


@dataclasses.dataclass
class Adagrad(FusedOptimizer):
    """Adagrad as in `torch.optim.Adagrad`, run in the engine.

    Args:
        lr: The learning rate, as for `SGD`.
        initial_accumulator_value: The value at which the sums of squares start.
        eps: Added to the denominator.
    """

    _: dataclasses.KW_ONLY
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10

    def _fields(self) -> tuple[str, float, float, float, float]:
        return "adagrad", self.eps, self.initial_accumulator_value, 0, 0


@dataclasses.dataclass
class RowwiseAdagrad(Adagrad):
    """Adagrad with one accumulator for each row: the sum of the means of its squared gradients.

    Args:
        lr: The learning rate, as for `SGD`.
        initial_accumulator_value: The value at which the accumulators start.
        eps: Added to the denominator.
    """

    def _fields(self) -> tuple[str, float, float, float, float]:
        return "rowwise_adagrad", *super()._fields()[1:]


@dataclasses.dataclass
class Adam(FusedOptimizer):
    """Adam as in `torch.optim.SparseAdam`: a row's moments change only when it has a gradient.

    Args:
        lr: The learning rate, as for `SGD`.
        betas: The decay rates of the two moments.
        eps: Added to the denominator.
    """

    _: dataclasses.KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def _fields(self) -> tuple[str, float, float, float, float]:
        return "adam", self.eps, 0, *self.betas


def native_optimizer(given: FusedOptimizer | None) -> _native.sparse.Optimizer:
    if not isinstance(given, FusedOptimizer | None):
        raise TypeError(
            f"optimizer must be sparse.SGD(), Adagrad(), RowwiseAdagrad() or Adam(), not {given!r}"
        )
    method, *numbers = ("none", 0, 0, 0, 0) if given is None else given._fields()
    return _native.sparse.Optimizer(_native.sparse.Method[method], *numbers)
