"""Runs a program under Roundel's strategy and under another, and compares what it returns."""

import numpy as np
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import roundel.tensorflow as hvd

keras = tf.keras
ROWS, BATCH = 25, 12  # The last batch leaves all ranks but one without an example.
X = np.random.default_rng(0).normal(size=(ROWS, 3)).astype("f")
Y = np.random.default_rng(1).normal(size=(ROWS, 1)).astype("f")


def batches():
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(BATCH)


def replica_id():
    return tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, tf.int32)


def as_arrays(results):
    flat = tf.nest.flatten(results, expand_composites=True)
    return [each.numpy() if hasattr(each, "numpy") else each for each in flat]


def assert_same(actual, expected):
    assert len(actual) == len(expected) > 0
    for ours, theirs in zip(map(np.array, actual), map(np.array, expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if ours.dtype.kind == "f":
            assert_allclose(ours, theirs, rtol=2e-4, atol=2e-6)
        else:
            assert_array_equal(ours, theirs)


def _compare(program, oracle):
    expected = as_arrays(program(oracle))
    assert_same(as_arrays(program(hvd.MirroredStrategy())), expected)


def assert_like_tensorflows(program):
    # TensorFlow's default collectives fail once a process has had a second strategy.
    devices = [f"CPU:{index}" for index in range(hvd.size())]
    _compare(program, tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice()))


def assert_like_one_process(program):
    _compare(program, tf.distribute.get_strategy())
