"""The arguments that say how gradients are reduced."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from roundel import _native
from roundel.common._compression import Compressor, Unchanged, require_compressor
from roundel.common._ops import Adasum, Average, Max, Min, Product, Request, Sum
from roundel.common._process_sets import Ranks
from roundel.common._variables import key_of, variables_of

if TYPE_CHECKING:
    from keras import Layer, Variable

GRADIENTS = "roundel.gradients"
WRAPPED_TWICE = "this optimizer has been wrapped by DistributedOptimizer already: use it as it is"


def checked_passes(passes: int) -> int:
    if not isinstance(passes, int) or passes < 1:
        raise ValueError(f"backward_passes_per_step must be an integer from 1 up, not {passes!r}")
    return passes


def _check_reduction(op: int, predivide_factor: float) -> None:
    if op not in (Average, Sum, Adasum, Min, Max, Product):
        raise ValueError(f"{op!r} is not an op: use Average, Sum, Adasum, Min, Max or Product")
    if not 0 < predivide_factor < math.inf:
        raise ValueError(f"gradient_predivide_factor {predivide_factor} is not positive")
    if predivide_factor != 1.0 and op != Average:
        raise ValueError("gradient_predivide_factor needs op=Average")


@dataclasses.dataclass(eq=False)
class Policy:
    """How one tape or optimizer reduces its gradients."""

    ranks: Ranks = ()
    op: int = Average
    predivide_factor: float = 1.0
    compression: Compressor = Unchanged
    sparse_as_dense: bool = False
    scales_local: bool = True
    passes: int = 1
    averages_passes: bool = False
    reduces: bool = True
    """If false, every variable is local: its gradient is not reduced."""
    _local: dict[int, Variable] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        _check_reduction(self.op, self.predivide_factor)
        require_compressor(self.compression)
        checked_passes(self.passes)

    @property
    def accumulation_divisor(self) -> int:
        return self.passes if self.averages_passes else 1

    def request(self, name: str = GRADIENTS) -> Request:
        """Returns the request that allreduces the gradients, without compression."""
        factor = self.predivide_factor
        return Request("allreduce", name, self.ranks, self.op, 1 / factor, factor)

    def includes_this_rank(self) -> bool:
        return not self.ranks or _native.rank() in self.ranks

    def require_fit_for_tables(self, table: str) -> None:
        if self.op not in (Average, Sum) or 0 < len(self.ranks) < _native.size():
            raise ValueError(
                f"table {table!r} is sharded over all ranks, so its gradient takes only op=Average "
                "or Sum, and no process set"
            )

    def keep_local(self, variable: Variable) -> None:
        self._local[key_of(variable)] = variable

    def keep_layers_local(self, layers: Layer | Iterable[Layer] | None) -> None:
        """Marks the variables of these layers as local. The layers must be built."""
        for layer in layers if isinstance(layers, Iterable) else [] if layers is None else [layers]:
            if not hasattr(layer, "trainable_variables"):
                raise ValueError(f"local_layers must hold layers, not {layer!r}")
            if not getattr(layer, "built", True):
                raise ValueError(f"local layer {layer.name!r} has no variables yet: build it first")
            for variable in variables_of(layer):
                self.keep_local(variable)

    def is_local(self, variable: Variable) -> bool:
        return not self.reduces or (bool(self._local) and key_of(variable) in self._local)
