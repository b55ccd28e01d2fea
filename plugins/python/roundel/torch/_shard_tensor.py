"""Makes a stock table's shard, and its gradient, act as the whole table in the program's own code.

An operation on single elements or within rows runs on this rank's rows. A reduction gathers the
ranks' parts. A write goes to the rank that owns the row. Anything else raises.

Roundel's own code sees the shard inside `with as_ordinary_tensors()`, and an optimizer sees it
between `expose_shards()` and `cover_shards()`. So a training step runs almost none of this.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from roundel import _native
from roundel.common._ops import Request
from roundel.common._types import Function
from roundel.torch._compat import (
    Operator,
    as_ordinary_tensors,
    current_backward_pass,
    is_dynamo_compiling,
    keep_from_compiler,
    sparse_values,
)
from roundel.torch._ops.dispatch import run
from roundel.torch._ops.tensors import checksum

if TYPE_CHECKING:
    from roundel.torch._shard import TorchShard

SAVE_REMEDY = (
    "On all ranks, call roundel.torch.sparse.save for a checkpoint, or to_local for a whole model"
)
_READ_REMEDY = (
    "On all ranks, call table(ids) for some rows, or table.gather() for a copy of all. A layer "
    "that is tied to it can score table(torch.arange(table.num_embeddings))"
)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_UNAFFECTED = _names(
    """dim ndimension element_size stride storage_offset untyped_storage get_device
    is_contiguous is_floating_point is_complex is_coalesced is_neg is_conj is_pinned is_shared
    is_inference sparse_dim dense_dim _nnz requires_grad_ detach_ retain_grad record_stream
    share_memory_ result_type new new_zeros new_ones new_full new_empty new_tensor __hash__ __dir__
    register_hook register_post_accumulate_grad_hook _is_view _has_compatible_shallow_copy_type"""
)
_ALIASES = _names("data detach values _values view reshape flatten ravel")
_CASTS = _names(
    """clone contiguous to type type_as cpu cuda float double half bfloat16 bool int long coalesce
    to_dense"""
)
_FILLS = _names("copy fill zero constant zeros_like ones_like empty_like full_like")
_RANDOM = _names(
    """normal uniform kaiming_uniform bernoulli exponential random log_normal cauchy rand_like
    randn_like dropout"""
)
_ELEMENTWISE = _names(
    """square clip absolute multiply divide subtract masked_fill isfinite isnan isinf isclose relu
    softshrink expand_as __rsub__ __rdiv__ __rpow__ __eq__ __invert__ __and__ __or__ __iand__
    __ior__"""
)
_SCALINGS = _names("mul div multiply divide true_divide zero")
_NORMS = _names("norm linalg_norm linalg_vector_norm")
_COMBINED_BY: dict[str, Function] = {
    "sum": torch.sum, "count_nonzero": torch.sum, "mean": torch.sum, "any": torch.any,
    "all": torch.all, "max": torch.amax, "amax": torch.amax, "min": torch.amin, "amin": torch.amin,
}  # fmt: skip
_REDUCTIONS = _NORMS | _COMBINED_BY.keys() | {"std", "var"}
_ALONG_ONE_DIMENSION = {"normalize": 2, "renorm": 2, "unsqueeze": 1, "squeeze": 1}
"""The place of `dim` among their arguments."""


class Layout(NamedTuple):
    """Where a table's rows lie. It may outlive the table."""

    shard: weakref.ref[TorchShard]
    name: str
    rows: int
    ids: range
    """This rank's."""
    placement: str
    is_fused: bool


class _Change:
    """An edit that is no scaling. It equals no other."""


class _Squaring(_Change):
    pass


class Part(NamedTuple):
    """What a ShardTensor stands for."""

    layout: Layout
    role: str
    """"weight" if it shares the rows' memory, "row" for one of them, "gauge", or "other"."""
    length: int | None
    """The first dimension of the whole. None if unknown, as for a sparse tensor's values."""
    edits: list[object] | None = None
    """For a gradient, what the program has done to it since backward. Views share the list."""

    @property
    def has_rows(self) -> bool:
        return self.length == self.layout.rows

    def refuse(self, action: str, remedy: str = _READ_REMEDY) -> NoReturn:
        raise RuntimeError(
            f"this rank holds only a part of table {self.layout.name!r}, so it cannot {action}. "
            f"{remedy}"
        )


class ShardTensor(Tensor):
    part: Part

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return (_call_eagerly if is_dynamo_compiling() else _call)(func, args, kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a shard of table {self.part.layout.name!r}; table.gather() gives its rows>"

    def __format__(self, _: str) -> str:
        return repr(self)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        with as_ordinary_tensors():
            if not _is_whole(self):
                self.part.refuse("save it alone", SAVE_REMEDY)
            return self.detach().__reduce_ex__(protocol)


class ShardParameter(ShardTensor, nn.Parameter):
    pass


def covered(tensor: Tensor, part: Part) -> Tensor:
    """Turns this very object into a ShardTensor."""
    tensor.__class__ = ShardTensor
    vars(tensor)["part"] = part
    return tensor


def require_whole(tensor: object, action: str) -> None:
    if isinstance(tensor, ShardTensor):
        tensor.part.refuse(action)


def edits_of(gradient: Tensor | None) -> list[object]:
    if gradient is None:
        return []
    part: Part | None = vars(gradient).get("part")
    return [_Change()] if part is None or part.edits is None else part.edits


# The parameters of all such tables

_shards: weakref.WeakSet[TorchShard] = weakref.WeakSet()
_exposed: list[tuple[weakref.ref[Tensor], type]] = []
"""The tensors that are ordinary for now, each with its own class."""


def cover_weight(shard: TorchShard, layout: Layout) -> None:
    covered(shard.weight, Part(layout, "weight", layout.rows)).__class__ = ShardParameter
    _shards.add(shard)


class _Watched(Tensor):
    """A shard, or what is made of it, in the first step of an optimizer that is not PyTorch's."""

    part: Part

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kind, kwargs = func.__name__.removeprefix("_foreach_"), kwargs or {}
        with as_ordinary_tensors():
            result = func(*args, **kwargs)
            self = next((x for x in _flat([*args, *kwargs.values()]) if type(x) is cls), None)
            if self is None or self.dim() == 0:
                return result
            if kind in (*_NORMS, "sum", "mean") and 0 in _reduced(self, kind, args[1:], kwargs)[1]:
                self.part.refuse(
                    f"give its optimizer a {kind} over all rows",
                    "Give the table an optimizer that works element by element, or row by row",
                )
        if type(result) is Tensor:
            vars(result)["part"] = self.part
            _become(result, cls, Tensor)
        return result


keep_from_compiler(ShardTensor, ShardParameter, _Watched)


def _become(tensor: Tensor, kind: type, afterwards: type) -> None:
    tensor.__class__ = kind
    _exposed.append((weakref.ref(tensor), afterwards))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def expose_shards(optimizer: Optimizer | None = None) -> None:
    """Makes the weights and their gradients ordinary, which PyTorch's fastest kernels ask for.

    State that the optimizer's constructor has made of a weight becomes ordinary for good.
    """
    for shard in () if _exposed else _shards:
        _become(shard.weight, nn.Parameter, ShardParameter)
        for gradient in (shard.weight.grad, shard.gauge.grad):
            if type(gradient) is ShardTensor:
                _become(gradient, Tensor, ShardTensor)
    for state in optimizer.state.values() if optimizer and _exposed else ():
        for value in state.values() if isinstance(state, dict) else ():
            if type(value) is ShardTensor:
                value.__class__ = Tensor  # type: ignore[assignment]


def watch_step(weight: Tensor) -> None:
    """Until `cover_shards`, a sum over the rows of this exposed weight raises."""
    weight.__class__ = _Watched


@torch.compiler.disable  # type: ignore[untyped-decorator]
def cover_shards() -> None:
    while _exposed:
        reference, kind = _exposed.pop()
        if (tensor := reference()) is not None:
            tensor.__class__ = kind


def _gradient_of(weight: ShardTensor) -> Tensor | None:
    gradient = weight.grad
    if gradient is None or isinstance(gradient, ShardTensor):
        return gradient
    return covered(gradient, weight.part._replace(role="other", edits=[_Change()]))


# Operations. From here on, a ShardTensor shows its own shape and elements.


def _is_whole(tensor: ShardTensor) -> bool:
    return tensor.dim() > 0 and tensor.part.length == len(tensor) and tensor.part.role != "row"


def _whole_shape(tensor: ShardTensor) -> torch.Size:
    length = tensor.part.length
    return tensor.shape if length is None else torch.Size([length, *tensor.shape[1:]])


_SIZES: dict[str, Callable[..., object]] = {
    "shape": lambda shape: shape,
    "size": lambda shape, dim=None: shape if dim is None else shape[dim],
    "numel": math.prod,
    "nelement": math.prod,
    "__len__": lambda shape: shape[0],
}


def _call(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with as_ordinary_tensors():
        name = func.__name__
        if name == "__get__":
            return _get(args[0], func.__self__.__name__, func)
        if name == "__set__":
            return func(args[0], _assigned(args[0], func.__self__.__name__, args[1]))
        if isinstance(func, Operator) and current_backward_pass() >= 0:
            return func(*args, **kwargs)  # A dispatch mode runs one of autograd's own formulas.
        if not args:  # As nn.init passes its tensor.
            first = next(iter(kwargs))
            args, kwargs = (kwargs[first],), {k: v for k, v in kwargs.items() if k != first}
        if not name.startswith("_foreach_"):
            return _compute(func, name, args, kwargs)
    method = getattr(Tensor, name.removeprefix("_foreach_"))
    return [
        method(*(a[index] if isinstance(a, list | tuple) else a for a in args), **kwargs)
        for index in range(len(args[0]))
    ]


_call_eagerly = torch.compiler.disable(_call)


def _get(self: ShardTensor, name: str, getter: Function) -> object:
    if name == "grad":
        return _gradient_of(self)
    if name == "shape":
        return _whole_shape(self)
    if name == "data":
        return covered(self.data, self.part)
    if name in ("T", "mT", "H", "mH", "real", "__cuda_array_interface__"):
        return _only_if_whole(self, name, lambda: getter(self))
    return getter(self)


def _assigned(self: ShardTensor, name: str, value: Any) -> object:
    if name not in ("data", "grad") or not isinstance(value, Tensor):
        return value
    own = _own_part_of(value, self, f"take that {name}")
    if name == "data":
        _note_write(self.part, _Change())
    return own if own is value else own.detach().clone(memory_format=torch.contiguous_format)


def _only_if_whole(self: ShardTensor, name: str, compute: Callable[[], object]) -> object:
    """Under the placement "rank:R", that rank has all rows. Gradients need all ranks, though."""
    if not _is_whole(self) or (self.requires_grad and torch.is_grad_enabled()):
        self.part.refuse(f"compute {name.strip('_')}")
    return compute()


def _flat(values: Sequence[object]) -> list[object]:
    return [x for value in values for x in (value if isinstance(value, list | tuple) else (value,))]


def _shard_among(values: Sequence[object]) -> ShardTensor | None:
    """Prefers one that is no gauge's."""
    found = [value for value in _flat(values) if isinstance(value, ShardTensor)]
    return next((x for x in found if x.part.role != "gauge"), found[0] if found else None)


@functools.cache
def _is_elementwise(kind: str) -> bool:
    if kind in _CASTS | _FILLS | _RANDOM | _ELEMENTWISE:
        return True
    packet = getattr(torch.ops.aten, kind, None) if not kind.startswith("_") else None
    overloads: list[str] = getattr(packet, "overloads", list)()
    return any(torch.Tag.pointwise in getattr(packet, each).tags for each in overloads)


def _is_factor(value: object) -> bool:
    return type(value) is Tensor and value.dim() == 0


def _compute(func: Function, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    self = args[0]
    is_first = isinstance(self, ShardTensor)
    if name in _UNAFFECTED or (name in _CASTS and not is_first):
        return func(*args, **kwargs)
    if name == "mul_" and is_first and len(args) == 2 and _is_factor(args[1]):  # As in clipping.
        (sparse_values(self) if self.is_sparse else self).mul_(args[1])
        _note_write(self.part, _edit("mul", self, args, kwargs))
        return self
    if not is_first or self.part.role == "gauge":
        self = _shard_among([*args, *kwargs.values()])
    if self is None:  # It is nested more deeply.
        raise RuntimeError(f"{name} cannot take a sharded table. {_READ_REMEDY}")
    is_in_place = name.endswith("_") and not name.endswith("__")
    kind = name[:-1] if is_in_place else name
    if self.part.role == "row" and not (is_in_place and is_first and _is_elementwise(kind)):
        self.part.refuse("read a row by its id")
    is_binary = len(args) > 1 and isinstance(args[1], Tensor)
    if kind in _REDUCTIONS and is_first and not is_binary:
        result = _reduce(self, func, kind, args[1:], kwargs)
    elif _is_elementwise(kind) and (kind != "where" or len(args) + len(kwargs) > 1):
        result = _elementwise(self, func, kind, args, kwargs, is_in_place)
    else:
        result = _select(self, func, kind, args, kwargs) if is_first else NotImplemented
    if result is not NotImplemented:
        return result
    if self.part.role == "gauge":
        return func(*args, **kwargs)
    return _only_if_whole(self, name, lambda: func(*args, **kwargs))


def _own_part_of(value: Any, self: ShardTensor, action: str) -> Any:
    """Returns the part of an operand that belongs with this rank's elements."""
    part, ids = self.part, self.part.layout.ids
    if not isinstance(value, Tensor) or value is self or part.role == "gauge":
        return value
    if isinstance(value, ShardTensor):
        theirs = value.part
        is_alike = (theirs.length, theirs.layout.placement) == (part.length, part.layout.placement)
        if not is_alike or value.dim() != self.dim() or theirs.role == "row":
            theirs.refuse(action)
        return value
    if value.dim() > self.dim():
        part.refuse(action)
    if value.dim() < self.dim() or not part.has_rows or len(value) != part.length:
        return value
    if getattr(value, "ids", None) == ids:  # An entry of a state_dict.
        return vars(value)["own"]
    return (value.to_dense() if value.is_sparse else value)[ids.start : ids.stop : ids.step]


def _edit(kind: str, self: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    """Describes an operation on a gradient. Two scalings are equal if their factors are."""
    if kind == "mul" and args[0] is not self:
        args = args[::-1]
    if args[0] is not self or kwargs or len(args) > 2:
        return _Change()
    other: Any = args[1] if len(args) > 1 else None
    is_tensor = isinstance(other, Tensor)
    if kind == "square" or (kind == "mul" and other is self):
        return _Squaring()
    if kind == "pow" and not is_tensor and other == 2:
        return _Squaring()
    if kind not in _SCALINGS or isinstance(other, ShardTensor) or (is_tensor and other.numel() > 1):
        return _Change()
    return kind, id(other) if is_tensor else None, other


def _note_write(part: Part, edit: object) -> None:
    if part.edits is not None:
        part.edits.append(edit)
    elif part.role in ("weight", "row") and (shard := part.layout.shard()) is not None:
        shard.native.count_load()  # The next lookup raises unless all ranks have written.


def _derived(result: Any, part: Part, *edits: object) -> Any:
    if not isinstance(result, Tensor) or isinstance(result, ShardTensor):
        return result
    role = "gauge" if part.role == "gauge" else "other"
    history = None if part.edits is None else [*part.edits, *edits]
    return covered(result, Part(part.layout, role, part.length, history))


@contextmanager
def _own_random_numbers(device: torch.device, given: torch.Generator | None) -> Iterator[None]:
    """Ranks with one seed would draw the same numbers, so that rows would repeat."""
    on_gpu = device.type == "cuda" and torch.cuda.is_initialized()
    generator = given or (
        torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
    )
    seed = int(torch.randint(2**62, (), generator=generator, device=generator.device))
    state = generator.get_state()
    generator.manual_seed(seed + _native.rank())
    try:
        yield
    finally:
        generator.set_state(state)


def _elementwise(
    self: ShardTensor,
    func: Function,
    kind: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    is_in_place: bool,
) -> object:
    part, action = self.part, f"compute {kind.strip('_')} with that tensor"
    own: Sequence[Any] = (
        args if kind in _CASTS else [_own_part_of(value, self, action) for value in args]
    )
    named = {key: _own_part_of(value, self, action) for key, value in kwargs.items()}
    target, own_target = (args[0], own[0]) if is_in_place else (kwargs.get("out"), named.get("out"))
    if own_target is not target and not hasattr(target, "own"):
        return NotImplemented  # The other ranks' rows would be missing from it.
    edits = [] if kind in _CASTS else [_edit(kind, self, args, kwargs)]
    if is_in_place and own[0].is_sparse:
        # PyTorch cannot clamp it, and a product may miss the tensor that this one is a view of.
        is_scaling = kind != "zero" and isinstance(edits[0], tuple)
        if is_scaling or kind.startswith(("clamp", "clip")):
            own = [sparse_values(own[0]), *own[1:]]
    if kind in _RANDOM:
        with _own_random_numbers(self.device, kwargs.get("generator")):
            result = func(*own, **named)
    else:
        result = func(*own, **named)
    if target is None:
        return _derived(result, part, *edits)
    if isinstance(target, ShardTensor):
        _note_write(target.part, edits[0] if target is args[0] else _Change())
    return target


def _view(result: Tensor, part: Part, length: int | None) -> Tensor:
    if isinstance(result, ShardTensor):
        return result
    return covered(result, Part(part.layout, part.role, length, part.edits))


def _select(
    self: ShardTensor, func: Function, kind: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> object:
    """Sizes, views and indexes. Returns NotImplemented if it needs the rows of other ranks."""
    part = self.part
    if kind in _SIZES:
        return _SIZES[kind](_whole_shape(self), *args[1:], **kwargs)
    if kind in ("detach", "values", "_values"):
        return _view(func(self), part, part.length if kind == "detach" else None)
    if kind in _ALIASES and not kwargs and args[1:] in ((), (-1,), ((-1,),), ([-1],)):
        length = None if part.length is None else math.prod(_whole_shape(self))
        return _view(func(*args), part, length)
    if part.role == "gauge":
        return NotImplemented
    if kind in _ALONG_ONE_DIMENSION:
        place = _ALONG_ONE_DIMENSION[kind]
        dim = args[place] if len(args) > place else kwargs.get("dim", 0)
        # Unlike the others, renorm's dimension is the one that it keeps apart.
        if (dim % (self.dim() + (kind == "unsqueeze")) == 0) != (kind == "renorm"):
            return NotImplemented
        return _elementwise(self, func, kind, args, kwargs, func.__name__.endswith("_"))
    if kind in ("__getitem__", "__setitem__") and part.has_rows and not self.is_sparse:
        first, *rest = args[1] if isinstance(args[1], tuple) and args[1] else (args[1],)
        if all(isinstance(each, int | slice | None) for each in rest):
            return (_read if len(args) == 2 else _write)(self, first, tuple(rest), *args[2:])
    return NotImplemented


def _is_all_rows(self: ShardTensor, first: object, rest: tuple[object, ...]) -> bool:
    if first is ...:
        return sum(each is not None for each in rest) < self.dim()
    return isinstance(first, slice) and first == slice(None)


def _read(self: ShardTensor, first: Any, rest: tuple[Any, ...]) -> object:
    part, ids = self.part, self.part.layout.ids
    if _is_all_rows(self, first, rest):
        if rest and part.edits is not None:
            part.edits.append(_Change())  # The view's edits cover only some columns.
        return _view(self[(first, *rest)], part, part.length)
    if type(first) is not int or part.role != "weight":
        return NotImplemented
    # It can only be written to, as in weight.data[padding].zero_().
    id_ = range(part.layout.rows)[first]
    row = self[ids.index(id_)] if id_ in ids else self.new_zeros(self.shape[1:])
    return covered(row[rest], Part(part.layout, "row", None))


def _write(self: ShardTensor, first: Any, rest: tuple[Any, ...], value: Any) -> object:
    part, action = self.part, "write that value"
    value = value if isinstance(value, Tensor) else self.new_tensor(value)
    is_mask = isinstance(first, Tensor) and first.dtype is torch.bool
    if _is_all_rows(self, first, rest):
        view: Any = _view(self[(first, *rest)], part, part.length)
        view.copy_(_own_part_of(value, view, action))
    elif is_mask and value.dim() == 0 and (isinstance(first, ShardTensor) or first.dim() > 1):
        column: tuple[Any, ...] = (slice(None), *[0] * (self.dim() - first.dim()))
        like: Any = _view(self[column], part, part.length)
        self[(_own_part_of(first, like, action), *rest)] = value
    elif isinstance(first, ShardTensor) or isinstance(value, ShardTensor):
        part.refuse(action)
    else:
        ids, own = _ids_of(first, part).to(self.device), part.layout.ids
        is_own = (ids >= own.start) & (ids < own.stop) & ((ids - own.start) % own.step == 0)
        shape = self.new_empty(1, *self.shape[1:])[(0, *rest)].shape
        values = value.to(self).broadcast_to((*ids.shape, *shape))
        self[((ids[is_own] - own.start) // own.step, *rest)] = values[is_own]
    _note_write(part, _Change())
    return None


def _ids_of(index: Any, part: Part) -> Tensor:
    """Returns the ids of the rows to write. All ranks must give the same."""
    name, rows = part.layout.name, part.layout.rows
    if isinstance(index, slice):
        return torch.arange(*index.indices(rows))
    ids = torch.as_tensor(index)
    ids = ids.nonzero().squeeze(1) if ids.dtype is torch.bool else ids.long()
    label = f"roundel.write to table {name!r}, which all ranks must make"
    theirs = _native.exchange(checksum(ids).encode(), label, None)
    if len(theirs) < _native.size() or len(set(theirs.values())) > 1:
        part.refuse("write these rows", "All ranks must write to the same ids, before any joins")
    if ((ids < -rows) | (ids >= rows)).any():
        raise IndexError(f"table {name!r} has {rows} rows, and an index is out of that range")
    return ids % rows


def _reduced(
    self: Tensor, kind: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[dict[str, Any], list[int]]:
    """Returns a reduction's arguments by name, and the dimensions that it runs over."""
    given = dict(zip(("p", "dim", "keepdim")[kind not in _NORMS :], args, strict=False)) | kwargs
    dim = given.get("dim", given.get("axis"))
    listed = [dim] if isinstance(dim, int) else dim or range(self.dim())
    return given, [each % self.dim() for each in listed]


def _reduce(
    self: ShardTensor, func: Function, kind: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> object:
    """Returns NotImplemented if the ranks' results cannot be combined."""
    part = self.part
    given, dims = _reduced(self, kind, args, kwargs)
    dim, order = given.get("dim", given.get("axis")), given.get("p", given.get("ord"))
    order = 2 if order in (None, "fro") else order
    if isinstance(dim, bool) or given.get("out") is not None or isinstance(order, str):
        return NotImplemented
    if part.role == "gauge":
        return func(_gauge_for(self, kind, order), *args, **kwargs)
    if 0 not in dims:
        result = func(self, *args, **kwargs)
        if isinstance(result, tuple):
            return type(result)([_derived(each, part, _Change()) for each in result])
        return _derived(result, part, _Change())
    is_of_matrix = kind == "linalg_norm" and len(dims) > 1 and given.get("ord", given.get("p"))
    if (is_of_matrix and is_of_matrix != "fro") or order <= 0:
        return NotImplemented
    if dim is not None and kind in ("max", "min"):
        return NotImplemented
    if kind in ("mean", "std", "var") and part.length is None:
        return NotImplemented
    result = _from_gauge(self, kind, order) if len(dims) == self.dim() else None
    if result is None and kind in ("std", "var"):
        result = NotImplemented if args or kwargs else _spread(self, kind)
    elif result is None:
        result = _from_all_ranks(self, kind, order, dims)
    if result is NotImplemented:
        return result
    if given.get("keepdim"):
        result = result.reshape([1 if d in dims else n for d, n in enumerate(self.shape)])
    return result.to(given.get("dtype") or result.dtype)


def _gauge_for(self: ShardTensor, kind: str, order: float) -> Tensor:
    """Returns what to reduce in place of a gauge's gradient."""
    if self.dtype is torch.bool:  # As in a search for overflows.
        return self
    if not self.part.layout.is_fused:
        return torch.zeros_like(self)  # The weight's gradient answers for the whole table.
    is_sum_of_squares = kind == "sum" and _is_squared(self.part.edits)
    if not (is_sum_of_squares or (kind in _NORMS and order == 2) or kind in ("any", "all")):
        raise ValueError(
            f"only the 2-norm of the gradient of fused table {self.part.layout.name!r} is known, "
            f"and not this {kind}: use that norm, or leave the table out"
        )
    return self


def _is_squared(edits: list[object] | None) -> bool:
    return bool(edits and isinstance(edits[-1], _Squaring))


def gauge_of(gradient: ShardTensor, is_squared: bool = False) -> Tensor | None:
    """Returns the gauge's gradient, if it still has this one's 2-norm."""
    shard, edits = gradient.part.layout.shard(), gradient.part.edits
    if edits is None or shard is None or (gauge := shard.gauge.grad) is None:
        return None
    return gauge if (edits[:-1] if is_squared else edits) == edits_of(gauge) else None


def _from_gauge(self: ShardTensor, kind: str, order: float) -> Tensor | None:
    """Returns a gradient's 2-norm or sum of squares without communication, if it can."""
    is_sum = kind == "sum" and _is_squared(self.part.edits)
    gauge = gauge_of(self, is_sum) if is_sum or (kind in _NORMS and order == 2) else None
    if gauge is None:
        return None
    result: Tensor = gauge.square().sum() if is_sum else torch.linalg.vector_norm(gauge)
    return result.to(self.device, self.dtype)


def _spread(self: ShardTensor, kind: str) -> Tensor:
    dims, count = list(range(self.dim())), math.prod(_whole_shape(self))
    centered = _derived(self.to_dense() - _from_all_ranks(self, "mean", 2, dims), self.part)
    deviation = _from_all_ranks(centered, "norm", 2, dims) / math.sqrt(count - 1)
    return deviation if kind == "std" else deviation.square()


def _from_all_ranks(self: ShardTensor, kind: str, order: float, dims: list[int]) -> Tensor:
    def combine(values: Tensor, over: Sequence[int]) -> Tensor:
        for dim in sorted(over, reverse=True):
            is_norm = kind in _NORMS
            values = values.norm(order, dim) if is_norm else _COMBINED_BY[kind](values, dim)
        return values

    name, own = self.part.layout.name, self.to_dense()
    own = own != 0 if kind == "count_nonzero" else own
    own = combine(own, [dim for dim in dims if dim])
    # An empty shard sends nothing, but still takes part in backward.
    padded = own if len(own) else torch.cat([own, own.new_zeros(1, *own.shape[1:])])
    own = combine(padded, [0]).unsqueeze(0)[: len(own)]
    label = f"roundel.{kind} of table {name!r}, which all ranks must compute"
    # A rank that has joined would add nothing, and get no gradient.
    if len(_native.exchange(b"", label, None)) < _native.size():
        self.part.refuse(
            f"compute {kind} while a rank has joined",
            "Give all ranks equally many batches, which may be empty",
        )
    result = combine(run(Request("allgather", f"roundel.tables.{name}", ()), [own])[0], [0])
    if kind == "mean":
        return result / math.prod(_whole_shape(self)[dim] for dim in dims)
    return result
