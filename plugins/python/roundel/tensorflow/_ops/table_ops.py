"""Runs the actions of plugins/tensorflow/tables.cpp."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from roundel.sparse._shard import Shard
from roundel.tensorflow._ops.loader import on_cpu, ops
from roundel.tensorflow._types import Tensor
from roundel.tensorflow._xla.ffi import is_compiling, refuse_compilation


def number(value: Tensor | float) -> Tensor:
    return (
        tf.cast(value, tf.float64) if tf.is_tensor(value) else tf.constant(float(value), tf.float64)
    )


def act(
    action: str, inputs: Sequence[Tensor], outputs: Sequence[tf.DType] = (), **fields: object
) -> list[Tensor]:
    """Runs one action. Extra inputs are ignored, and serve to make a tape record the op."""
    if is_compiling():
        refuse_compilation("sharded table", "the ids of all ranks decide its shapes")
    if not tf.compat.v1.executing_eagerly_outside_functions():
        raise NotImplementedError(
            "sharded tables need eager execution or tf.function, not a Session"
        )
    request = np.frombuffer(json.dumps({"action": action, **fields}).encode(), np.uint8)
    with on_cpu():
        results: list[Tensor] = ops.roundel_sparse(request, list(inputs), U=list(outputs))
    return results


def fields_of(op: tf.Operation) -> Any:
    return json.loads(tf.get_static_value(op.inputs[0]).tobytes())


def ids_of(shards: Sequence[Shard]) -> list[int]:
    return [shard.native.id for shard in shards]
