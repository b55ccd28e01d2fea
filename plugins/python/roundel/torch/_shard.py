"""A table's parameters, and how its gradient gets from backward to a step.

PyTorch's tools see only the gradient that a parameter has on this rank. So each table also has a
*gauge*: a small parameter whose gradient has the same norm as the part of the table's gradient that
they cannot see. Clipping by norm and GradScaler thus see the whole norm. The factor by which they
have scaled the gauge's gradient is then applied to the hidden part.
"""

import math
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from roundel import _native
from roundel.common._types import Capsule
from roundel.sparse._shard import Shard, all_shards
from roundel.torch._compat import sparse_values
from roundel.torch._ops.dlpack import from_dlpack, to_dlpack
from roundel.torch._ops.tensors import on_host, overlaps_itself

_GAUGE = (0.96, 0.28)
"""The direction of the gauge's gradient, of length 1. Only scaling keeps the ratio of the two."""
_MARK = "_roundel_shard"


class _Mark:
    """Marks a table's parameters and state_dict entries, and warns if a partial one is pickled."""

    def __init__(self, shard: "TorchShard") -> None:
        self.shard = weakref.ref(shard)
        self._name = shard.name
        self._is_whole = shard.is_external and shard.native.local_size() == shard.rows

    def __reduce__(self) -> tuple[type, tuple[()]]:
        if not self._is_whole:
            warnings.warn(
                f"this does not hold all rows of the sharded table {self._name!r}: save the model "
                "with roundel.torch.sparse.save",
                RuntimeWarning,
                stacklevel=2,
            )
        return set, ()  # It loads as an empty set, a type that torch.load allows.


def is_of_table(tensor: object) -> bool:
    return hasattr(tensor, _MARK)


def shard_of(tensor: object) -> "TorchShard | None":
    mark = getattr(tensor, _MARK, None)
    return mark.shard() if isinstance(mark, _Mark) else None


def is_mirrored(tensor: object) -> bool:
    """Whether all ranks should hold the same values in this tensor."""
    shard = shard_of(tensor)
    return not is_of_table(tensor) or (shard is not None and shard.is_mirrored)


def is_replicated(parameter: Tensor) -> bool:
    """Whether every rank has all of it. A subclass such as DTensor may hold only a shard."""
    is_ordinary = type(parameter).__torch_dispatch__ is Tensor.__torch_dispatch__
    has_values = parameter.layout is torch.strided and not (is_lazy(parameter) or parameter.is_meta)
    return is_ordinary and has_values and is_mirrored(parameter) and not overlaps_itself(parameter)


# A shard may be on a GPU. The rows that a step uses are then copied through host memory.


def read_rows(array: Tensor, positions: Capsule) -> Capsule:
    return on_host(array.index_select(0, from_dlpack(positions).to(array.device)))


def rows_on_device_of(array: Tensor, rows: _native.sparse.Rows) -> tuple[Tensor, Tensor]:
    return from_dlpack(rows.keys).to(array.device), from_dlpack(rows.values).to(array.device)


class TorchShard(Shard):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.gauge = self._parameter(torch.zeros(2, dtype=torch.float32, device="cpu"))
        self.weight = self.gauge
        """The parameter that stands for the table."""
        if self.is_external:
            shape = (self.native.local_size(), self.width)
            rows = torch.empty(shape, dtype=torch.float32, device="cpu")
            self.native.initialize(to_dlpack(rows))
            self.weight = self._parameter(rows)
        self.averages = True
        self.updater: Callable[[], Any] = lambda: None
        """Returns the TableUpdater of the table's optimizer."""
        self._reading: list[float] | None = None
        """The gauge's gradient as backward set it. None once the gradient has been applied."""
        self._is_in_backward = False
        self._gauge_value: list[float] = []
        self._squares = 0.0

    def _parameter(self, values: Tensor) -> nn.Parameter:
        parameter = nn.Parameter(values)
        self.mark(parameter)
        return parameter

    def mark(self, tensor: Tensor) -> None:
        setattr(tensor, _MARK, _Mark(self))

    @property
    def awaits_step(self) -> bool:
        return self._reading is not None and self.weight.grad is not None

    def require_usable(self) -> None:
        weight = self.weight
        if weight.dtype is not torch.float32 or not (weight.is_cpu or weight.is_cuda):
            raise ValueError(
                f"table {self.name!r} must stay float32, on the CPU or a GPU, and not "
                f"{weight.dtype} on {weight.device}"
            )
        if self._reading and not self.is_external and self._gauge_value != weight.tolist():
            raise RuntimeError(
                f"table {self.name!r} has a fused optimizer, which runs only in the step() of a "
                "DistributedOptimizer: wrap the optimizer that has its parameters"
            )

    def gradient_options(self, is_wanted: bool) -> _native.sparse.GradientOptions:
        """Returns how the engine should add the new gradient. Call it once for each lookup."""
        carry = 1.0
        if is_wanted and not self._is_in_backward:
            carry, self._is_in_backward = self.scale(), True
        scale = 1 / _native.size() if self.averages else 1.0
        return _native.sparse.GradientOptions(is_wanted, scale, True, carry)

    def scale(self) -> float:
        """Returns the factor that the program has applied to the gradient, or NaN if unknown."""
        if not self.awaits_step:
            return 0.0
        if self._reading is None or self.gauge.grad is None:  # Another optimizer has the gauge.
            return math.nan
        # A replicated table's gauge is zero, so compare the gradient's own norm.
        if self.is_mirrored and self._squares:
            return math.sqrt(self.squared_norm() / self._squares)
        now = self.gauge.grad.tolist()
        if not all(0 < value < math.inf for value in self._reading):
            return math.nan if any(now) or not any(self._reading) else 0.0
        first, second = (new / old for new, old in zip(now, self._reading, strict=True))
        if abs(first - second) > 1e-3 * abs(first):
            raise ValueError(
                f"the gradient of table {self.name!r} can be scaled, as clip_grad_norm_ does, but "
                "not changed in another way"
            )
        return float(first)

    def forget_gradient(self) -> None:
        self._reading = self.gauge.grad = None
        self._is_in_backward = False

    def set_gauge(self, gradient: Tensor, own_squares: float) -> None:
        self._squares = own_squares
        self.gauge.grad, self._reading = gradient.to(self.gauge.device), gradient.tolist()
        self._gauge_value, self._is_in_backward = self.gauge.tolist(), False

    def read(self, positions: Capsule) -> Capsule:
        return read_rows(self.weight.detach(), positions)

    def add_gradient(self, more: _native.sparse.Rows, carry: float) -> None:
        weight = self.weight
        positions, rows = rows_on_device_of(weight, more)
        gradient = torch.sparse_coo_tensor(
            positions[None], rows, weight.shape, check_invariants=False
        )
        if weight.grad is not None and carry != 0:
            gradient = (weight.grad if carry == 1 else weight.grad * carry) + gradient
            gradient = gradient.coalesce() if gradient.is_sparse else gradient
        weight.grad = gradient

    def squared_norm(self) -> float:
        gradient = self.weight.grad
        if gradient is None:
            return 0.0
        values = sparse_values(gradient) if gradient.is_sparse else gradient
        return float(torch.linalg.vector_norm(values, dtype=torch.float64)) ** 2

    def begin_serving(self) -> None:
        if not self.awaits_step:
            self.weight.grad = None

    def step_alone(self, step: _native.sparse.Step) -> None:
        updater = self.updater()
        if updater is None:
            raise RuntimeError(f"no DistributedOptimizer on this rank has table {self.name!r}")
        if not step.skipped and self.weight.grad is not None:
            self.weight.grad = self.weight.grad * step.scale
            updater.step_alone(self.weight, step.rate)
        self.weight.grad = None
        self.forget_gradient()

    def end_serving(self) -> None:
        if self.weight.grad is not None and self.updater() is None:
            raise RuntimeError(
                f"table {self.name!r} has missed updates while this rank had joined: wrap its "
                "optimizer in DistributedOptimizer"
            )


def table_gradients() -> list[Tensor | None]:
    shards = [shard for shard in all_shards() if isinstance(shard, TorchShard)]
    return [parameter.grad for shard in shards for parameter in (shard.weight, shard.gauge)]


def set_gauges(shards: Sequence[TorchShard]) -> None:
    """Sets the gauges after a backward pass has reached these tables. All ranks must call it."""
    seen = [shard.squared_norm() if shard.is_external else 0.0 for shard in shards]
    totals = _native.sparse.squared_norms(
        [shard.native for shard in shards],
        [squares for shard, squares in zip(shards, seen, strict=True) if shard.is_external],
    )
    norms = [math.sqrt(abs(total - own)) for total, own in zip(totals, seen, strict=True)]
    gradients = torch.tensor(
        [[norm * part for part in _GAUGE] for norm in norms], dtype=torch.float32, device="cpu"
    )
    for shard, gradient, own in zip(shards, gradients, seen, strict=True):
        shard.set_gauge(gradient, own)
