"""A model, and data on which the ranks' shares add up to one process's batch."""

import contextlib

import numpy as np
import tensorflow as tf
from numpy.testing import assert_allclose

import roundel.tensorflow as hvd

ROWS = 6
SHAPES = {"table": (7, 3), "kernel": (3, 2), "bias": (2,), "unused": (2,)}


class Model(tf.Module):
    """Its table gets sparse gradients, and `unused` gets none."""

    def __init__(self, seed=0):
        random = np.random.default_rng(seed)
        self.table, self.kernel, self.bias, self.unused = (
            tf.Variable(random.normal(size=shape).astype(np.float32), name=name)
            for name, shape in SHAPES.items()
        )
        self.all = [self.table, self.kernel, self.bias, self.unused]

    def loss(self, ids, targets):
        outputs = tf.tanh(tf.gather(self.table, ids)) @ self.kernel + self.bias
        return tf.reduce_mean(tf.square(outputs - targets))

    def gradients(self, batch, wrap=lambda tape: tape, **options):
        with tf.GradientTape() as tape:
            loss = self.loss(*batch)
        return list(wrap(tape).gradient(loss, list(self.all), **options))


def batch(step, distributed):
    random = np.random.default_rng(100 + step)
    whole = random.integers(6, size=ROWS), random.normal(size=(ROWS, 2)).astype(np.float32)
    share = slice(hvd.rank(), None, hvd.size()) if distributed else slice(None)
    return tuple(tf.constant(part[share]) for part in whole)


@contextlib.contextmanager
def eagerly():
    """A reference takes few steps, so tracing it would take longer than running it."""
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(False)


def assert_like_one_process(train):
    """`train(distributed)` gives arrays or variables."""
    with eagerly():
        expected = train(False)
    actual = train(True)
    assert len(actual) == len(expected) > 0
    for ours, theirs in zip(actual, expected, strict=True):
        assert_allclose(np.array(ours), np.array(theirs), rtol=2e-4, atol=2e-6)


def wrapped(optimizer, distributed, **options):
    return hvd.DistributedOptimizer(optimizer, **options) if distributed else optimizer


def apply(optimizer, gradients, variables):
    pairs = [(g, v) for g, v in zip(gradients, variables, strict=True) if g is not None]
    return optimizer.apply_gradients(pairs)


def bytes_reduced():
    return hvd.stats()["collectives"]["allreduce"]["bytes"]
