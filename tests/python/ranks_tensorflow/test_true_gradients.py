"""Gradients through collectives."""

import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import roundel.tensorflow as hvd
import true_gradients
from roundel.common._horovod import with_horovod_factors


def gradient_of(call, x, weights):
    x = tf.constant(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = tf.reduce_sum(call(x + 0) * weights)  # An input that the op may overwrite.
    return tape.gradient(loss, x)


@pytest.mark.parametrize(("kind", "op"), true_gradients.CASES)
def test_they_are_those_of_one_process(run, kind, op):
    call, x, weights, expected = true_gradients.case(hvd, kind, op)
    assert_allclose(run(lambda: gradient_of(call, x, weights)), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "op", "power"),
    [("allgather", None, -1), ("broadcast", None, -1), ("reducescatter", "Sum", 1)],
)
def test_horovods_modules_keep_its_factors(run, kind, op, power):
    call, x, weights, true = true_gradients.case(with_horovod_factors(hvd), kind, op)
    assert_allclose(
        run(lambda: gradient_of(call, x, weights)), true * hvd.size() ** power, atol=1e-4
    )
