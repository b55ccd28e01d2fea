"""Runs the actions of plugins/tensorflow/tables.cpp."""

import contextlib
import json
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from roundel.common._lifecycle import before_shutdown
from roundel.sparse._shard import Shard, all_shards
from roundel.tensorflow._compat import in_input_pipeline, in_save_context
from roundel.tensorflow._graph.call_hooks import Call, around_calls, function_graph, note_on
from roundel.tensorflow._ops.loader import on_cpu, ops
from roundel.tensorflow._types import Tensor
from roundel.tensorflow._xla.ffi import is_compiling, refuse_compilation


def number(value: Tensor | float) -> Tensor:
    return (
        tf.cast(value, tf.float64) if tf.is_tensor(value) else tf.constant(float(value), tf.float64)
    )


NOT_EXPORTABLE = (
    "a SavedModel cannot hold a sharded table, whose lookups need the other ranks: export what "
    "roundel.keras.to_local(model) returns"
)
_SAME_DEVICES = (
    "Each table must lie on a GPU on all ranks, or on none: create it in the same tf.device scope, "
    "and see whether a rank has warned that it cannot use NCCL."
)

_ended: weakref.WeakSet[Shard] = weakref.WeakSet()


@before_shutdown
def _end_tables() -> None:
    _ended.update(all_shards())


def _require_alive(shards: Collection[Shard]) -> None:
    """Raises if a table has ended with `shutdown()`, since a new table may now have its id.

    In a graph, it also records the tables so that the graph's callers repeat the check.
    """
    for shard in filter(_ended.__contains__, shards if _ended else ()):
        raise RuntimeError(
            f"table {shard.name!r} ended with shutdown(): make it anew after init(), and also each "
            "tf.function that uses it"
        )
    if not tf.executing_eagerly():
        note_on(function_graph(), "_roundel_tables", set()).update(shards)


def require_no_session() -> None:
    if not tf.compat.v1.executing_eagerly_outside_functions():
        raise NotImplementedError(
            "sharded tables need eager execution or tf.function, not a Session"
        )


def _require_own_turn() -> None:
    """Raises where ranks could run table ops in different orders, such as inside tf.data.

    In a graph, it also marks the graph so that its callers repeat the check.
    """
    if in_input_pipeline():
        raise RuntimeError(
            "a sharded table cannot be used inside tf.data or a py_function, whose threads would "
            "race with the training step: let the dataset give ids, and look them up in the step"
        )
    if not tf.executing_eagerly():
        if in_save_context():
            raise ValueError(NOT_EXPORTABLE)
        function_graph()._roundel_uses_tables = True


@contextlib.contextmanager
def explaining_devices() -> Iterator[None]:
    """Adds the remedy to the errors that ranks get if they have a table on different devices."""
    try:
        yield
    except tf.errors.FailedPreconditionError as error:
        text, uses_gpu = error.message, any(getattr(s, "is_on_gpu", False) for s in all_shards())
        differs_in_all = "Mismatched alltoall 'roundel.sparse.rows'" in text
        may_differ_in_some = uses_gpu and text.count("looks rows up in") > 1
        if _SAME_DEVICES in text or not (differs_in_all or may_differ_in_some):
            raise
        raise type(error)(error.node_def, error.op, f"{text}\n{_SAME_DEVICES}") from None


@around_calls
def _check_call(
    graph: tf.Graph, _arguments: Sequence[Tensor], _is_eager: bool, call: Call
) -> Sequence[Tensor]:
    if hasattr(graph, "_roundel_uses_tables"):
        _require_own_turn()
    if not (shards := getattr(graph, "_roundel_tables", None)):
        return call()
    _require_alive(shards)
    with explaining_devices():
        return call()


def act(
    action: str, inputs: Sequence[Tensor], outputs: Sequence[tf.DType] = (), **fields: object
) -> list[Tensor]:
    """Runs one action. Extra inputs are ignored, and serve to make a tape record the op."""
    if is_compiling():
        refuse_compilation("sharded table", "the ids of all ranks decide its shapes")
    require_no_session()
    if action in ("route", "read"):
        _require_own_turn()
    request = np.frombuffer(json.dumps({"action": action, **fields}).encode(), np.uint8)
    with on_cpu():
        results: list[Tensor] = ops.roundel_sparse(request, list(inputs), U=list(outputs))
    return results


def fields_of(op: tf.Operation) -> Any:
    return json.loads(tf.get_static_value(op.inputs[0]).tobytes())


def ids_of(shards: Sequence[Shard]) -> list[int]:
    _require_alive(shards)
    return [shard.native.id for shard in shards]
