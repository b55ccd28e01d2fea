"""`fit` with only the wrapped optimizer, and Keras's own callbacks. All ranks run it."""

import csv
import gc
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import roundel.keras as hvd
from roundel.keras._backends.active import keras
from test_fit import (
    BATCH,
    ON_TENSORFLOW,
    STEPS,
    Subclassed,
    assert_same_weights,
    dataset,
    fit,
    make_model,
    needs_keras_3,
    on_any_backend,
    trained,
)

pytestmark = pytest.mark.usefixtures("engine")
Lambda = keras.callbacks.LambdaCallback


@pytest.fixture
def shared(engine):
    """One folder for all ranks."""
    folder = hvd.broadcast_object(tempfile.mkdtemp() if hvd.rank() == 0 else None)
    yield Path(folder)
    hvd.barrier()
    if hvd.rank() == 0:
        shutil.rmtree(folder)


def compiled(distributed, optimizer=None, **options):
    model, optimizer = make_model(hvd.rank() * distributed), optimizer or keras.optimizers.SGD(0.5)
    optimizer = hvd.DistributedOptimizer(optimizer) if distributed else optimizer
    model.compile(optimizer, "binary_crossentropy", **options)
    return model


def on_rank_0(*callbacks):
    return callbacks if hvd.rank() == 0 else ()


@pytest.mark.parametrize("eagerly", [False, True] if ON_TENSORFLOW else [False])
def test_the_first_batch_of_a_model_that_is_not_built(eagerly):
    def train(seed, wrap):
        keras.utils.set_random_seed(seed)
        model = Subclassed()
        model.compile(wrap(keras.optimizers.SGD(0.5)), "mse", run_eagerly=eagerly)
        fit(model, wrap is hvd.DistributedOptimizer)
        return model

    assert_same_weights(train(hvd.rank(), hvd.DistributedOptimizer), train(0, lambda same: same))


def test_the_callback_gives_the_root_and_distributes_a_loaded_model(shared):
    path, last = str(shared / "model.keras"), hvd.size() - 1
    reference = compiled(False, keras.optimizers.SGD(0.5, 0.9))
    fit(reference, False)
    if hvd.rank() == 0:
        reference.save(path)
    hvd.barrier()
    model = keras.models.load_model(path)
    if hvd.rank() != last:
        fit(model, True)  # It is local so far, and this compiles its step.
    fit(model, True, [hvd.callbacks.BroadcastGlobalVariablesCallback(last)])
    fit(reference, False)
    assert_same_weights(model, reference)


@on_any_backend
def test_only_rank_0_loads_to_resume(tmp_path):
    model, path = trained(keras.optimizers.Adam(0.01), True), str(tmp_path / "model.keras")
    if hvd.rank() == 0:
        model.save(path)
        model = hvd.load_model(path)
    fit(model, True)
    assert_same_weights(model, trained(keras.optimizers.Adam(0.01), False, epochs=2))


@pytest.mark.parametrize("named_by", ["optimizer", "callback"])
def test_local_variables_keep_their_values_and_momentum(named_by):
    def train(fits):
        model, optimizer = make_model(hvd.rank()), keras.optimizers.SGD(0.1, 0.9)
        own, callbacks = model.layers[-1], []
        if named_by == "optimizer":
            hvd.PartialDistributedOptimizer(optimizer, local_layers=own)
        else:
            hvd.DistributedOptimizer(optimizer)
            callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0, "", own.weights)]
        model.compile(optimizer, "mse")
        for _ in range(fits):
            fit(model, True, callbacks, 2 // fits)
        hvd.verify_mirrored(model.weights[:-2])
        return own.get_weights()[1]

    once, twice = train(1), train(2)
    assert_allclose(twice, once, rtol=1e-6)
    assert_allclose(once, make_model(hvd.rank()).get_weights()[-1], atol=0.3)
    assert len(set(hvd.allgather_object(float(once[0])))) == hvd.size()


def test_a_process_set_trains_without_the_other_ranks(several_ranks):
    members = hvd.add_process_set(range(1, hvd.size()))
    if members.included():
        model, reference = make_model(hvd.rank() - 1), compiled(False)
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.5), process_set=members)
        model.compile(optimizer, "binary_crossentropy")
        assert_allclose(fit(model, False)["loss"], fit(reference, False)["loss"], rtol=1e-5)
    hvd.remove_process_set(members)


def test_every_hook_sees_the_logs_of_one_process():
    def seen(distributed):
        logs = []
        keep = lambda *given, **named: logs.append(dict([*given, *named.values()][-1]))  # noqa: E731
        hooks = dict.fromkeys(["on_batch_end", "on_test_end", "on_epoch_end", "on_train_end"], keep)
        model = compiled(distributed, metrics=[keras.metrics.AUC(name="auc")])
        callbacks = [Lambda(**hooks)] if hvd.rank() == 0 or not distributed else []
        fit(model, distributed, callbacks, validation_data=dataset(distributed))
        return logs

    ours, theirs = seen(True), seen(False)
    assert len(theirs) == STEPS + 3
    if hvd.rank() == 0:
        assert ours == [pytest.approx(logs, rel=1e-5) for logs in theirs]


@on_any_backend
def test_a_loss_that_is_infinite_on_another_rank_stops_all():
    model = compiled(True)
    weights = np.ones(BATCH * STEPS // hvd.size())
    weights[BATCH // hvd.size()] = np.inf if hvd.rank() == hvd.size() - 1 else 1
    fit(model, True, on_rank_0(keras.callbacks.TerminateOnNaN()), 3, sample_weight=weights)
    assert model.optimizer.iterations.numpy() == 2


@on_any_backend
def test_early_stopping_on_rank_0_alone():
    def stopping():  # The loss falls, so the first epoch is best.
        return keras.callbacks.EarlyStopping("loss", mode="max", restore_best_weights=True)

    model = trained(keras.optimizers.SGD(0.1), True, on_rank_0(stopping()), epochs=5)
    assert model.history.epoch == [0, 1]
    assert_same_weights(model, trained(keras.optimizers.SGD(0.1), False))


@on_any_backend
@pytest.mark.parametrize("lists", ["alike", "different"])
def test_early_stopping_on_an_entry_that_a_callback_adds(several_ranks, lists):
    def score(epoch, logs):  # Rank 0 does best in the first epoch, and the mean in the second.
        logs["score"] = ([2.0, 1.0, 0.0] if hvd.rank() == 0 else [0.0, 3.0, 0.0])[epoch]

    first = on_rank_0(Lambda(on_epoch_end=lambda *_: None)) if lists == "different" else ()
    stopping = keras.callbacks.EarlyStopping("score", 0, 1, mode="max", restore_best_weights=True)
    callbacks = [*first, Lambda(on_epoch_end=score), stopping]
    model = trained(keras.optimizers.SGD(0.1), True, callbacks, epochs=3)
    best = 2 if lists == "alike" else 1
    assert_same_weights(model, trained(keras.optimizers.SGD(0.1), False, epochs=best))


@on_any_backend
@pytest.mark.parametrize("paths", ["one for all", "rank 0 alone", "one each"])
def test_files_are_written_once(shared, paths):
    folder = shared / str(hvd.rank() if paths == "one each" else 0)
    folder.mkdir(exist_ok=True)
    weights = str(folder / "new" / "best.weights.h5")
    checkpoint = keras.callbacks.ModelCheckpoint(weights, "loss", 0, True, True)
    callbacks = [checkpoint, keras.callbacks.CSVLogger(str(folder / "log.csv"), append=True)]
    model, saves = compiled(True), []
    save = model.save_weights
    vars(model)["save_weights"] = lambda *args, **kwargs: saves.append(save(*args, **kwargs))
    losses = fit(model, True, on_rank_0(*callbacks) if "alone" in paths else callbacks, 2)["loss"]

    assert len(saves) == 2 * (paths == "one each" or hvd.rank() == 0)
    assert checkpoint.best == losses[1] or ("alone" in paths and hvd.rank() > 0)
    with (folder / "log.csv").open() as file:
        assert [float(row["loss"]) for row in csv.DictReader(file)] == losses
    loaded = make_model(9)
    loaded.load_weights(weights)
    assert_same_weights(loaded, model, 0)


@pytest.mark.skipif(not ON_TENSORFLOW, reason="it needs TensorFlow")
def test_tensorboard_gets_one_ranks_events(shared):
    pytest.importorskip("tensorboard")
    trained(keras.optimizers.SGD(), True, [keras.callbacks.TensorBoard(str(shared))])
    # A file's name ends with the process, a count and a version.
    assert len({path.name.split(".")[-3] for path in shared.glob("train/events*")}) == 1


def test_all_ranks_may_save_one_file_at_once(shared):
    model, loaded = make_model(), make_model(9)
    for _ in range(5):
        hvd.barrier()
        model.save_weights(str(shared / "all.weights.h5"))
        loaded.load_weights(str(shared / "all.weights.h5"))
    assert_same_weights(loaded, model, 0)
    assert [path.name for path in shared.iterdir()] == ["all.weights.h5"]


class Interruption(Exception):
    pass


@on_any_backend
@pytest.mark.parametrize("on_all_ranks", [True, False])
def test_a_backup_resumes_all_ranks(shared, on_all_ranks):
    def interrupt(epoch, logs):
        if epoch == 1:
            raise Interruption

    def train(*others):
        backup = keras.callbacks.BackupAndRestore(str(shared / "backup"))
        callbacks = [*([backup] if on_all_ranks else on_rank_0(backup)), *others]
        return trained(keras.optimizers.Adam(0.01), True, callbacks, epochs=3)

    with pytest.raises(Interruption):
        train(Lambda(on_epoch_begin=interrupt))
    model = train()
    assert model.history.epoch == [1, 2]
    assert_same_weights(model, trained(keras.optimizers.Adam(0.01), False, epochs=3))
    assert not [path for path in shared.rglob("*") if path.is_file()]


def line():
    """With x = 1 and this loss, each rank that has a batch gives the weight a gradient of -1."""
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, None, False, "zeros")])
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), op=hvd.Sum)
    model.compile(optimizer, lambda _, y: -y)
    return model


def test_uneven_batches():
    model, ones = line(), np.ones((2 + hvd.rank(), 1), "f")
    reader = on_rank_0(Lambda(on_batch_end=lambda batch, logs: None))
    model.fit(ones, ones, 1, 2, 0, list(reader), validation_data=(ones, ones))
    hvd.join()
    batches = sum(range(2, 2 + hvd.size()))
    assert model.get_weights()[0].item() == 2 * batches
    assert model.history.history["val_loss"] == [-batches, -2 * batches]


def test_the_rank_with_the_most_batches_saves_by_batch(shared):
    model, loaded, ones = line(), line(), np.ones((2 + hvd.rank(), 1), "f")
    path, most = str(shared / "last.weights.h5"), 1 + hvd.size()
    checkpoint = keras.callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=most)
    model.fit(ones, ones, 1, 1, 0, [checkpoint])
    loaded.optimizer.build(loaded.trainable_variables)
    loaded.load_weights(path)
    assert loaded.get_weights()[0].item() == sum(range(2, 2 + hvd.size()))


def test_a_schedule_that_counts_uneven_batches_is_named(several_ranks):
    model, ones, batches = line(), np.ones((2 + hvd.rank(), 1), "f"), []

    def set_rate(batch, logs):
        batches.append(batch)
        model.optimizer.learning_rate = float(len(batches))

    with pytest.raises(RuntimeError, match="its own count of batches"):
        model.fit(ones, ones, 1, 3, 0, [Lambda(on_train_batch_begin=set_rate)])
    model.set_weights([np.zeros((1, 1), "f")])  # Or the check at the exit may find the drift too.
    hvd.barrier()


@pytest.mark.parametrize("uneven", ["epochs", "calls"])
def test_join_after_uneven_fits(uneven):
    model, ones, count = line(), np.ones((2, 1), "f"), 1 + hvd.rank()
    for _ in range(count if uneven == "calls" else 1):
        model.fit(ones, ones, 1, count if uneven == "epochs" else 1, 0)
    hvd.join()
    assert model.get_weights()[0].item() == 2 * sum(range(1, 1 + hvd.size()))


@pytest.mark.parametrize("fewest", [pytest.param(0, marks=needs_keras_3), 1])
def test_join_after_the_optimizer_is_gone(fewest):
    layers = [keras.Input((1,)), keras.layers.Dense(1), keras.layers.BatchNormalization()]
    model, values = keras.Sequential(layers), np.arange(2, dtype="f")[:, None]
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)), "mse")
    model.fit(values, values, 2, fewest + hvd.rank(), 0)
    trained = model.get_weights()
    model.compile("sgd", "mse")
    gc.collect()
    hvd.join()
    np.testing.assert_equal(model.get_weights(), hvd.broadcast_object(trained, hvd.size() - 1))


@pytest.mark.parametrize("collectors", [(1,), (0,), (0, 1), ()])
def test_join_after_all_but_some_layers_are_gone(collectors):
    layers = [keras.Input((1,)), keras.layers.Dense(1), keras.layers.BatchNormalization()]
    encoder, values = keras.Sequential(layers), np.arange(2, dtype="f")[:, None]
    model = keras.Sequential([keras.Input((1,)), encoder, keras.layers.Dense(1)])
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)), "mse")
    model.fit(values, values, 2, 1 + hvd.rank(), 0)
    trained = encoder.get_weights()
    del model
    if hvd.rank() in collectors:
        gc.collect()
    hvd.join()
    np.testing.assert_equal(encoder.get_weights(), hvd.broadcast_object(trained, hvd.size() - 1))


@pytest.mark.skipif(not ON_TENSORFLOW, reason="it is about roundel.tensorflow")
def test_a_step_that_was_traced_before_wrapping():
    import roundel.tensorflow

    model = trained(keras.optimizers.SGD(0.5), False)
    roundel.tensorflow.DistributedOptimizer(model.optimizer)
    fit(model, True)
    assert_same_weights(model, trained(keras.optimizers.SGD(0.5), False, epochs=2))


def test_only_the_root_needs_to_know_the_first_epoch():
    model = compiled(True)
    fit(model, True, epochs=3, initial_epoch=2 if hvd.rank() == 0 else 0)
    assert model.history.epoch == [2]


class Running(keras.metrics.Metric):
    """Its variable takes `rule(old value, the batch's labels)`."""

    def __init__(self, name, rule, first=0):
        super().__init__(name=name)
        self.rule, self.first = rule, first
        self.value = self.add_weight(name="value", shape=(), initializer="zeros")
        self.reset_state()

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.value.assign(self.rule(self.value + 0, y_true))

    def result(self):
        return self.value + 0

    def reset_state(self):
        self.value.assign(self.first)


def test_metrics_of_the_programs_own_need_not_be_sums():
    ops = getattr(keras, "ops", keras.backend)
    metrics = [
        Running("total", lambda old, y: old + ops.sum(y)),
        Running("most", lambda old, y: ops.maximum(old, ops.max(y))),
        Running("least", lambda old, y: ops.minimum(old, ops.min(y)), 99),
        Running("latest", lambda _, y: ops.mean(y)),
    ]
    model = make_model()
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.5)), "mse", metrics=metrics)
    y = np.full((4, 1), hvd.rank() + 1, "float32")
    history = model.fit(np.ones((4, 2), "float32"), y, batch_size=2, epochs=2, verbose=0).history
    size = hvd.size()
    expected = [2 * size * (size + 1), size, 1, (size + 1) / 2]
    assert [history[metric.name] for metric in metrics] == [[value] * 2 for value in expected]
