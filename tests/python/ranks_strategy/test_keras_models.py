"""`fit`, `evaluate` and `predict` of a model that is built in the scope."""

import numpy as np
import pytest
import tensorflow as tf

import roundel.tensorflow as hvd
from oracles import (
    BATCH,
    X,
    Y,
    assert_like_one_process,
    assert_like_tensorflows,
    assert_same,
    batches,
    keras,
)

WHOLE = 2 * BATCH


def make_model(*layers, optimizer=None, **options):
    start = keras.initializers.Constant(0.5)
    dense = keras.layers.Dense(1, kernel_initializer=start, kernel_regularizer="l2")
    model = keras.Sequential([keras.Input([3]), *layers, dense])
    metrics = ["mae", keras.metrics.RootMeanSquaredError()]
    model.compile(optimizer or keras.optimizers.Adam(0.1), "mse", metrics=metrics, **options)
    return model


# TensorFlow's own strategy can crash when Keras drops an iterator, so only the matrix runs it.
@pytest.mark.parametrize("rows", [WHOLE, pytest.param(len(X), marks=pytest.mark.matrix)])
@pytest.mark.parametrize("inputs", ["arrays", "dataset"])
def test_fit_evaluate_and_predict(inputs, rows):
    def program(strategy):
        with strategy.scope():
            model = make_model()
        x, y = X[:rows], Y[:rows]
        data = {"x": x, "y": y, "batch_size": BATCH}
        # Under TensorFlow's strategy, Keras 3 fails on a dataset with a short batch.
        if inputs == "dataset" and isinstance(strategy, hvd.MirroredStrategy):
            data = {"x": tf.data.Dataset.from_tensor_slices((x, y)).batch(BATCH)}
        history = model.fit(**data, epochs=2, validation_data=(x, y), shuffle=False, verbose=0)
        logs = model.evaluate(**data, verbose=0, return_dict=True)
        return history.history, logs, model.predict(data["x"], verbose=0), model.get_weights()

    # Keras weighs a short batch otherwise under any strategy.
    (assert_like_one_process if rows == WHOLE else assert_like_tensorflows)(program)


@pytest.mark.parametrize("option", ["steps_per_execution", "run_eagerly", "scaling", "batch norm"])
def test_options(option):
    def program(strategy):
        with strategy.scope():
            if option == "scaling":
                inner = keras.optimizers.SGD(0.1)
                model = make_model(optimizer=keras.mixed_precision.LossScaleOptimizer(inner))
            elif option == "batch norm":
                model = make_model(keras.layers.BatchNormalization(synchronized=True))
            else:
                model = make_model(**{option: 2})
        history = model.fit(batches().take(2).repeat(), epochs=2, steps_per_epoch=4, verbose=0)
        return history.history, model.get_weights()

    assert_like_one_process(program)


@pytest.mark.parametrize("kind", ["generator", "distributed"])
def test_other_inputs(kind):
    def program(strategy):
        with strategy.scope():
            model = make_model()
        data = batches().take(2).repeat(3)
        if kind == "generator":
            data = (batch for batch in data.as_numpy_iterator())
        elif isinstance(strategy, hvd.MirroredStrategy):
            data = strategy.experimental_distribute_dataset(data)
        return model.fit(data, steps_per_epoch=6, verbose=0).history, model.get_weights()

    assert_like_one_process(program)


def test_batch_norm_on_a_rank_with_no_examples(strategy):
    with strategy.scope():
        model = make_model(keras.layers.BatchNormalization())
    history = model.fit(batches(), epochs=2, validation_data=batches(), verbose=0).history
    assert all(np.isfinite(each).all() for each in [*history.values(), *model.get_weights()])


def test_adapted_layers_get_rank_0s_state(strategy):
    words, scale = keras.layers.StringLookup(), keras.layers.Normalization(axis=None)
    words.adapt(tf.constant([f"rank {hvd.rank()}"]))
    scale.adapt(np.array([[0.0], [2.0]]) + hvd.rank())
    assert words(["rank 0"]).numpy().item() == 1
    assert scale(np.ones(1)).numpy().item() == 0


def test_predicting_one_batch(strategy):
    with strategy.scope():
        model = make_model()
    assert_same([model.predict_on_batch(X)], [model(X).numpy()])


def test_rank_0_may_save_alone(strategy, folder):
    with strategy.scope():
        model = make_model()
    model.fit(batches(), verbose=0)
    if hvd.rank() == 0:
        model.save(folder / "alone.keras")
    model.evaluate(batches(), verbose=0)
    assert_same(keras.models.load_model(folder / "alone.keras").get_weights(), model.get_weights())


def test_files_are_written_once(strategy, folder):
    with strategy.scope():
        model = make_model(keras.layers.BatchNormalization())
    callbacks = [
        keras.callbacks.CSVLogger(folder / "log.csv", append=True),
        keras.callbacks.ModelCheckpoint(str(folder / "{epoch}.keras")),
        keras.callbacks.EarlyStopping("loss", min_delta=100, restore_best_weights=True),
    ]
    history = model.fit(X[:WHOLE], Y[:WHOLE], BATCH, epochs=5, callbacks=callbacks, verbose=0)
    model.save(folder / "last.keras")
    loaded = keras.models.load_model(folder / "last.keras")
    assert_same(loaded.get_weights(), model.get_weights())
    assert len((folder / "log.csv").read_text().splitlines()) == 1 + len(history.epoch) < 6
    with strategy.scope():
        resumed = keras.models.load_model(folder / "1.keras")
    resumed.fit(X[:WHOLE], Y[:WHOLE], BATCH, verbose=0)
    assert int(resumed.optimizer.iterations.numpy()) == 4
    for weights in hvd.allgather_object(resumed.get_weights()):
        assert all(map(np.array_equal, weights, resumed.get_weights()))
