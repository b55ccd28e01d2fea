"""Refuses TensorFlow's calls that would take this rank's part of a table for the whole."""

import functools
from collections.abc import Iterable, Sequence

import tensorflow as tf

from roundel.common._types import Function
from roundel.tensorflow._compat import wrap_graph_gradients, wrap_in_place
from roundel.tensorflow._graph.marks import check_at_each_call, follow_through_calls
from roundel.tensorflow._graph.table_parts import (
    PART_OF,
    ShardMark,
    mark,
    marked_tensor_of,
    part_message,
    part_of,
)
from roundel.tensorflow._tables.edits import UNEDITED, note_gradient
from roundel.tensorflow._tables.shard import shard_of
from roundel.tensorflow._types import Gradient, Tensor


def _refuse(value: object) -> None:
    if hasattr(value, "assign") and (shard := shard_of(value)):
        shard.require_rows_in_variable()
        if shard.is_partial:
            raise ValueError(part_message(shard.name))
    elif (part := part_of(value)) and part.kind != "statistic":
        raise ValueError(part_message(part.table))


def _refuse_parts(*values: object) -> None:
    for value in values:
        check_at_each_call(marked_tensor_of(value), PART_OF, _refuse)


def _marking(differentiate: Function, position: int) -> Function:
    """Wraps a function that computes gradients, to count and mark those of tables.

    `position` is the index of its `sources` argument.
    """

    @functools.wraps(differentiate)
    def marking(*args: object, **kwargs: object) -> object:
        gradients = differentiate(*args, **kwargs)
        sources = args[position] if len(args) > position else kwargs.get("sources")
        pairs = zip(tf.nest.flatten(sources), tf.nest.flatten(gradients), strict=False)
        for source, gradient in pairs:
            if gradient is not None and (shard := shard_of(source)):
                shard.plain_gradients += 1
                note_gradient(gradient, shard)
                parts = tf.nest.flatten(gradient, expand_composites=True)[:2]
                for tensor in parts if shard.is_partial else ():
                    mark(tensor, ShardMark(shard.name, "gradient"))
        return gradients

    return tf.autograph.experimental.do_not_convert(marking)  # type: ignore[no-any-return]


def _densify(
    gradient: tf.IndexedSlices, dtype: object = None, name: object = None, as_ref: bool = False
) -> Tensor:
    """Hands the mark on to the dense form of a gradient."""
    if (part := part_of(gradient)) is None:
        return NotImplemented
    dense = tf.math.unsorted_segment_sum(gradient.values, gradient.indices, gradient.dense_shape[0])
    setattr(dense, PART_OF, part)
    return dense


def _checking_list(global_norm: Function) -> Function:
    @functools.wraps(global_norm)
    def checking(t_list: Iterable[Gradient | None], *args: object, **kwargs: object) -> object:
        if isinstance(t_list, Sequence):
            _refuse_parts(*t_list)
        return global_norm(t_list, *args, **kwargs)

    return checking


def _checking_norm(norm: Function, axis_name: str) -> Function:
    """Wraps a norm function to refuse one rank's part of a table.

    Per-row norms are correct on a part, so they are allowed. The axis is the third argument.
    """

    @functools.wraps(norm)
    def checking(*args: object, **kwargs: object) -> object:
        axes = args[2] if len(args) > 2 else kwargs.get(axis_name)
        if not (isinstance(axes, int | list | tuple) and tf.nest.flatten(axes) in ([1], [-1])):
            _refuse_parts(*args, *kwargs.values())
        return norm(*args, **kwargs)

    return checking


def _checking_arguments(function: Function) -> Function:
    @functools.wraps(function)
    def checking(*args: object, **kwargs: object) -> object:
        _refuse_parts(*args, *kwargs.values())
        return function(*args, **kwargs)

    return checking


@functools.cache
def hook_parts() -> None:
    tf.GradientTape.gradient = _marking(tf.GradientTape.gradient, 2)
    wrap_graph_gradients(functools.partial(_marking, position=1))
    tf.register_tensor_conversion_function(tf.IndexedSlices, _densify, priority=1)
    wrap_in_place(tf.linalg.global_norm, _checking_list)  # tf.clip_by_global_norm calls it.
    wrap_in_place(tf.clip_by_norm, functools.partial(_checking_norm, axis_name="axes"))
    wrap_in_place(tf.compat.v1.norm, functools.partial(_checking_norm, axis_name="axis"))
    for product in (tf.matmul, tf.einsum, tf.transpose):
        wrap_in_place(product, _checking_arguments)
    follow_through_calls(PART_OF)
    follow_through_calls(UNEDITED)
