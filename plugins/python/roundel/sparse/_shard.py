"""This rank's part of a table, in any framework."""

import enum
import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NoReturn, SupportsIndex, TypeVar

from roundel import _native
from roundel.common._types import Capsule
from roundel.sparse._initializers import Initializer, native_initializer
from roundel.sparse._optimizers import FusedOptimizer, native_optimizer

A = TypeVar("A")
E = TypeVar("E", bound=enum.Enum)

_by_id: "weakref.WeakValueDictionary[int, Shard]" = weakref.WeakValueDictionary()
_serials = itertools.count()
_NOT_ELEMENTWISE = {"Adafactor", "Lamb", "LAMB", "Lars", "LARS", "LBFGS", "Muon"}


def _integer(value: SupportsIndex, argument: str) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{argument} must be an integer, not {value!r}") from None
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"{argument} is {number}, which does not fit 64 bits")
    return number


def _limit(value: int | None, argument: str) -> int:
    if value is not None and _integer(value, argument) < 1:
        raise ValueError(f"{argument} must be None or at least 1, not {value}")
    return operator.index(value or 0)


def _choice(kinds: type[E], value: object, argument: str) -> E:
    if not isinstance(value, str) or value not in kinds.__members__:
        raise ValueError(f"{argument} must be one of {list(kinds.__members__)}, not {value!r}")
    return kinds[value]


def pooling_of_bags(value: str, argument: str) -> _native.sparse.Pooling:
    if value not in ("sum", "mean", "sqrtn"):
        raise ValueError(f"{argument} must be 'sum', 'mean' or 'sqrtn', not {value!r}")
    return _native.sparse.Pooling[value]


class Shard:
    """This rank's part of a table.

    A static table without a fused optimizer is *external*: the framework holds its rows, and not
    the engine. An adapter's subclass implements the methods that reach them after this rank has
    joined.
    """

    def __init__(
        self,
        rows: int | None,
        width: int,
        initializer: Initializer,
        *,
        name: str | None = None,
        placement: str = "auto",
        seed: int = 0,
        optimizer: FusedOptimizer | None = None,
        padding: int | None = None,
        admit_after: int = 1,
        capacity: int | None = None,
        eviction: str = "lru",
        expire_after: int | None = None,
        dtype: str = "float32",
    ) -> None:
        for argument, text in (("name", "" if name is None else name), ("placement", placement)):
            if not isinstance(text, str):
                raise TypeError(f"{argument} must be a string, not {text!r}")
        self.rows = None if rows is None else _integer(rows, "the number of rows")
        self.width = _integer(width, "the width")
        self.padding = None if padding is None else _integer(padding, "the padding id")
        self.given_name, self.optimizer = name, optimizer
        self.is_external = rows is not None and optimizer is None
        retention = _native.sparse.Retention(
            _integer(admit_after, "admit_after"),
            _limit(capacity, "capacity"),
            _choice(_native.sparse.Eviction, eviction, "eviction"),
            _limit(expire_after, "expire_after"),
        )
        self.native = _native.sparse.create(
            name or "", self.rows, self.width, placement, _integer(seed, "seed") % 2**64,
            native_initializer(initializer), native_optimizer(optimizer), retention,
            self.padding, self.is_external, _choice(_native.sparse.Format, dtype, "dtype"),
        )  # fmt: skip
        self.serial = next(_serials)
        self.name: str = self.native.name
        self.is_mirrored = self.is_external and self.native.placement == "replicated"
        _by_id[self.native.id] = self

    @property
    def own_ids(self) -> slice:
        """The ids of a static table's rows that this rank holds."""
        first, stride = self.native.first_id, self.native.id_stride
        return slice(first, first + self.native.local_size() * stride, stride)

    @property
    def first_owner(self) -> int:
        """The rank from which this rank gets row 0 of a static table.

        For another id, add `id % native.id_stride` to the result.
        """
        kind, _, rank = self.native.placement.partition(":")
        return _native.rank() if kind == "replicated" else int(rank or 0)

    def require_elementwise(self, optimizer: object) -> None:
        kinds = _NOT_ELEMENTWISE & {kind.__name__ for kind in type(optimizer).__mro__}
        if kinds and ((self.is_external and not self.is_mirrored) or "LBFGS" in kinds):
            raise ValueError(
                f"{kinds.pop()} needs a whole variable, but table {self.name!r} is sharded: give "
                "it another optimizer"
            )

    def gather_as(
        self, own_rows: Capsule | None, dtype: str, root_rank: int | None
    ) -> _native.sparse.WholeTable:
        """Collects the table for serving. `own_rows` are needed if it is external."""
        kind = _choice(_native.sparse.Format, dtype, "dtype")
        return _native.sparse.gather_as(self.native, own_rows, kind, root_rank)

    def saved_as(
        self,
        name: str,
        arrays: Mapping[str, A],
        read: Callable[[A, Capsule], Capsule],
        write: Callable[[A, _native.sparse.Rows], None],
    ) -> _native.sparse.SavedTable:
        """Describes the table for a checkpoint, which calls `read` and `write` on its arrays."""
        reached = {
            key: _native.sparse.ExternalArray(partial(read, array), partial(write, array))
            for key, array in arrays.items()
        }
        return _native.sparse.SavedTable(name, self.native, reached)

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(
            f"table {self.name!r} is sharded, so it cannot be copied or pickled: save it with "
            "roundel's sparse module"
        )

    def begin_serving(self) -> None:
        pass

    def end_serving(self) -> None:
        pass

    def read(self, positions: Capsule) -> Capsule:
        raise NotImplementedError

    def add_gradient(self, more: _native.sparse.Rows, carry: float) -> None:
        raise NotImplementedError

    def squared_norm(self) -> float:
        raise NotImplementedError

    def step_alone(self, step: _native.sparse.Step) -> None:
        raise NotImplementedError


def plan_of(shards: Iterable[Shard]) -> str:
    return _native.sparse.plan([shard.native for shard in shards])


def all_shards() -> list[Shard]:
    return list(_by_id.values())


def join_and_serve() -> int:
    """Joins, and goes on serving this rank's shards until all ranks have."""
    callbacks = _native.sparse.Shards(
        lambda table, positions: _by_id[table.id].read(positions),
        lambda table, more, carry: _by_id[table.id].add_gradient(more, carry),
        lambda table: _by_id[table.id].squared_norm(),
        lambda step: _by_id[step.table.id].step_alone(step),
    )
    shards = [shard for shard in _by_id.values() if shard.is_external]
    for shard in shards:
        shard.begin_serving()
    last = _native.join(lambda: _native.sparse.serve(callbacks))
    for shard in shards:
        shard.end_serving()
    return last
