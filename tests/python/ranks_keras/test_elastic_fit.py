"""The `fit`s of an elastic state's model are one training. test_elastic.py has the kills."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import roundel.keras as hvd
from roundel.keras._backends.active import keras
from test_fit import STEPS, assert_same_weights, fit, make_model, on_any_backend, trained

pytestmark = pytest.mark.usefixtures("engine")


def compiled(**options):
    model = make_model()
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.1), **options)
    model.compile(optimizer, "binary_crossentropy")
    return model


def counting(state):
    kinds = ("CommitState", "UpdateEpochState", "UpdateBatchState")
    return [getattr(hvd.elastic, f"{kind}Callback")(state) for kind in kinds]


@on_any_backend
def test_one_fit_for_each_epoch_stops_early_and_a_new_phase_trains():
    def stock():  # The loss falls, so the first epoch is best.
        worse = {"monitor": "loss", "mode": "max"}
        stopping = keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True, **worse)
        return [keras.callbacks.ReduceLROnPlateau(patience=2, **worse), stopping]

    model, losses = compiled(), []
    state = hvd.elastic.KerasState(model, epoch=0, batch=0)
    record = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda _, logs: losses.append(logs["loss"])
    )
    callbacks = [*counting(state), *stock(), record]
    while state.epoch < 6:
        fit(model, True, callbacks, state.epoch + 1, initial_epoch=state.epoch)
    reference = trained(keras.optimizers.SGD(0.1), False, stock(), epochs=6)
    assert_allclose(losses, reference.history.history["loss"], rtol=1e-5)
    assert_same_weights(model, reference)
    assert (len(losses), model.stop_training) == (4, True)

    model.optimizer.learning_rate = 0.5
    fit(model, True, callbacks, 7, initial_epoch=6)
    assert (len(losses), model.stop_training) == (5, False)


class Failure(Exception):
    pass


@pytest.mark.parametrize("passes", [1] if keras.backend.backend() == "jax" else [1, 2])
def test_restoring_in_mid_epoch_changes_nothing(passes):
    def train(fails):
        keras.utils.set_random_seed(hvd.rank())
        model = keras.Sequential([make_model(), keras.layers.Dropout(0.5)])
        model.build((None, 2))
        optimizer = keras.optimizers.SGD(0.1)
        model.compile(hvd.DistributedOptimizer(optimizer, backward_passes_per_step=passes), "mse")
        state = hvd.elastic.KerasState(model, epoch=0, batch=0)

        def fail(batch, logs):
            if fails and (state.epoch, batch) == (1, 3):
                raise Failure

        callbacks = [*counting(state), keras.callbacks.LambdaCallback(on_batch_end=fail)]
        if fails:
            with pytest.raises(Failure):
                fit(model, True, callbacks, 3)
            fails = False
            state.restore()
            assert state.batch == 4 - passes
        return model, fit(model, True, callbacks, 3 - state.epoch)

    (ours, our_logs), (theirs, their_logs) = train(True), train(False)
    assert our_logs == their_logs
    assert_same_weights(ours, theirs, 0)
    assert ours.optimizer.iterations.numpy() == 3 * STEPS


def test_a_state_restores_cached_statistics_and_leaves_local_layers():
    scaling, own = keras.layers.Normalization(), keras.layers.Dense(1, None, False, "ones")
    scaling.adapt(np.array([[0.0], [2.0]], "f") + hvd.rank())
    shared = keras.layers.Dense(1, None, False, "ones")
    model = keras.Sequential([keras.Input([1]), scaling, shared, own])
    own.set_weights([np.full((1, 1), 1.0 + hvd.rank())])
    model.compile(hvd.PartialDistributedOptimizer(keras.optimizers.SGD(), local_layers=own), "mse")
    hvd.elastic.KerasState(model).sync()
    assert_allclose(model.predict_on_batch(np.full((1, 1), 3.0)), 2 * (1 + hvd.rank()), rtol=1e-5)
