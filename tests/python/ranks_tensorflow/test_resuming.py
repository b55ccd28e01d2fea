"""One rank restores a tf.train.Checkpoint, whose optimizers have yet to be built."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import roundel.tensorflow as hvd
from jobs import in_matrix
from models import apply

keras = tf.keras
IS_KERAS_2 = hasattr(keras.Model, "fit_generator")
X, Y = np.random.default_rng(0).normal(size=(2, 6, 2)).astype(np.float32)
DECAY = keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)
OPTIMIZERS = {
    "Adam": lambda: keras.optimizers.Adam(DECAY),
    "scaled": lambda: keras.mixed_precision.LossScaleOptimizer(
        keras.optimizers.SGD(0.1, 0.9), initial_scale=1.0, dynamic_growth_steps=2
    ),
}
if IS_KERAS_2:
    OPTIMIZERS["v1"] = lambda: tf.compat.v1.train.AdamOptimizer(0.1)
    OPTIMIZERS["legacy Adam"] = lambda: keras.optimizers.legacy.Adam(DECAY)
    OPTIMIZERS["legacy SGD"] = lambda: keras.optimizers.legacy.SGD(DECAY)


def network(seed, is_built=True):
    keras.utils.set_random_seed(seed)
    return keras.Sequential([keras.Input([2])] * is_built + [keras.layers.Dense(2, "tanh")])


class Job:
    """Two models of the same shapes, each with its optimizer."""

    def __init__(self, seed, make_optimizer):
        self.models = [network(seed), network(seed + 10)]
        self.optimizers = [make_optimizer(), make_optimizer()]
        self.checkpoint = tf.train.Checkpoint(models=self.models, optimizers=self.optimizers)

    def train(self, steps, compiled, distributed=False):
        share = slice(hvd.rank(), None, hvd.size()) if distributed else slice(None)

        @compiled
        def step():
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self.models[1](self.models[0](X[share])) - Y[share]) ** 2)
            tape = hvd.DistributedGradientTape(tape) if distributed else tape
            groups = [model.trainable_variables for model in self.models]
            for each in zip(self.optimizers, tape.gradient(loss, groups), groups, strict=True):
                apply(*each)

        for _ in range(steps):
            step()
        return np.concatenate([w.ravel() for model in self.models for w in model.get_weights()])


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_mirror_takes_deferred_restores(compiled, optimizer, tmp_path):
    whole, root = Job(0, OPTIMIZERS[optimizer]), hvd.size() - 1
    whole.train(3, compiled)
    job = Job(1 + hvd.rank(), OPTIMIZERS[optimizer])
    if hvd.rank() == root:
        job.checkpoint.restore(whole.checkpoint.save(tmp_path / "c"))
    hvd.mirror(job.models, job.optimizers, root, checkpoint=job.checkpoint)
    assert_allclose(job.train(3, compiled, True), whole.train(3, compiled), rtol=1e-4, atol=1e-6)


def test_a_later_restore_overrides_them(compiled, tmp_path):
    whole, job = Job(0, OPTIMIZERS["Adam"]), Job(1 + hvd.rank(), OPTIMIZERS["Adam"])
    for _ in range(2):
        whole.train(1, compiled)
        hvd.mirror(job.models, job.optimizers)
        job.checkpoint.restore(whole.checkpoint.save(tmp_path / "c"))
    assert_allclose(job.train(3, compiled, True), whole.train(3, compiled), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("is_built", [in_matrix(True), False])
def test_fit_takes_deferred_restores(tmp_path, is_built):
    whole = network(0, is_built)
    whole.compile(keras.optimizers.Adam(DECAY), "mse")
    whole.fit(X, Y, epochs=3, verbose=0)
    model = network(1 + hvd.rank(), is_built)
    model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam(DECAY)), "mse")
    if hvd.rank() == 0:
        path = tf.train.Checkpoint(model=whole, optimizer=whole.optimizer).save(tmp_path / "c")
        tf.train.Checkpoint(model=model, optimizer=model.optimizer).restore(path)
    whole.fit(X, Y, epochs=3, verbose=0)
    model.fit(X[hvd.rank() :: hvd.size()], Y[hvd.rank() :: hvd.size()], epochs=3, verbose=0)
    assert_allclose(model.get_weights()[0], whole.get_weights()[0], rtol=1e-4, atol=1e-6)
