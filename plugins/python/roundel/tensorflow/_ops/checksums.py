"""Compares tensors across ranks without sending them."""

from collections.abc import Sequence

import tensorflow as tf

from roundel.common._mirroring.verification import DRIFTED
from roundel.common._ops import Max, Request
from roundel.common._process_sets import Ranks
from roundel.common._variables import name_of
from roundel.tensorflow._graph.control_flow import refuse, require
from roundel.tensorflow._ops.dispatch import run
from roundel.tensorflow._ops.loader import on_cpu
from roundel.tensorflow._ops.rank_ops import rank_op
from roundel.tensorflow._types import Gradient, Tensor, Variable
from roundel.tensorflow._xla.ffi import is_compiling

_ODD = 0x5851F42D4C957F2D


def _compiled_checksum(value: Tensor) -> Tensor:
    """XLA has no fingerprints. This mixes each element's bits with its position, and sums them."""
    if value.dtype.is_complex:
        value = tf.stack([tf.math.real(value), tf.math.imag(value)])
    if value.dtype.is_floating:
        value = tf.bitcast(value, {2: tf.int16, 4: tf.int32, 8: tf.int64}[value.dtype.size])
    bits = tf.cast(tf.reshape(value, [-1]), tf.int64)
    mixed = (bits + tf.range(tf.size(bits, tf.int64)) * _ODD) * _ODD
    return tf.reduce_sum((mixed ^ tf.bitwise.right_shift(mixed, 31)) * _ODD)


def checksum(value: Gradient | Variable) -> Tensor:
    """Returns an int64 hash of the value's bits."""
    if isinstance(value, tf.IndexedSlices):
        return checksum(value.values) ^ checksum(value.indices)
    if is_compiling():
        return _compiled_checksum(tf.stop_gradient(tf.convert_to_tensor(value)))
    with on_cpu():
        digest = tf.fingerprint(tf.reshape(tf.convert_to_tensor(value), [1, -1]))
        return tf.bitcast(digest[0], tf.int64)


def are_equal(values: Sequence[Gradient | Variable], ranks: Ranks) -> Tensor:
    """Returns a boolean for each value: whether it is the same on all ranks."""
    sums = tf.stack([checksum(value) for value in values])
    request = Request("allreduce", "roundel.checksums", ranks, Max)
    highest, inverted_lowest = run(request, [sums, tf.bitwise.invert(sums)])
    return tf.equal(highest, tf.bitwise.invert(inverted_lowest))


def assert_mirrored(
    variables: Sequence[Variable], ranks: Ranks, *when: str | Tensor
) -> tf.Operation | None:
    """Returns an op that fails on all ranks if the variables differ. `when` joins its message."""
    if is_compiling():
        return refuse(~are_equal(variables, ranks), f"{DRIFTED}:", variables) if variables else None
    own = tf.stack([tf.cast(rank_op(), tf.int64), *map(checksum, variables)])
    [table] = run(Request("allgather", "roundel.mirrored", ranks), [own[None]])
    differs = tf.where(tf.not_equal(table[:, 1:], table[:1, 1:]))
    names = tf.gather([name_of(variable) for variable in variables] or [""], differs[:, 1])
    holders = tf.strings.as_string(tf.gather(table[:, 0], differs[:, 0]))
    message = [
        DRIFTED, *when,
        "These differ from rank", table[0, 0], names + " on rank " + holders,
    ]  # fmt: skip
    return require(tf.equal(tf.size(differs), 0), *message)
