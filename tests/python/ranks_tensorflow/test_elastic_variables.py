"""TensorFlow's states inside one process."""

import pytest
import tensorflow as tf
from numpy.testing import assert_array_equal

import roundel.tensorflow as hvd
from models import Model


def test_sync_broadcasts_and_restore_rolls_back_when_eager():
    model, count = Model(hvd.rank()), tf.Variable(hvd.rank(), dtype=tf.bfloat16)
    state = hvd.elastic.TensorFlowState(model.all, count=count, losses=[hvd.rank()])
    state.sync()
    for _ in range(2):
        for ours, theirs in zip(model.all, Model(0).all, strict=True):
            assert_array_equal(ours.numpy(), theirs.numpy())
        assert (state.losses, float(count)) == ([0], 0)
        model.bias.assign_add([1, 1])
        count.assign_add(1)
        state.losses.append(1)
        state.restore()


def test_in_a_session():
    with tf.Graph().as_default() as graph:
        variable = tf.compat.v1.get_variable("v", initializer=float(hvd.rank()))
        step = variable.assign_add(1)
        with pytest.raises(ValueError, match="needs a session"):
            hvd.elastic.TensorFlowState()
        with tf.compat.v1.Session() as session:
            session.run(variable.initializer)
            state = hvd.elastic.TensorFlowState(batch=0)
            graph.finalize()
            state.sync()
            session.run(step)
            state.commit()
            session.run(step)
            state.restore()
            assert session.run(variable) == 1


def test_a_keras_state_brings_the_models_optimizer():
    model = tf.keras.Sequential([tf.keras.Input([1]), tf.keras.layers.Dense(1)])
    model.compile(tf.keras.optimizers.SGD(1.0 + hvd.rank()), "mse")
    state = hvd.elastic.TensorFlowKerasState(model)
    state.sync()
    hvd.verify_mirrored(model)
    assert float(state.optimizer.learning_rate.numpy()) == 1


def test_what_would_not_be_saved_is_named():
    with pytest.raises(ValueError, match="'optimizers' would be replaced by a copy"):
        hvd.elastic.TensorFlowState(Model().all, optimizers=[tf.keras.optimizers.SGD()])
    with pytest.warns(RuntimeWarning, match="holds no variables"):
        hvd.elastic.TensorFlowState(epoch=0)
