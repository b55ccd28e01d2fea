"""Makes a table's variable."""

import warnings
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from roundel.common._keras._compat import STORED_VALUE
from roundel.tensorflow._compat import ResourceVariable
from roundel.tensorflow._shard import TensorFlowShard
from roundel.tensorflow._types import Tensor, Variable
from roundel.tensorflow.sparse._keras_hooks import IS_KERAS_3, hook_keras, missing_rows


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

    def placeholder_value(self, placeholder_context: Any) -> Variable:
        for handle in self._handles:
            placeholder_context.context_graph.capture(handle)
        return self._variable

    def to_tensors(self, value: Variable) -> list[Tensor]:
        return self._handles

    def flatten(self) -> list[tf.TensorSpec]:
        return [tf.TensorSpec([], tf.resource) for _ in self._handles]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other._variable is self._variable

    def __hash__(self) -> int:
        return id(self._variable)


class _Sharded:
    def __tf_tracing_type__(self, context: object) -> _ByIdentity:
        return _ByIdentity(self)

    def _trackable_children(self, *args: object, **kwargs: object) -> dict[str, object]:
        if message := missing_rows(self):
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return {}


class _PlainVariable(_Sharded, ResourceVariable):
    pass


if IS_KERAS_3:

    class _KerasVariable(_Sharded, tf.keras.Variable, tf.Module):
        """Keras 3 tracks only its own variables, and a tf.Module searches only modules."""

        def _initialize(self, value: Tensor) -> None:
            plain = _PlainVariable(value, trainable=self.trainable, name=self.name)
            self.__dict__[STORED_VALUE] = plain


def variable_for(shard: TensorFlowShard, value: Tensor, trainable: bool) -> Variable:
    hook_keras()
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
