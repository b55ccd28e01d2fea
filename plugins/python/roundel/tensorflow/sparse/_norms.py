"""Refuses TensorFlow's norms of a table's gradient, of which each rank has only a part.

A tape marks the gradient's indices, which stay the same when a program scales its values.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from roundel import _native
from roundel.common._types import Function
from roundel.tensorflow._compat import wrap_in_place
from roundel.tensorflow._graph.call_hooks import Call, around_calls, note_on
from roundel.tensorflow._shard import shard_of
from roundel.tensorflow._types import Gradient, Tensor

_MARK = "_roundel_part_of"


def _carrier(gradient: Gradient) -> Tensor:
    return gradient.indices if isinstance(gradient, tf.IndexedSlices) else gradient


def _table_behind(tensor: Tensor) -> str | None:
    while not hasattr(tensor, _MARK) and tf.is_symbolic_tensor(tensor):
        if tensor.op.type != "Identity":
            break
        tensor = tensor.op.inputs[0]
    return getattr(tensor, _MARK, None)


def _refuse_part(tensor: Tensor) -> None:
    """If the tensor is a function's argument, each call of the function repeats this check."""
    if (name := _table_behind(tensor)) is not None:
        raise ValueError(
            f"this norm would see only this rank's part of the gradient of table {name!r}: use "
            "clip_by_global_norm(gradients, variables, clip_norm) of roundel.tensorflow.sparse, "
            "which also returns the norm"
        )
    if tf.is_symbolic_tensor(tensor) and tensor.op.type == "Placeholder":
        note_on(tensor.graph, "_roundel_measured", set()).add(tensor.op)


def _follow_call(
    graph: tf.Graph, arguments: Sequence[Tensor], _is_eager: bool, call: Call
) -> Sequence[Tensor]:
    if measured := getattr(graph, "_roundel_measured", None):
        for inner, outer in zip(graph.inputs, arguments, strict=False):
            if inner.op in measured:
                _refuse_part(outer)
    if (parts := getattr(graph, "_roundel_parts", None)) is None:
        names = enumerate(map(_table_behind, graph.outputs))
        parts = graph._roundel_parts = [(index, name) for index, name in names if name]
    outputs = call()
    for index, name in parts:
        setattr(outputs[index], _MARK, name)
    return outputs


def _marking(differentiate: Function) -> Function:
    @functools.wraps(differentiate)
    def marking(tape: object, target: object, sources: object, *args: Any, **kwargs: Any) -> object:
        gradients = differentiate(tape, target, sources, *args, **kwargs)
        pairs = zip(tf.nest.flatten(sources), tf.nest.flatten(gradients), strict=False)
        for source, gradient in pairs:
            shard = None if gradient is None else shard_of(source)
            if shard and shard.native.placement != "replicated" and _native.size() > 1:
                setattr(_carrier(gradient), _MARK, shard.name)
        return gradients

    return tf.autograph.experimental.do_not_convert(marking)  # type: ignore[no-any-return]


def _densify(
    gradient: tf.IndexedSlices, dtype: object = None, name: object = None, as_ref: bool = False
) -> Tensor:
    """Hands the mark on to the dense form of a gradient."""
    table = getattr(gradient.indices, _MARK, None)
    if table is None:
        return NotImplemented
    dense = tf.math.unsorted_segment_sum(gradient.values, gradient.indices, gradient.dense_shape[0])
    setattr(dense, _MARK, table)
    return dense


def _checking_all(global_norm: Function) -> Function:
    @functools.wraps(global_norm)
    def checking(t_list: Iterable[Gradient | None], *args: object, **kwargs: object) -> object:
        for gradient in t_list if isinstance(t_list, Sequence) else ():
            _refuse_part(_carrier(gradient))
        return global_norm(t_list, *args, **kwargs)

    return checking


def _checking_one(clip_by_norm: Function) -> Function:
    @functools.wraps(clip_by_norm)
    def checking(t: Gradient, clip_norm: object, axes: Any = None, name: object = None) -> object:
        is_by_row = isinstance(axes, int | list | tuple) and tf.nest.flatten(axes) in ([1], [-1])
        if not is_by_row:
            _refuse_part(_carrier(t))
        return clip_by_norm(t, clip_norm, axes, name)

    return checking


@functools.cache
def hook_norms() -> None:
    tf.GradientTape.gradient = _marking(tf.GradientTape.gradient)
    tf.register_tensor_conversion_function(tf.IndexedSlices, _densify, priority=1)
    wrap_in_place(tf.linalg.global_norm, _checking_all)  # tf.clip_by_global_norm calls it.
    wrap_in_place(tf.clip_by_norm, _checking_one)
    around_calls(_follow_call)
