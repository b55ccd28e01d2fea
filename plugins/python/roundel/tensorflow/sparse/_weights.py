"""What a table is to Keras's `get_weights` and `set_weights`."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from roundel import _native
from roundel.tensorflow._dlpack import from_capsule, to_capsule
from roundel.tensorflow._tables.shard import TensorFlowShard, shard_of
from roundel.tensorflow._types import Variable


def _layout(shard: TensorFlowShard) -> tuple[object, ...]:
    return shard.rows, shard.width, shard.native.placement, _native.rank(), _native.size()


class OwnRows(np.lib.mixins.NDArrayOperatorsMixin):
    """A copy of this rank's rows. It is no array, since that would pass for the whole table."""

    def __init__(
        self, name: str, layout: tuple[object, ...], keys: np.ndarray | None, rows: np.ndarray
    ) -> None:
        self.name, self.layout, self.keys, self.rows = name, layout, keys, rows
        self.shape, self.dtype = rows.shape, rows.dtype

    def _refuse(self, *_args: object, **_kwargs: object) -> NoReturn:
        raise TypeError(
            f"get_weights gave only this rank's rows of the sharded table {self.name!r}, for "
            "set_weights on this rank: use gather, export or dump of roundel.tensorflow.sparse"
        )

    __array__ = __getitem__ = __reduce_ex__ = tolist = _refuse

    def copy(self, _memo: object = None) -> "OwnRows":
        return self  # It is immutable, so it needs no copy.

    __copy__ = __deepcopy__ = copy

    def _operand(self, other: Any) -> Any:
        if not isinstance(other, OwnRows):
            return other if np.ndim(other) == 0 else self._refuse()
        is_alike = other.layout == self.layout and np.array_equal(other.keys, self.keys)  # type: ignore[arg-type]
        return other.rows if is_alike else self._refuse()

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: object, out: object = None, **kwargs: Any
    ) -> "OwnRows":
        """Allows arithmetic element by element, as in an average of weights."""
        if method != "__call__" or ufunc.signature is not None:
            self._refuse()
        rows = ufunc(*map(self._operand, inputs), **kwargs)
        return OwnRows(self.name, self.layout, self.keys, rows)


def weight_of(variable: Variable) -> np.ndarray | OwnRows:
    shard = shard_of(variable)
    if shard is None:
        return variable.numpy()  # type: ignore[no-any-return]
    if shard.is_external:
        keys, rows = None, variable.numpy()
    else:
        held = shard.native.local_rows()
        keys, rows = from_capsule(held.keys).numpy(), from_capsule(held.values).numpy()
    return rows if len(rows) == shard.rows else OwnRows(shard.name, _layout(shard), keys, rows)


def _own_part(
    shard: TensorFlowShard, given: OwnRows | ArrayLike
) -> tuple[np.ndarray | None, np.ndarray]:
    if isinstance(given, OwnRows):
        if given.layout == _layout(shard):
            return given.keys, given.rows
    elif np.shape(given) == (shard.rows, shard.width):
        return None, np.asarray(given)[shard.own_ids]
    whole = "" if shard.rows is None else f"all {shard.rows} x {shard.width} values, or "
    raise ValueError(
        f"set_weights needs for the sharded table {shard.name!r} {whole}what get_weights gave on "
        "this rank for a table of the same shape and placement: else use assign or load of "
        "roundel.tensorflow.sparse"
    )


def _set_rows(shard: TensorFlowShard, keys: np.ndarray | None, rows: np.ndarray) -> None:
    values, own = tf.constant(rows, tf.float32), shard.own_ids
    if shard.is_external:
        with shard.updating():
            shard.variable.assign(values)
        shard.native.set_fill_checksum(0)
    else:
        ids = tf.range(own.start, own.stop, own.step, tf.int64) if keys is None else keys
        shard.native.replace(_native.sparse.Rows(to_capsule(ids), to_capsule(values)))
    # All ranks must set their rows, unless rank 0 holds them all. Then it may set them alone.
    if not shard.is_mirrored and shard.native.placement != "rank:0":
        shard.native.count_load()


def set_tables(variables: Sequence[Variable], weights: Sequence[OwnRows | ArrayLike]) -> None:
    """Sets the tables among the variables, once all of them are known to fit."""
    pairs = zip(map(shard_of, variables), weights, strict=True)
    for shard, part in [(shard, _own_part(shard, given)) for shard, given in pairs if shard]:
        _set_rows(shard, *part)
