"""Makes a table's variable."""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import tensorflow as tf

from roundel import _native
from roundel.common._keras._compat import STORED_VALUE, as_keras_variable
from roundel.common._types import Function
from roundel.tensorflow._compat import (
    ResourceVariable,
    as_variable,
    capture,
    could_possibly_record,
    graph_of_placeholders,
    slot_key_of,
)
from roundel.tensorflow._dlpack import to_capsule
from roundel.tensorflow._graph.reads import read_in_python
from roundel.tensorflow._graph.run_hooks import at_each_run
from roundel.tensorflow._graph.table_parts import ShardMark, mark
from roundel.tensorflow._ops.table_ops import NOT_EXPORTABLE
from roundel.tensorflow._tables.shard import (
    TensorFlowShard,
    plain_of,
    require_all_rows,
    rows_at,
    shard_of,
)
from roundel.tensorflow._types import Tensor, Variable
from roundel.tensorflow.sparse._keras_hooks import IS_KERAS_3, hook_keras, hook_keras_2
from roundel.tensorflow.sparse._own_keys import hook_lookups, read_own
from roundel.tensorflow.sparse._parts import hook_parts

_COMPARED_ROWS = 8


class _ByIdentity(tf.types.experimental.TraceType):
    """Makes a tf.function capture a table's variable that it gets as an argument.

    TensorFlow would otherwise pass a placeholder. That would not be recognised as a table, and its
    gradient would be reduced.
    """

    def __init__(self, variable: Variable) -> None:
        self._variable = variable
        # TensorFlow makes the captured handle of an argument an input.
        self._handles = [variable.handle] if isinstance(variable, tf.Variable) else []

    def is_subtype_of(self, other: object) -> bool:
        return bool(self == other)

    def most_specific_common_supertype(self, others: Sequence[object]) -> "_ByIdentity | None":
        return self if all(self == other for other in others) else None

    def placeholder_value(self, placeholder_context: object) -> Variable:
        for handle in self._handles:
            capture(graph_of_placeholders(placeholder_context), handle)
        return self._variable

    def to_tensors(self, value: Variable) -> list[Tensor]:
        return self._handles

    def flatten(self) -> list[tf.TensorSpec]:
        return [tf.TensorSpec([], tf.resource) for _ in self._handles]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other._variable is self._variable

    def __hash__(self) -> int:
        return id(self._variable)


def _shard(variable: Variable) -> TensorFlowShard:
    shard = shard_of(variable)
    assert shard is not None
    return shard


def _refuse_index(shard: TensorFlowShard) -> NoReturn:
    raise ValueError(
        f"an index or tf.gather would reach only this rank's shard of table {shard.name!r}, by "
        "position: use all2all_dense_embedding, or export for this rank's rows"
    )


@as_variable
class _Sharded:
    def __tf_tracing_type__(self, context: object) -> _ByIdentity:
        return _ByIdentity(self)

    def _checkpointed_children(
        self, save_type: str = "checkpoint", **_: object
    ) -> dict[str, object]:
        """Refuses a SavedModel, and a checkpoint that would lack some of the table's rows.

        TensorFlow calls it on everything that it saves or restores.
        """
        if save_type == "savedmodel":
            raise ValueError(NOT_EXPORTABLE)
        require_all_rows([self])
        return {}

    @property
    def size(self) -> list[int]:
        """How many rows this rank holds, and their width."""
        return [_shard(self).native.local_size(), _shard(self).width]

    @property
    def target_gpu(self) -> int:
        """The one rank that holds the table, or -1."""
        return int(_shard(self).native.placement.partition(":")[2] or -1)

    def sparse_read(self, indices: Tensor, name: str | None = None) -> Tensor:
        """`tf.gather` calls it. For an optimizer, the indices are positions in the shard."""
        shard = _shard(self)
        if not shard.is_external:
            return read_own(shard, indices)
        trains_replica = could_possibly_record() and _native.size() > 1
        if (shard.is_partial or trains_replica) and not shard.is_updating:
            _refuse_index(shard)
        return ResourceVariable.sparse_read(plain_of(self), indices, name)

    def gather_nd(self, indices: Tensor, name: str | None = None) -> Tensor:
        return tf.raw_ops.GatherNd(params=plain_of(self).value(), indices=indices, name=name)

    def __getitem__(self, index: object) -> Tensor:
        if _shard(self).is_partial:
            _refuse_index(_shard(self))
        return ResourceVariable.__getitem__(plain_of(self), index)

    def numpy(self) -> Any:
        return plain_of(self).read_value().numpy()


def _note_fill(shard: TensorFlowShard) -> None:
    """Records a checksum of the shard's first rows, for the ranks to compare.

    The checksum is 0 unless the rows look random, meaning that most values are distinct.
    """
    count = min(_COMPARED_ROWS, (shard.rows or 0) // _native.size())
    if count and shard.native.placement == "rows":
        rows = rows_at(shard.variable, tf.range(count))
        distinct = len(tf.unique(tf.reshape(rows, [-1])).y)
        is_random = distinct > max(1, count * shard.width // 2)
        checksum = _native.checksum([to_capsule(rows)]) % 2**64 if is_random else 0
        shard.native.set_fill_checksum(checksum)


def _guarding(write: Function) -> Function:
    @functools.wraps(write)
    def guarded(variable: Variable, *args: object, **kwargs: object) -> object:
        shard = _shard(variable)
        shard.require_writable()
        result = write(variable, *args, **kwargs)
        if write is ResourceVariable.assign and not shard.is_updating:
            at_each_run("after", functools.partial(_note_fill, shard))
        return result

    return guarded


def _by_position(write: Function) -> Function:
    """Guards a scatter. Optimizers that are not wrapped need only those that add or subtract."""

    @functools.wraps(write)
    def guarded(variable: Variable, *args: object, **kwargs: object) -> object:
        if (shard := _shard(variable)).is_partial and not shard.is_updating:
            raise ValueError(
                f"{write.__name__} would take ids for positions in this rank's shard of table "
                f"{shard.name!r}: use assign of roundel.tensorflow.sparse"
            )
        return write(variable, *args, **kwargs)

    return _guarding(guarded)


def _marking(read: Function) -> Function:
    @functools.wraps(read)
    def marking(variable: Variable) -> Tensor:
        if (shard := shard_of(variable)) is None:  # It is being built.
            return read(variable)
        shard.require_rows_in_variable()
        rows = read(variable)
        if shard.is_partial and not shard.is_updating:
            mark(rows, ShardMark(shard.name, "rows"))
        return rows

    return marking


class _PlainVariable(_Sharded, ResourceVariable):
    value = _marking(ResourceVariable.value)
    read_value = _marking(ResourceVariable.read_value)
    assign = _guarding(ResourceVariable.assign)
    assign_add = _guarding(ResourceVariable.assign_add)
    assign_sub = _guarding(ResourceVariable.assign_sub)
    scatter_add = _guarding(ResourceVariable.scatter_add)
    scatter_sub = _guarding(ResourceVariable.scatter_sub)
    scatter_update = _by_position(ResourceVariable.scatter_update)
    scatter_mul = _by_position(ResourceVariable.scatter_mul)
    scatter_div = _by_position(ResourceVariable.scatter_div)
    scatter_min = _by_position(ResourceVariable.scatter_min)
    scatter_max = _by_position(ResourceVariable.scatter_max)
    scatter_nd_update = _by_position(ResourceVariable.scatter_nd_update)
    scatter_nd_add = _by_position(ResourceVariable.scatter_nd_add)
    scatter_nd_sub = _by_position(ResourceVariable.scatter_nd_sub)

    def __deepcopy__(self, memo: dict[int, object]) -> object:
        require_all_rows([self])
        return super().__deepcopy__(memo)

    def __reduce__(self) -> Any:
        require_all_rows([self])
        return super().__reduce__()


if IS_KERAS_3:

    @as_keras_variable
    class _KerasVariable(_Sharded, tf.keras.Variable, tf.Module):
        """Keras 3 tracks only its own variables, and a tf.Module searches only modules."""

        def _make_stored_value(self, value: Tensor) -> None:
            plain = _PlainVariable(value, trainable=self.trainable, name=self.name)
            self.__dict__[STORED_VALUE] = plain
            self.__dict__.update(slot_key_of(plain))


def variable_for(shard: TensorFlowShard, value: Tensor, trainable: bool) -> Variable:
    hook_keras()
    hook_keras_2()
    hook_lookups()
    hook_parts()
    read_in_python(_PlainVariable)
    name = "".join(c if c.isascii() and c.isalnum() else "_" for c in f"sharded_{shard.name}")
    if IS_KERAS_3:
        variable = _KerasVariable(
            lambda *_, **__: value, tuple(value.shape), "float32", trainable, False, name=name
        )
        plain = variable.value
    else:
        variable = plain = _PlainVariable(value, trainable=trainable, name=name)
    plain.__dict__["_roundel_table"] = shard  # The variable keeps the table alive.
    shard.adopt(variable)
    return variable
