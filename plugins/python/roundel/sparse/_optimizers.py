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

    @property
    def learning_rate(self) -> Rate:
        """Keras's name for `lr`."""
        return self.lr

    @learning_rate.setter
    def learning_rate(self, rate: Rate) -> None:
        self.lr = rate

    def _fields(self) -> tuple[str, dict[str, float]]:
        """Returns the method's name, and the fields of the native optimizer."""
        raise NotImplementedError


@dataclasses.dataclass
class SGD(FusedOptimizer):
    """SGD, run in the engine. A row's momentum acts only in the steps that give it a gradient.

    Args:
        lr: The learning rate: a number, a function of the table's step count, or None to follow the
            program's optimizer.
        momentum: How much of a row's last update is added to its next, as in Keras.
        nesterov: Whether to use Nesterov's momentum.
    """

    _: dataclasses.KW_ONLY
    momentum: float = 0.0
    nesterov: bool = False

    def _fields(self) -> tuple[str, dict[str, float]]:
        if not self.momentum:
            return "sgd", {}
        return "nesterov" if self.nesterov else "momentum", {"beta1": self.momentum}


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

    def _fields(self) -> tuple[str, dict[str, float]]:
        return "adagrad", {
            "epsilon": self.eps,
            "initial_accumulator": self.initial_accumulator_value,
        }


@dataclasses.dataclass
class RowwiseAdagrad(Adagrad):
    """Adagrad with one accumulator for each row: the sum of the means of its squared gradients.

    Args:
        lr: The learning rate, as for `SGD`.
        initial_accumulator_value: The value at which the accumulators start.
        eps: Added to the denominator.
    """

    def _fields(self) -> tuple[str, dict[str, float]]:
        return "rowwise_adagrad", super()._fields()[1]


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

    def _fields(self) -> tuple[str, dict[str, float]]:
        return "adam", {"epsilon": self.eps, "beta1": self.betas[0], "beta2": self.betas[1]}


@dataclasses.dataclass
class AdamW(Adam):
    """`Adam` with decoupled weight decay. A row decays only in the steps that give it a gradient.

    Args:
        lr: The learning rate, as for `SGD`.
        betas: The decay rates of the two moments.
        eps: Added to the denominator.
        weight_decay: A step first multiplies the row by `1 - lr * weight_decay`.
    """

    _: dataclasses.KW_ONLY
    weight_decay: float = 0.01

    def _fields(self) -> tuple[str, dict[str, float]]:
        return "adam", {**super()._fields()[1], "weight_decay": self.weight_decay}


@dataclasses.dataclass
class Adamax(Adam):
    """Adamax as in `keras.optimizers.Adamax`, for the rows that have a gradient.

    Args:
        lr: The learning rate, as for `SGD`.
        betas: The decay rates of the first moment and of the largest gradient.
        eps: Added to the denominator.
    """

    def _fields(self) -> tuple[str, dict[str, float]]:
        return "adamax", super()._fields()[1]


@dataclasses.dataclass
class Adadelta(FusedOptimizer):
    """Adadelta as in `torch.optim.Adadelta`, for the rows that have a gradient.

    Args:
        lr: The learning rate, as for `SGD`.
        rho: The decay rate of the two running means.
        eps: Added to both means, under their roots.
    """

    _: dataclasses.KW_ONLY
    rho: float = 0.9
    eps: float = 1e-6

    def _fields(self) -> tuple[str, dict[str, float]]:
        return "adadelta", {"epsilon": self.eps, "beta2": self.rho}


@dataclasses.dataclass
class Ftrl(FusedOptimizer):
    """FTRL-Proximal as in `keras.optimizers.Ftrl`, for the rows that have a gradient.

    Args:
        lr: The learning rate, as for `SGD`. A step with a rate of 0 changes nothing.
        initial_accumulator_value: The value at which the sums of squares start.
        l1: The strength of the L1 penalty, which sets small values to exactly zero.
        l2: The strength of the L2 penalty.
        l2_shrinkage: That of an L2 penalty which is added to the gradient.
        beta: Added to the root of the sum of squares.
    """

    _: dataclasses.KW_ONLY
    initial_accumulator_value: float = 0.1
    l1: float = 0.0
    l2: float = 0.0
    l2_shrinkage: float = 0.0
    beta: float = 0.0

    def _fields(self) -> tuple[str, dict[str, float]]:
        penalties = {name: getattr(self, name) for name in ("l1", "l2", "l2_shrinkage", "beta")}
        return "ftrl", {"initial_accumulator": self.initial_accumulator_value, **penalties}


def are_alike(first: FusedOptimizer, second: FusedOptimizer) -> bool:
    """Whether they differ in nothing but their rates."""
    return first._fields() == second._fields()


def native_optimizer(given: FusedOptimizer | None) -> _native.sparse.Optimizer:
    if not isinstance(given, FusedOptimizer | None):
        raise TypeError(f"optimizer must be a fused one, such as sparse.Adagrad(), not {given!r}")
    method, fields = ("none", {}) if given is None else given._fields()
    optimizer = _native.sparse.Optimizer()
    for name, value in {"kind": _native.sparse.Method[method], **fields}.items():
        setattr(optimizer, name, value)
    return optimizer
