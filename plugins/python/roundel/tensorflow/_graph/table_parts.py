"""Marks the tensors that have only this rank's part of a table or of its gradient.

Each op hands the mark on, eagerly and in a trace. That costs it a callback, so it starts when a
tensor is marked, and ends when the tables have been stepped.
"""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import tensorflow as tf

from roundel.tensorflow._compat import add_op_callback, discard_op_callback, eager_mode
from roundel.tensorflow._graph.call_hooks import outside
from roundel.tensorflow._graph.marks import check_at_each_call, mark_behind
from roundel.tensorflow._types import Gradient, Tensor

PART_OF = "_roundel_part_of"
_REDUCTIONS = ("Sum", "Mean", "Max", "Min", "Prod", "EuclideanNorm")
# Collectives see all ranks. The outputs of calls and of control flow are unrelated to each other.
_OPAQUE = ("Roundel", "__", "Stateful", "Stateless", "PartitionedCall", "If", "While", "Case")

_unstepped: set[str] = set()


class ShardMark(NamedTuple):
    table: str
    kind: Literal["rows", "gradient", "statistic"]
    """A statistic, such as a norm, is reduced over the rows of a gradient."""


def mark(tensor: Tensor, part: ShardMark) -> None:
    setattr(tensor, PART_OF, part)
    if part.kind == "gradient":
        _unstepped.add(part.table)
    with eager_mode():  # Outside eager mode, TensorFlow would report only the ops on its fast path.
        add_op_callback(_after_op)


def note_step(tables: Iterable[str]) -> None:
    _unstepped.difference_update(tables)
    if not _unstepped:
        discard_op_callback(_after_op)


def marked_tensor_of(value: object) -> Tensor:
    """Returns the tensor that carries the value's mark.

    For IndexedSlices that is the indices, which stay the same when a program scales the gradient.
    """
    return value.indices if isinstance(value, tf.IndexedSlices) else value


def part_of(value: object) -> ShardMark | None:
    part = mark_behind(outside(marked_tensor_of(value)), PART_OF)
    return part if isinstance(part, ShardMark) else None


def part_message(table: str) -> str:
    return (
        f"this call would see only this rank's part of table {table!r}, or of its gradient. "
        "With roundel.tensorflow.sparse, read rows with a lookup or gather, and for gradients "
        "use clip_by_global_norm(gradients, variables, clip_norm), which also returns the norm"
    )


def _refuse_reduction(tensor: Tensor) -> None:
    if (part := part_of(tensor)) and part.kind == "gradient":
        raise ValueError(
            f"the gradient of table {part.table!r} is already summed over the ranks, and each has "
            "other rows of it: leave it out of this reduction, with filter_variables"
        )


def require_reducible(value: Gradient) -> None:
    check_at_each_call(marked_tensor_of(value), PART_OF, _refuse_reduction)


def _is_along_rows(tensor: Tensor, axes: Tensor) -> bool:
    known = tf.get_static_value(axes)
    return known is not None and any(a in (0, -(tensor.shape.rank or 0)) for a in np.ravel(known))


def _uses_positions(
    kind: str, attrs: Sequence[Any], inputs: Sequence[Tensor], result: Tensor
) -> bool:
    """Whether the op takes or gives numbers of rows, which a program would take for ids."""
    if kind in ("GatherV2", "ArgMax", "ArgMin"):
        return _is_along_rows(inputs[0], inputs[-1])
    if kind == "StridedSlice":
        # Bit 0 is the first index. In a graph, each mask is in the field `i` of a proto.
        masks = {k: getattr(v, "i", v) for k, v in zip(attrs[::2], attrs[1::2], strict=True)}
        is_colon = masks["begin_mask"] & masks["end_mask"]
        return not (is_colon | masks["ellipsis_mask"] | masks["new_axis_mask"]) & 1
    if kind == "Slice":
        return not inputs[0].shape[:1].is_compatible_with(result.shape[:1])
    if kind == "TopKV2":
        return bool(inputs[0].shape.rank == 1)
    return kind.startswith(("GatherNd", "SparseSegment", "SparseTensorDenseMatMul"))


def _hand_on(kind: str, attrs: Sequence[Any], inputs: Sequence[Tensor], result: Tensor) -> None:
    floats = [tensor for tensor in inputs if tensor.dtype.is_floating]
    parts = {part.kind: part for part in map(part_of, floats) if part}
    if "statistic" in parts and "gradient" in parts:
        raise ValueError(part_message(parts["statistic"].table))
    if "rows" in parts and _uses_positions(kind, attrs, inputs, result):
        raise ValueError(part_message(parts["rows"].table))
    part = parts.get("statistic") or parts.get("gradient") or parts.get("rows")
    if part is None or not result.dtype.is_floating:
        return
    is_number = result.shape.rank == 0
    reduces_rows = kind in _REDUCTIONS and _is_along_rows(*inputs)
    if part.kind == "gradient" and (is_number or reduces_rows):
        part = ShardMark(part.table, "statistic")
    # A scalar computed from rows may be a regularization penalty, which gets its own error.
    if not (part.kind == "rows" and is_number):
        setattr(result, PART_OF, part)


def _after_op(
    op_type: str | bytes,
    inputs: Sequence[Tensor],
    attrs: Sequence[Any],
    outputs: Sequence[Tensor] | None,
) -> None:
    if tf.executing_eagerly() and not any(hasattr(tensor, PART_OF) for tensor in inputs):
        return
    if not (kind := tf.compat.as_str_any(op_type)).startswith(_OPAQUE):
        for index, output in enumerate(outputs or ()):
            _hand_on(kind, attrs, [inputs[index]] if kind == "IdentityN" else inputs, output)
