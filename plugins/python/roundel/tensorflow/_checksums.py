"""Compares tensors across ranks without sending them."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from roundel.common._keras.variables import name_of
from roundel.common._mirror import DRIFTED
from roundel.common._ops import Max, Request
from roundel.common._process_sets import Ranks
from roundel.tensorflow._flow import require
from roundel.tensorflow._library import Tensor, on_cpu, run
from roundel.tensorflow._place import rank_op
from roundel.tensorflow._xla import is_compiling, refuse_if


def checksum(value: Any) -> Tensor:
    """An int64, of the bits of a tensor, a variable or IndexedSlices."""
    if isinstance(value, tf.IndexedSlices):
        return checksum(value.values) ^ checksum(value.indices)
    with on_cpu():
        digest = tf.fingerprint(tf.reshape(tf.convert_to_tensor(value), [1, -1]))
        return tf.bitcast(digest[0], tf.int64)


def are_equal(values: Sequence[Any], ranks: Ranks) -> Tensor:
    """For each value, whether all ranks have the same."""
    sums = tf.stack([checksum(value) for value in values])
    request = Request("allreduce", "roundel.checksums", ranks, Max)
    highest, inverted_lowest = run(request, [sums, tf.bitwise.invert(sums)])
    return tf.equal(highest, tf.bitwise.invert(inverted_lowest))


def _differ_anywhere(variables: Sequence[Any], ranks: Ranks) -> Tensor:
    """XLA has no fingerprints, so this sends the variables."""
    values = [tf.stop_gradient(tf.convert_to_tensor(variable)) for variable in variables]
    values = [
        tf.stack([tf.math.real(v), tf.math.imag(v)]) if v.dtype.is_complex else v for v in values
    ]
    request = Request("allreduce", "roundel.mirrored", ranks, Max)
    pairs = zip(values, run(request, values), strict=True)
    # A NaN wins the maximum, so the ranks that lack it notice.
    differs = [tf.reduce_any(tf.not_equal(own, top) & tf.equal(own, own)) for own, top in pairs]
    return run(request, [tf.stack([*differs, False])])[0]


def assert_mirrored(variables: Sequence[Any], ranks: Ranks, *when: Any) -> Any:
    """The op that fails on all ranks if the variables differ."""
    if is_compiling():
        names = list(map(name_of, variables))
        return refuse_if(_differ_anywhere(variables, ranks), f"{DRIFTED}:", names)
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
