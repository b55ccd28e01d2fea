"""TensorFlow's states inside one process."""

import pytest
import tensorflow as tf
from numpy.testing import assert_array_equal

import roundel.tensorflow as hvd
from models import Model, batch
from roundel.tensorflow import _generators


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


def test_a_state_that_would_lose_the_training_is_refused(several_ranks):
    state = hvd.elastic.TensorFlowState(epoch=0)
    state.commit()
    model = Model()
    model.gradients(batch(0, True), hvd.DistributedGradientTape)
    with pytest.raises(ValueError, match="holds no variables"):
        state.commit()
    hvd.elastic.TensorFlowState([], epoch=0).commit()


def test_each_rank_goes_back_to_its_own_random_numbers():
    model, given = Model(), tf.random.Generator.from_seed(hvd.rank())
    model.noise = tf.random.Generator.from_seed(10 + hvd.rank())
    tf.random.get_global_generator().reset_from_seed(20 + hvd.rank())
    tf.random.set_seed(30 + hvd.rank())
    generators = [given, model.noise, tf.random.get_global_generator()]
    traced = tf.function(lambda: [generator.normal([]) for generator in generators])

    def draw():
        return [float(number) for number in [*traced(), tf.random.normal([])]]

    state = hvd.elastic.TensorFlowState(model=model, given=given)
    state.sync()
    draw()
    state.commit()
    expected = draw()
    state.restore()
    assert draw() == expected
    assert len({n for theirs in hvd.allgather_object(expected) for n in theirs}) == 4 * hvd.size()
    tf.random.set_seed(None)


def test_a_new_process_repeats_no_dropout_masks_but_keeps_other_seeded_numbers(monkeypatch):
    def draw():
        with tf.GradientTape():
            mask = tf.nn.dropout(tf.ones(64), 0.5, seed=1)
        return mask, tf.random.shuffle(tf.range(64), seed=2)

    def traced_anew():
        return [tuple(part.numpy()) for part in tf.function(lambda: draw(), autograph=False)()]

    state, seeds = hvd.elastic.TensorFlowState([], epoch=0), _generators._traced_seeds
    monkeypatch.setattr(seeds, "_resets", 0)
    draws = [traced_anew()]
    for process in (seeds._process, "second", "third"):
        state.commit()
        monkeypatch.setattr(seeds, "_process", process)
        state.restore()
        draws.append(traced_anew())
    masks, orders = zip(*draws, strict=True)
    assert masks[0] == masks[1]
    assert (len(set(masks)), len(set(orders))) == (3, 1)
