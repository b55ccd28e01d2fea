"""Keras 2 in a v1 graph."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import roundel.tensorflow as hvd

keras = tf.keras if tf.__version__.startswith("2.15") else pytest.importorskip("tf_keras")


@pytest.fixture(autouse=True)
def _in_a_graph():
    with tf.Graph().as_default():
        yield
    keras.backend.clear_session()


def linear_model():
    """Its weight starts at 1 + rank."""
    start = keras.initializers.Constant(1 + hvd.rank())
    model = keras.Sequential([keras.layers.Dense(1, None, False, start, input_shape=[1])])
    model.compile(hvd.DistributedOptimizer(keras.optimizers.legacy.SGD(0.125)), "mse")
    return model


def data():
    return np.ones([4, 1]), np.full([4, 1], hvd.rank())


@pytest.mark.parametrize("root", [None, "last"])
def test_fit_mirrors(root):
    model, callbacks, start = linear_model(), [], 1
    if root == "last":
        from roundel.keras.callbacks import BroadcastGlobalVariablesCallback

        if not issubclass(BroadcastGlobalVariablesCallback, keras.callbacks.Callback):
            pytest.skip("roundel.keras serves Keras 3 here")
        callbacks, start = [BroadcastGlobalVariablesCallback(hvd.size() - 1)], hvd.size()
    model.fit(*data(), batch_size=1, verbose=0, callbacks=callbacks)
    target = (hvd.size() - 1) / 2
    assert_allclose(model.get_weights()[0], target + (start - target) * 0.75**4, rtol=1e-6)


def test_steps_outside_fit_are_guarded(several_ranks):
    model = linear_model()
    with pytest.raises(tf.errors.FailedPreconditionError, match=r"(?s)drifted.*call mirror"):
        model.train_on_batch(*data()), model.train_on_batch(*data())
