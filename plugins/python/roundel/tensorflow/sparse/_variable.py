"""Makes a table's variable, and has Keras treat it as sharded."""

import functools
import warnings
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from roundel.tensorflow._library import Tensor
from roundel.tensorflow._shard import TensorFlowShard, shard_of

keras = tf.keras
IS_KERAS_3 = hasattr(keras, "ops")


def _missing_rows(variable: Any) -> str | None:
    """Why a file with just this variable's value would not hold its table."""
    shard = shard_of(variable)
    if shard is None or (shard.is_external and shard.native.local_size() == shard.rows):
        return None
    return (
        f"this rank's variable does not hold all rows of the sharded table {shard.name!r}: use "
        "dump and load of roundel.tensorflow.sparse"
    )


class _ByIdentity(tf.types.experimental.TraceType):
    """Has a function capture the variable. A stand-in for an argument would not be known as a
    table's, and its gradient would be reduced."""

    def __init__(self, variable: Any) -> None:
        self._variable = variable
        # TensorFlow makes the captured handle of an argument an input.
        self._handles = [variable.handle] if isinstance(variable, tf.Variable) else []

    def is_subtype_of(self, other: Any) -> bool:
        return bool(self == other)

    def most_specific_common_supertype(self, others: Any) -> Any:
        return self if all(self == other for other in others) else None

    def placeholder_value(self, placeholder_context: Any) -> Any:
        for handle in self._handles:
            placeholder_context.context_graph.capture(handle)
        return self._variable

    def to_tensors(self, value: Any) -> list[Tensor]:
        return self._handles

    def flatten(self) -> list[Any]:
        return [tf.TensorSpec([], tf.resource) for _ in self._handles]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other._variable is self._variable

    def __hash__(self) -> int:
        return id(self._variable)


class _Sharded:
    def __tf_tracing_type__(self, context: Any) -> Any:
        return _ByIdentity(self)

    def _trackable_children(self, *args: Any, **kwargs: Any) -> Any:
        if message := _missing_rows(self):
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return {}


class _PlainVariable(_Sharded, ResourceVariable):
    pass


if IS_KERAS_3:

    class _KerasVariable(_Sharded, tf.keras.Variable, tf.Module):
        """Keras 3 finds only variables of its own kind, and a tf.Module looks only in modules."""

        def _initialize(self, value: Any) -> None:
            plain = _PlainVariable(value, trainable=self.trainable, name=self.name)
            self.__dict__["_value"] = plain


def _refusing_shards(method: Any) -> Any:
    @functools.wraps(method)
    def guarded(layer: Any, *args: Any, **kwargs: Any) -> Any:
        for variable in layer.weights:
            if message := _missing_rows(variable):
                raise ValueError(message)
        return method(layer, *args, **kwargs)

    return guarded


def _checking_optimizer(method: Any) -> Any:
    @functools.wraps(method)
    def checking(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        variables, *_ = *args, *kwargs.values()
        for shard in filter(None, map(shard_of, variables)):
            shard.require_support(optimizer)
        return method(optimizer, *args, **kwargs)

    return checking


def _warning_of_kept_rows(method: Any) -> Any:
    @functools.wraps(method)
    def warning(layer: Any, *args: Any, **kwargs: Any) -> Any:
        for shard in filter(None, map(shard_of, layer.weights)):
            if not shard.is_external:
                message = f"set_weights leaves the rows of table {shard.name!r} as they are"
                warnings.warn(f"{message}: use sparse.dump and load", RuntimeWarning, stacklevel=2)
        return method(layer, *args, **kwargs)

    return warning


def _noting_slots(method: Any) -> Any:
    @functools.wraps(method)
    def noting(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        slot = method(optimizer, *args, **kwargs)
        # Each Keras has other names for them, but the variable and the slot's name come first.
        variable, name, *_ = *args, *kwargs.values(), None
        if (shard := shard_of(variable)) is not None:
            shard.adopt_slot(optimizer, str(name or slot.name), slot)
        return slot

    return noting


@functools.cache
def _hook_keras() -> None:
    hooks = [
        (keras.layers.Layer, "save_own_variables", _refusing_shards),
        (keras.layers.Layer, "load_own_variables", _refusing_shards),
        (keras.layers.Layer, "set_weights", _warning_of_kept_rows),
        (keras.optimizers.Optimizer, "build", _checking_optimizer),
        (keras.optimizers.Optimizer, "add_variable_from_reference", _noting_slots),
    ]
    if not IS_KERAS_3:
        hooks.append((keras.optimizers.legacy.Optimizer, "add_slot", _noting_slots))
        # The saves of Keras 2 in its older formats pass no layer's method.
        hooks += [(keras.Model, name, _refusing_shards) for name in ("save", "save_weights")]
    for kind, name, hook in hooks:
        setattr(kind, name, hook(getattr(kind, name)))


def variable_for(shard: TensorFlowShard, value: Tensor, trainable: bool) -> Any:
    _hook_keras()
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
