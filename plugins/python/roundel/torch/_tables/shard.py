"""A table's parameters, and how its gradient gets from backward to a step.

PyTorch's tools see only the gradient that a parameter has on this rank. So each table also has a
*gauge*: a small parameter whose gradient has the same norm as the part of the table's gradient that
they cannot see. Clipping by norm and GradScaler thus see the whole norm. The factor by which they
have scaled the gauge's gradient is then applied to the hidden part.

The gradient of a sharded unfused table counts as hidden altogether. It is a ShardTensor, which
gives the gauge's norm as its own, while the gauge's gradient then gives zero.
"""

import math
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from roundel import _native
from roundel.common._ops import Request
from roundel.common._types import Capsule
from roundel.sparse._shard import Shard, all_shards
from roundel.torch._compat import HOOK_TABLES, as_ordinary_tensors, sparse_indices, sparse_values
from roundel.torch._ops.dispatch import run
from roundel.torch._ops.dlpack import from_dlpack, to_dlpack
from roundel.torch._ops.segments import upload
from roundel.torch._ops.tensors import overlaps_itself, to_host_capsule
from roundel.torch._shard_tensor.stepping import cover_shards, cover_weight, expose_shards
from roundel.torch._shard_tensor.tensor import (
    SAVE_REMEDY,
    RowLayout,
    ShardInfo,
    ShardTensor,
    covered,
    edits_of,
)
from roundel.torch._tables.gpu_exchange import (
    Gradient,
    Weights,
    as_sparse,
    exchange_gradients,
    exchange_rows,
    merge,
)

_GAUGE = (0.96, 0.28)
"""The unit direction of the gauge's gradient. Only scaling keeps the ratio of its two numbers."""
_EDITED = math.inf
"""In place of a factor, it says that the program has changed a gradient in another way."""
_MARK = "_roundel_shard"
_FEW_ROWS = 1 << 16
"""A gradient on a GPU is not coalesced while it has at most this many rows."""
_hooks_of = operator.attrgetter(*HOOK_TABLES)

# After this rank has joined, the engine calls back for each table of a command. The first call for
# a table on the GPU does the exchange for all of those, and leaves here what the later calls need.
_answered: set[int] = set()
_arrived: dict[int, Gradient] = {}


class _Mark:
    """Marks a table's parameters and state_dict entries. It refuses to pickle a partial one."""

    def __init__(self, shard: "TorchShard", is_partial: bool) -> None:
        self.shard = weakref.ref(shard)
        self._name, self._is_partial = shard.name, is_partial

    def __reduce__(self) -> tuple[type, tuple[()]]:
        if self._is_partial:
            raise RuntimeError(f"this lacks rows of table {self._name!r}. {SAVE_REMEDY}")
        return set, ()  # It loads as an empty set, a type that torch.load allows.

    def __deepcopy__(self, memo: object) -> "_Mark":
        return self


def is_of_table(tensor: object) -> bool:
    return hasattr(tensor, _MARK)


def shard_of(tensor: object) -> "TorchShard | None":
    mark = getattr(tensor, _MARK, None)
    return mark.shard() if isinstance(mark, _Mark) else None


def is_mirrored(tensor: object) -> bool:
    """Whether all ranks should hold the same values in this tensor."""
    if isinstance(tensor, ShardTensor):
        return False
    shard = shard_of(tensor)
    return not is_of_table(tensor) or (shard is not None and shard.is_mirrored)


def is_replicated(parameter: Tensor) -> bool:
    """Whether every rank has all of it. A subclass such as DTensor may hold only a shard."""
    if not is_mirrored(parameter):
        return False
    is_ordinary = type(parameter).__torch_dispatch__ is Tensor.__torch_dispatch__
    has_values = parameter.layout is torch.strided and not (is_lazy(parameter) or parameter.is_meta)
    return is_ordinary and has_values and not overlaps_itself(parameter)


class TorchShard(Shard):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Code that picks weights by their dimensions must not skip a fused table.
        shape = (2,) if self.is_external else (1, 2)
        self.gauge = self._parameter(torch.zeros(shape, dtype=torch.float32, device="cpu"))
        self.weight = self.gauge
        """The parameter that stands for the table."""
        if self.is_external:
            shape = (self.native.local_size(), self.width)
            rows = torch.empty(shape, dtype=torch.float32, device="cpu")
            self.native.initialize(to_dlpack(rows))
            self.weight = self._parameter(rows)
        self._shape = self.weight.shape
        self.averages = True
        self.updater: Callable[[], Any] = lambda: None
        """Returns the TableUpdater of the table's optimizer."""
        self._reading: Tensor | None = None
        """The gauge's gradient as backward set it, and then the squared norm of the shard's.

        None once the gradient has been applied.
        """
        self._is_in_backward = False
        self._stamps = 0
        self._has_missed_edit = False
        """Whether the others have edited a gradient since this rank last joined."""
        self._has_received = False
        """Whether a gradient has arrived since this rank last joined."""
        self.is_under_ddp = False
        self.is_covered = self.is_external and not self.is_seen_whole
        """Whether `weight` is a ShardTensor."""
        count = self.rows or 0
        ids = range(count)[self.own_ids] if self.is_external else range(0)
        self._layout = RowLayout(
            weakref.ref(self), self.name, count, ids, self.native.placement, not self.is_external
        )
        if self.is_covered:
            cover_weight(self, self._layout)
        self.forget_gradient()

    def _parameter(self, values: Tensor) -> nn.Parameter:
        parameter = nn.Parameter(values)
        self.mark(parameter, not self.is_external or self.native.local_size() != self.rows)
        return parameter

    def mark(self, tensor: Tensor, is_partial: bool = False) -> None:
        setattr(tensor, _MARK, _Mark(self, is_partial))

    @property
    def is_seen_whole(self) -> bool:
        """Whether `weight` and its gradient have all rows, on each rank."""
        return self.is_mirrored or (self.is_external and _native.size() == 1)

    def own_rows(self) -> Capsule | None:
        """Returns what a gather needs of this rank."""
        self._require_stamp()
        with as_ordinary_tensors():
            return to_host_capsule(self.weight) if self.is_external else None

    def _stamp(self) -> float:
        """The value of a fused table's gauge. Each step changes it, as it does the rows."""
        return (self._stamps % 2**23 + 1) * 2.0**-80

    def _require_stamp(self) -> None:
        if self.is_external or self.gauge.tolist() == [[self._stamp()] * 2]:
            return
        if self._reading is not None:
            raise RuntimeError(
                f"table {self.name!r} has a fused optimizer, which runs only in the step() of a "
                "DistributedOptimizer: wrap the optimizer that has its parameters"
            )
        raise ValueError(
            f"the parameter of table {self.name!r} has been written to, but its rows are not in "
            "it, since it has a fused optimizer. Skip it, and give the table an initializer. To "
            "keep, average or restore its rows, use state_dict()"
        )

    @property
    def is_on_gpu(self) -> bool:
        """Whether its rows are on a GPU. The engine's lookup then gets no ids or gradients."""
        return self.is_external and self.weight.is_cuda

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
        if self.is_external and weight.shape != self._shape:
            raise ValueError(
                f"the weight of table {self.name!r} holds this rank's rows, and must keep the "
                f"shape {list(self._shape)}: give all rows to from_pretrained or load_state_dict"
            )
        self._require_stamp()
        before, after = _hooks_of(weight)
        if after or len(before) > 1:  # `watch_penalties` has added one hook itself.
            raise RuntimeError(
                f"a parameter of table {self.name!r} has a hook, which would not get its gradient: "
                "hook the result of a lookup, or edit the gradient after backward"
            )

    def gradient_options(self, is_wanted: bool) -> _native.sparse.GradientOptions:
        """Returns how the engine should add the new gradient. Call it once for each lookup."""
        carry = self.begin_backward() if is_wanted and not self.is_on_gpu else 1.0
        scale = 1 / _native.size() if self.averages else 1.0
        return _native.sparse.GradientOptions(is_wanted, scale, True, carry)

    def begin_backward(self, may_wait: bool = True) -> float:
        """Returns the *carry*: the factor to apply to the gradient from earlier backward passes.

        Call it once for each lookup.
        """
        carry = 1.0 if self._is_in_backward else self.scale(may_wait)
        self._is_in_backward = True
        return carry

    def scale(self, may_wait: bool = True) -> float:
        """Returns the factor that the program has applied to the gradient, or NaN if unknown.

        For a table on a GPU it is unknown unless `may_wait`, since reading it waits for the GPU.
        """
        if self._reading is None or self.weight.grad is None:
            return 0.0
        if self.is_covered:
            edits = edits_of(self.weight.grad)
            if edits != (edits_of(self.gauge.grad) or edits[:1]):
                return _EDITED
        if self.gauge.grad is None:  # Another optimizer has the gauge.
            return math.nan
        if self.is_on_gpu and not may_wait:
            return math.nan
        *reading, squares = self._reading.tolist()
        # A replicated table's gauge is zero, so compare the gradient's own norm.
        if self.is_mirrored and squares:
            return math.sqrt(self.squared_norm() / squares)
        now = self.gauge.grad.tolist()
        now = now if self.is_external else now[0]
        if not all(0 < value < math.inf for value in reading):
            return math.nan if any(now) or not any(reading) else 0.0
        first, second = (new / old for new, old in zip(now, reading, strict=True))
        if abs(first - second) > 1e-3 * abs(first):
            raise ValueError(
                f"the gradient of table {self.name!r} can be scaled, as clip_grad_norm_ does, but "
                "not changed in another way"
            )
        return float(first)

    def forget_gradient(self) -> None:
        self._reading = self.gauge.grad = None
        self._is_in_backward = False
        if not self.is_external:
            self._stamps += 1
            self.gauge.data.fill_(self._stamp())

    def set_gauge(self, gradient: Tensor, reading: Tensor) -> None:
        gradient = (gradient if self.is_external else gradient[None]).to(self.gauge.device)
        self.gauge.grad, self._reading, self._is_in_backward = gradient, reading, False
        start = object()  # Keeps a copy of an earlier gradient from matching this gauge.
        if not self.is_seen_whole:
            covered(gradient, ShardInfo(self._layout, "gauge", None, [start]))
        if self.is_covered and (own := self.weight.grad) is not None:
            covered(own, ShardInfo(self._layout, "other", self._layout.rows, [start]))

    def read(self, positions: Capsule) -> Capsule:
        if not self.is_on_gpu:
            return to_dlpack(self.weight.detach().index_select(0, from_dlpack(positions)))
        if self.native.id not in _answered:
            _answered.update(exchange_rows(weights_of(torch_shards()))[0])
        _answered.remove(self.native.id)
        return no_rows()

    def add_gradient(self, more: _native.sparse.Rows, carry: float) -> None:
        if not self.is_on_gpu:
            rows = as_sparse(from_dlpack(more.keys), from_dlpack(more.values), self.weight)
            self.accumulate(rows, carry)
            return
        if self.native.id not in _arrived:
            _arrived.update(exchange_gradients(weights_of(torch_shards())))
        self.accumulate(*_arrived.pop(self.native.id))

    def accumulate(self, gradient: Tensor, carry: float = 1.0) -> None:
        earlier = self.weight.grad
        self._has_missed_edit |= carry == _EDITED
        if earlier is not None and carry != 0:
            gradient = _added(earlier if carry == 1 else earlier * carry, gradient)
        self.weight.grad, self._has_received = gradient, True

    def norm(self) -> Tensor:
        gradient = self.weight.grad
        if gradient is None:
            return self.weight.new_zeros((), dtype=torch.float64)
        values = sparse_values(gradient) if gradient.is_sparse else gradient
        norm: Tensor = torch.linalg.vector_norm(values, dtype=torch.float64)
        return norm

    def squared_norm(self) -> float:
        return float(self.norm()) ** 2

    def begin_serving(self) -> None:
        _answered.clear()
        _arrived.clear()
        expose_shards()
        self._has_received = self._has_missed_edit = False
        if not self.awaits_step:
            self.weight.grad = None

    def step_alone(self, step: _native.sparse.Step) -> None:
        updater = self.updater()
        if updater is None:
            raise RuntimeError(
                f"no DistributedOptimizer on this rank has table {self.name!r}: a rank that has "
                "joined still updates its rows, so keep the optimizer until join() returns"
            )
        if not step.skipped and self.weight.grad is not None:
            self._has_missed_edit |= step.scale == _EDITED
            self.weight.grad = self.weight.grad * step.scale
            if not self._has_missed_edit:
                updater.step_alone(self.weight, step.rate)
        self.weight.grad = None
        self.forget_gradient()

    def end_serving(self) -> None:
        cover_shards()
        if self._has_missed_edit:
            raise RuntimeError(
                f"table {self.name!r} has missed updates while this rank had joined, since the "
                "others have changed its gradient. Only scale it, by one factor for all of "
                "table.parameters(), or give all ranks equally many batches, which may be empty"
            )
        if self._has_received and self.updater() is None:
            raise RuntimeError(
                f"table {self.name!r} has missed updates while this rank had joined: wrap its "
                "optimizer in DistributedOptimizer"
            )


def _added(earlier: Tensor, more: Tensor) -> Tensor:
    """Adds a sparse gradient to another gradient. In the sum, an id's values are in one row."""
    if not earlier.is_sparse:
        return earlier + more
    count = len(sparse_values(earlier)) + len(sparse_values(more))
    # Coalescing waits for a GPU, so do it there only when many rows of zeros have piled up.
    if not more.is_cuda or count > max(len(more), _FEW_ROWS):
        return (earlier + more).coalesce()
    positions = torch.cat([sparse_indices(earlier)[0], sparse_indices(more)[0]])
    rows = torch.cat([sparse_values(earlier), sparse_values(more)])
    return as_sparse(*merge(positions, rows), more)


def no_rows() -> Capsule:
    """Returns what the engine gets in place of rows or gradients that are on a GPU."""
    return to_dlpack(torch.empty(0, dtype=torch.float32, device="cpu"))


def weights_of(shards: Iterable[TorchShard]) -> Weights:
    return {shard.native.id: shard.weight.detach() for shard in shards if shard.is_on_gpu}


def torch_shards() -> list[TorchShard]:
    return [shard for shard in all_shards() if isinstance(shard, TorchShard)]


def table_gradients() -> list[Tensor | None]:
    with as_ordinary_tensors():
        return [p.grad for shard in torch_shards() for p in (shard.weight, shard.gauge)]


def set_gauges(shards: Sequence[TorchShard]) -> None:
    """Sets the gauges after a backward pass has reached these tables. All ranks must call it."""
    seen = {s: s.squared_norm() if s.is_external and not s.is_on_gpu else 0.0 for s in shards}
    sums = _native.sparse.squared_norms(
        [shard.native for shard in shards], [seen[shard] for shard in shards if shard.is_external]
    )
    totals = dict(zip(shards, sums, strict=True))
    if hosted := [shard for shard in shards if not shard.is_on_gpu]:
        pairs = [(totals[shard], 0.0 if shard.is_covered else seen[shard]) for shard in hosted]
        _set_gauges(hosted, *torch.tensor(pairs, dtype=torch.float64, device="cpu").unbind(1))
    if on_gpu := [shard for shard in shards if shard.is_on_gpu]:
        own = torch.stack([shard.norm() for shard in on_gpu]).square()
        [active] = run(Request("allreduce", "roundel.tables.norms", ()), [own])
        # The engine's totals hold only the parts of the ranks that have joined.
        pairs = [(totals[shard], shard.is_seen_whole) for shard in on_gpu]
        joined, is_whole = upload(pairs, own.device, torch.float64).unbind(1)
        is_whole = is_whole != 0
        _set_gauges(on_gpu, torch.where(is_whole, own, active + joined), own.where(is_whole, 0))


def _set_gauges(shards: Sequence[TorchShard], totals: Tensor, seen: Tensor) -> None:
    """Takes the squared norms of the tables' gradients, and of the parts that PyTorch sees."""
    norms = (totals - seen).abs().sqrt()
    gradients = torch.stack([norms * part for part in _GAUGE], 1).float()
    readings = torch.cat([gradients.double(), seen[:, None]], 1)
    for shard, gradient, reading in zip(shards, gradients, readings, strict=True):
        shard.set_gauge(gradient, reading)
