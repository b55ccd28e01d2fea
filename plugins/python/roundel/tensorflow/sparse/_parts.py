"""Refuses TensorFlow's calls that would take this rank's part of a table for the whole.

Reading a shard marks the result. A tape marks a gradient's values, and also its indices, which stay
the same when a program scales the values.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from roundel.common._types import Function
from roundel.tensorflow._compat import wrap_in_place
from roundel.tensorflow._graph.marks import check_at_each_call, follow_through_calls, mark_behind
from roundel.tensorflow._shard import shard_of
from roundel.tensorflow._table_gradients import PART_OF, marked_like
from roundel.tensorflow._types import Gradient, Tensor


def _table_behind(value: object) -> object:
    """Returns the name of the table of which the variable or the tensor has a part, or None."""
    if hasattr(value, "assign") and (shard := shard_of(value)):
        shard.require_rows_in_variable()  # An eager op may read it without Python.
        return shard.name if shard.is_partial else None
    return mark_behind(_carrier(value), PART_OF)


def _carrier(value: object) -> Tensor:
    return value.indices if isinstance(value, tf.IndexedSlices) else value


def _refuse(value: object) -> None:
    if name := _table_behind(value):
        raise ValueError(
            f"this call would see only this rank's part of table {name!r}, or of its gradient. "
            "With roundel.tensorflow.sparse, read rows with a lookup or gather, and for gradients "
            "use clip_by_global_norm(gradients, variables, clip_norm), which also returns the norm"
        )


def _refuse_parts(*values: object) -> None:
    for value in values:
        check_at_each_call(_carrier(value), PART_OF, _refuse)


def _marking(differentiate: Function) -> Function:
    @functools.wraps(differentiate)
    def marking(tape: object, target: object, sources: object, *args: Any, **kwargs: Any) -> object:
        gradients = differentiate(tape, target, sources, *args, **kwargs)
        pairs = zip(tf.nest.flatten(sources), tf.nest.flatten(gradients), strict=False)
        for source, gradient in pairs:
            if gradient is not None and (shard := shard_of(source)):
                shard.plain_gradients += 1
                parts = tf.nest.flatten(gradient, expand_composites=True)[:2]
                for tensor in parts if shard.is_partial else ():
                    setattr(tensor, PART_OF, shard.name)
        return gradients

    return tf.autograph.experimental.do_not_convert(marking)  # type: ignore[no-any-return]


def _densify(
    gradient: tf.IndexedSlices, dtype: object = None, name: object = None, as_ref: bool = False
) -> Tensor:
    """Hands the mark on to the dense form of a gradient."""
    if not hasattr(gradient.indices, PART_OF):
        return NotImplemented
    dense = tf.math.unsorted_segment_sum(gradient.values, gradient.indices, gradient.dense_shape[0])
    return marked_like(dense, gradient.indices)


def _checking_list(global_norm: Function) -> Function:
    @functools.wraps(global_norm)
    def checking(t_list: Iterable[Gradient | None], *args: object, **kwargs: object) -> object:
        if isinstance(t_list, Sequence):
            _refuse_parts(*t_list)
        return global_norm(t_list, *args, **kwargs)

    return checking


def _checking_norm(norm: Function, axis_name: str) -> Function:
    """Each row's own norm is right. The axis is the third argument."""

    @functools.wraps(norm)
    def checking(*args: Any, **kwargs: Any) -> object:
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


def _passing_on(function: Function) -> Function:
    @functools.wraps(function)
    def passing(*args: object, **kwargs: object) -> object:
        result = function(*args, **kwargs)
        for name in filter(None, map(_table_behind, (*args, *kwargs.values()))):
            setattr(result, PART_OF, name)
        return result

    return passing


@functools.cache
def hook_parts() -> None:
    tf.GradientTape.gradient = _marking(tf.GradientTape.gradient)
    tf.register_tensor_conversion_function(tf.IndexedSlices, _densify, priority=1)
    wrap_in_place(tf.linalg.global_norm, _checking_list)  # tf.clip_by_global_norm calls it.
    wrap_in_place(tf.clip_by_norm, functools.partial(_checking_norm, axis_name="axes"))
    wrap_in_place(tf.compat.v1.norm, functools.partial(_checking_norm, axis_name="axis"))
    for product in (tf.matmul, tf.einsum, tf.transpose):
        wrap_in_place(product, _checking_arguments)
    for elementwise in (tf.where, tf.math.l2_normalize):
        wrap_in_place(elementwise, _passing_on)
    follow_through_calls(PART_OF)
