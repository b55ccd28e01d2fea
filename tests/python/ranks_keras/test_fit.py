"""`fit` on any Keras and back end, against one process on the whole batch. All ranks run it."""

import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import public_names
import roundel.keras as hvd
from roundel.common._lifecycle import settings
from roundel.keras._backends.active import backend, keras

BATCH, STEPS = 6, 4
IS_KERAS_3 = hasattr(keras, "ops")
ON_TENSORFLOW = keras.backend.backend() == "tensorflow"

pytestmark = pytest.mark.usefixtures("engine")
needs_keras_3 = pytest.mark.skipif(not IS_KERAS_3, reason="Keras 2 lacks this")
# For callbacks and states that all back ends share. They run on PyTorch, which traces nothing.
on_any_backend = pytest.mark.matrix if ON_TENSORFLOW else lambda test: test
matrix_on_tensorflow = [pytest.mark.matrix] if ON_TENSORFLOW else []


@pytest.fixture(params=[False, True] if ON_TENSORFLOW else ["auto"], ids="jit_compile={}".format)
def jit(request):
    """Arguments for compile()."""
    if request.param is True and sys.modules["tensorflow"].__version__.startswith("2.15"):
        pytest.skip("its XLA has no FFI")
    return {"jit_compile": request.param}


def dataset(distributed):
    random = np.random.default_rng(0)
    x = random.integers(9, size=(BATCH * STEPS, 2))
    y = random.integers(2, size=(BATCH * STEPS, 1)).astype(np.float32)
    own = slice(hvd.rank(), None, hvd.size()) if distributed else slice(None)
    return x[own], y[own]


def layers():
    return [
        keras.layers.Embedding(9, 3),
        keras.layers.Flatten(),
        keras.layers.Dense(4, "tanh"),
        keras.layers.Dense(1, "sigmoid", dtype="float32"),
    ]


def make_model(seed=0):
    model = keras.Sequential([keras.Input([2], dtype="int32"), *layers()])
    random = np.random.default_rng(seed)
    model.set_weights([random.normal(size=weight.shape) / 2 for weight in model.get_weights()])
    return model


def fit(model, distributed, callbacks=(), epochs=1, data=None, **options):
    return model.fit(
        *(data or dataset(distributed)),
        batch_size=BATCH // hvd.size() if distributed else BATCH,
        epochs=epochs,
        callbacks=list(callbacks),
        shuffle=False,
        verbose=0,
        **options,
    ).history


def trained(optimizer, distributed, callbacks=(), epochs=1, **compile_options):
    """The ranks build different weights, and `fit` starts them from rank 0's."""
    model = make_model(hvd.rank() if distributed else 0)
    if distributed:
        optimizer = hvd.DistributedOptimizer(optimizer)
    model.compile(optimizer, "binary_crossentropy", **compile_options)
    fit(model, distributed, callbacks, epochs)
    # Keras only warns when it does without XLA.
    assert model.jit_compile or compile_options.get("jit_compile") is not True
    return model


def assert_same_weights(model, reference, tolerance=1e-5):
    hvd.verify_mirrored(model)
    for ours, theirs in zip(model.get_weights(), reference.get_weights(), strict=True):
        assert_allclose(ours, theirs, atol=tolerance)


@pytest.mark.parametrize(
    "options",
    [
        {"global_clipnorm": 0.05, "use_ema": True, "ema_overwrite_frequency": 3},
        pytest.param({"clipnorm": 0.02, "weight_decay": 0.1}, marks=matrix_on_tensorflow),
        pytest.param({"gradient_accumulation_steps": 2, "clipvalue": 0.01}, marks=needs_keras_3),
    ],
    ids=str,
)
def test_optimizer_options(options, jit):
    ours = trained(keras.optimizers.SGD(0.5, 0.9, **options), True, **jit)
    theirs = trained(keras.optimizers.SGD(0.5, 0.9, **options), False)
    assert_same_weights(ours, theirs)


@pytest.mark.skipif(keras.backend.backend() == "torch", reason="it has one way")
@pytest.mark.parametrize("options", [{"run_eagerly": True}, {"steps_per_execution": 2}], ids=str)
def test_ways_to_run(options):
    ours, theirs = (trained(keras.optimizers.Adam(0.01), d, **options) for d in (True, False))
    assert_same_weights(ours, theirs)


@pytest.mark.skipif(keras.backend.backend() != "jax", reason="the others can")
def test_backward_passes_per_step_on_jax_says_what_to_do():
    with pytest.raises(ValueError, match="gradient_accumulation_steps"):
        hvd.DistributedOptimizer(keras.optimizers.SGD(), backward_passes_per_step=2)


@pytest.mark.skipif(keras.backend.backend() == "jax", reason="it is refused")
def test_backward_passes_per_step(jit):
    def optimizer():
        # In Keras 2 Adam's bias correction counts the passes, as with Horovod.
        kind = keras.optimizers.Adam if IS_KERAS_3 else keras.optimizers.SGD
        return kind(0.05, use_ema=True)

    ours, theirs = make_model(), make_model()
    # Keras 3's Adam squares repeated sparse rows one by one, which a dense sum cannot.
    ours.layers[0].trainable = theirs.layers[0].trainable = not IS_KERAS_3
    options = {"backward_passes_per_step": 2, "average_aggregated_gradients": True}
    ours.compile(hvd.DistributedOptimizer(optimizer(), **options), "mse", **jit)
    theirs.compile(optimizer(), "mse")
    fit(ours, True)
    theirs.fit(*dataset(False), batch_size=2 * BATCH, shuffle=False, verbose=0)
    assert_same_weights(ours, theirs)
    assert ours.optimizer.iterations.numpy() == STEPS


@pytest.fixture
def mixed_float16():
    keras.mixed_precision.set_global_policy("mixed_float16")
    yield
    keras.mixed_precision.set_global_policy("float32")


@pytest.mark.parametrize("scaler", ["compile", pytest.param("user", marks=matrix_on_tensorflow)])
def test_an_overflow_on_one_rank_skips_the_step_on_all(mixed_float16, scaler, jit):
    def train(distributed):
        model, optimizer = make_model(), keras.optimizers.SGD(0.1, 0.9)
        if scaler == "user":
            optimizer = keras.mixed_precision.LossScaleOptimizer(optimizer)
        optimizer = hvd.DistributedOptimizer(optimizer) if distributed else optimizer
        model.compile(optimizer, "mse", **jit)
        weights = np.full(BATCH * STEPS, 0.01)
        weights[BATCH] = 1e30  # This sample is rank 0's.
        own = weights[hvd.rank() :: hvd.size()] if distributed else weights
        fit(model, distributed, sample_weight=own)
        scale = model.optimizer.dynamic_scale if IS_KERAS_3 else model.optimizer.loss_scale
        assert scale.numpy() == 2**14
        return model

    ours, theirs = train(True), train(False)
    assert_same_weights(ours, theirs, 1e-6)
    assert np.abs(ours.get_weights()[-1] - make_model().get_weights()[-1]).max() > 1e-5


@on_any_backend
def test_a_loaded_model_goes_on_distributed_with_its_state(tmp_path):
    path = str(tmp_path / "model.keras")
    trained(keras.optimizers.Adam(0.01), True).save(path)
    assert type(keras.models.load_model(path).optimizer) is type(keras.optimizers.Adam())
    model = hvd.load_model(path)
    fit(model, True)
    assert_same_weights(model, trained(keras.optimizers.Adam(0.01), False, epochs=2))


STOCK_KERAS = """
import importlib, sys
sys.modules["roundel"] = None
import numpy as np
keras = importlib.import_module(sys.argv[1])
model = keras.models.load_model(sys.argv[2] + "/model.keras")
model.fit(np.zeros((1, 2), "int32"), np.zeros((1, 1)), verbose=0)
np.save(sys.argv[2] + "/steps.npy", model.optimizer.iterations.numpy())
"""


@on_any_backend
def test_a_saved_model_trains_on_in_stock_keras(tmp_path):
    normalization = [backend.adapter.SyncBatchNormalization()] if ON_TENSORFLOW else []
    parts = layers()
    model = keras.Sequential(
        [keras.Input([2], dtype="int32"), *parts[:3], *normalization, parts[3]]
    )
    model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam()), "mse")
    fit(model, True, [hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
    model.save(str(tmp_path / "model.keras"))
    loaded = hvd.load_model(str(tmp_path / "model.keras"))
    fit(loaded, True)
    hvd.verify_mirrored(loaded, buffers=True)
    if hvd.rank() == 0:
        package = keras.Model.__module__.partition(".")[0]
        alone = {key: value for key, value in os.environ.items() if not key.startswith("PMI_")}
        command = [sys.executable, "-c", STOCK_KERAS, package, tmp_path]
        subprocess.run(command, env=alone, check=True, timeout=120)
        assert np.load(tmp_path / "steps.npy") == STEPS + 1


@pytest.mark.skipif(ON_TENSORFLOW, reason="Keras refuses it")
def test_stateless_apply():
    variable = keras.Variable(np.zeros(2, np.float32))
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), op=hvd.Sum)
    optimizer.build([variable])
    state = [each.value for each in optimizer.variables]
    [new], _ = optimizer.stateless_apply(state, [keras.ops.ones(2) * hvd.rank()], [variable.value])
    assert_allclose(keras.ops.convert_to_numpy(new), [-sum(range(hvd.size()))] * 2)


@pytest.mark.skipif(ON_TENSORFLOW, reason="it works there")
def test_sharded_embedding_needs_tensorflow():
    with pytest.raises(NotImplementedError, match="needs Keras's TensorFlow back end"):
        hvd.layers.ShardedEmbedding(9, 3)


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.parts = layers()

    def call(self, x):
        for part in self.parts:
            x = part(x)
        return x


@pytest.mark.parametrize("root_has_trained", [False, True])
def test_a_model_that_is_not_built(root_has_trained):
    def compiled(optimizer):
        model = Subclassed()
        model.compile(optimizer, "mse")
        return model

    model = compiled(keras.optimizers.Adam(0.01))
    if root_has_trained and hvd.rank() == 0:
        fit(model, False)
    hvd.DistributedOptimizer(model.optimizer)
    model.compile(model.optimizer, "mse")
    fit(model, True, [hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
    hvd.verify_mirrored([*model.weights, *model.optimizer.variables])
    assert model.optimizer.iterations.numpy() == STEPS * (1 + root_has_trained)


def test_all_optimizers_that_a_model_holds_are_mirrored():
    model = make_model(hvd.rank())
    model.head_optimizer = keras.optimizers.Adam()
    if hvd.rank() == 0:
        model.head_optimizer.build(model.weights[:-3:-1])
        model.head_optimizer.variables[-1].assign(np.full((4, 1), 7.0))
    hvd.mirror(model)
    assert model.head_optimizer.variables[-1].numpy().tolist() == [[7.0]] * 4


@pytest.mark.skipif(not ON_TENSORFLOW, reason="Keras refuses it")
def test_a_copy_of_a_synchronized_layer_works_across_the_ranks():
    model = keras.Sequential([keras.Input([2]), backend.adapter.SyncBatchNormalization(momentum=0)])
    copy = keras.models.model_from_json(model.to_json())
    copy(np.full((1, 2), hvd.rank(), np.float32), training=True)
    assert_allclose(copy.layers[0].moving_mean.numpy(), (hvd.size() - 1) / 2)


def test_drift_is_named(several_ranks, monkeypatch, jit):
    model = make_model(hvd.rank() == 1)
    with pytest.raises(hvd.HorovodInternalError, match=r"kernel.*ranks \[1\] differ"):
        hvd.verify_mirrored(model)
    monkeypatch.setattr(settings, "verify_every", 3)
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD()), "mse", **jit)
    disturb = lambda *_: model.set_weights(make_model(hvd.rank() == 1).get_weights())  # noqa: E731
    with pytest.raises(Exception, match="have drifted apart"):
        fit(model, True, [keras.callbacks.LambdaCallback(on_epoch_begin=disturb)])
    hvd.barrier()


@on_any_backend
@pytest.mark.parametrize(("validators", "has_callback"), [("all", True), ("rank 0", False)])
def test_logs_are_combined_exactly(validators, has_callback):
    x, y = dataset(False)
    edges = [0, 24, 24, 24] if validators == "rank 0" else [0, 3, 17, 24]
    edges[hvd.size()] = 24

    def history(distributed):
        model, optimizer = make_model(), keras.optimizers.SGD(0.5)
        model.compile(
            hvd.DistributedOptimizer(optimizer) if distributed else optimizer,
            "binary_crossentropy",
            metrics=[keras.metrics.AUC(name="auc"), keras.metrics.Precision(name="precision")],
        )
        own = slice(*edges[hvd.rank() : hvd.rank() + 2]) if distributed else slice(None)
        callbacks = [hvd.callbacks.CombineMetricsCallback()] * (distributed and has_callback)
        validation = (x[own], y[own]) if len(x[own]) else None
        logs = fit(model, distributed, callbacks, 2, validation_data=validation)
        return logs, model, own

    (ours, model, own), (theirs, reference, _) = history(True), history(False)
    assert ours.keys() == theirs.keys() >= {"loss", "auc", "val_auc"}
    for name in theirs:
        assert_allclose(ours[name], theirs[name], rtol=1e-5, err_msg=name)

    model.reset_metrics()
    if len(x[own]):
        model.evaluate(x[own], y[own], verbose=0)
    expected = reference.evaluate(x, y, verbose=0, return_dict=True)
    assert hvd.combine_metrics(model) == pytest.approx(expected, rel=1e-5)


@on_any_backend
def test_another_callback_may_evaluate_on_one_rank():
    def loss(distributed):
        model = trained(keras.optimizers.SGD(0.1), distributed)
        evaluate = lambda *_: hvd.rank() or model.evaluate([np.ones((1, 2))], np.ones(1), verbose=0)  # noqa: E731
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=evaluate)]
        return fit(model, distributed, callbacks)["loss"]

    assert_allclose(loss(True), loss(False), rtol=1e-5)


def test_logs_that_come_from_no_metric_are_averaged():
    class Logging(Subclassed):
        def train_step(self, *state_and_data):
            logs = dict.fromkeys(["loss", "other"], backend.to_tensor(1.0 + hvd.rank()))
            return (logs, state_and_data[0]) if keras.backend.backend() == "jax" else logs

    model = Logging()
    model.compile("sgd")
    logs = fit(model, True, [hvd.callbacks.CombineMetricsCallback()])
    assert logs == {name: [(hvd.size() + 1) / 2] for name in ("loss", "other")}


def test_a_metric_that_only_one_rank_has_built():
    truth, scores = (
        np.eye(3, dtype=np.float32)[[0, 1, 2, 2]],
        np.eye(3, dtype=np.float32)[[0, 1, 1, 2]],
    )
    f1, mean = keras.metrics.F1Score(), keras.metrics.Mean()
    mean.update_state([float(hvd.rank())])
    if hvd.rank() == hvd.size() - 1:
        f1.update_state(truth, scores)
    by_class, average = hvd.combine_metrics([f1, mean])
    assert_allclose(by_class, [1, 2 / 3, 2 / 3], rtol=1e-5)
    assert (average, float(mean.result())) == ((hvd.size() - 1) / 2, hvd.rank())


@needs_keras_3
def test_a_metric_in_bfloat16():
    total = keras.metrics.Sum(dtype="bfloat16")
    total.update_state([1.5])
    assert hvd.combine_metrics(total) == 1.5 * hvd.size()


def test_different_metrics_are_refused(several_ranks):
    with pytest.raises(hvd.HorovodInternalError, match="Mismatched metrics"):
        hvd.combine_metrics(keras.metrics.Recall() if hvd.rank() else keras.metrics.Precision())


def test_the_plain_mean_of_logs():
    logs = {"loss": float(hvd.rank()), "note": "text", **({"extra": 4} if hvd.rank() == 0 else {})}
    hvd.callbacks.MetricAverageCallback().on_epoch_end(0, logs)
    assert logs == {"loss": (hvd.size() - 1) / 2, "note": "text", "extra": 4}


class Recorder(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.rates = []

    def on_train_batch_end(self, batch, logs=None):
        self.rates.append(float(self.model.optimizer.learning_rate.numpy()))


@on_any_backend
def test_warm_up_and_schedule():
    recorder, size = Recorder(), hvd.size()
    callbacks = [
        hvd.callbacks.LearningRateWarmupCallback(0.1, warmup_epochs=2),
        hvd.callbacks.LearningRateScheduleCallback(0.1, 0.5, start_epoch=2, end_epoch=4),
        recorder,
    ]
    trained(keras.optimizers.SGD(1.0), True, callbacks, epochs=5)
    ramp = np.linspace(0.1 / size, 0.1, 2 * STEPS + 1)[1:]
    assert_allclose(recorder.rates, [*ramp, *[0.1] * STEPS, *[0.05] * 2 * STEPS], rtol=1e-6)


def test_momentum_follows_the_rate():
    """With a gradient of 1, the steps are those of a velocity that has no rate in it."""
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, use_bias=False)])
    model.set_weights([np.zeros((1, 1))])
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(1.0, 0.5)), lambda _, y: y)
    schedule = hvd.callbacks.LearningRateScheduleCallback(1.0, lambda epoch: 1 + epoch)
    logs = fit(model, False, [schedule], 3, (np.ones((1, 1)), np.ones((1, 1))))
    assert logs["lr"] == [1, 2, 3]
    assert_allclose(model.get_weights()[0], -(1 * 1 + 2 * 1.5 + 3 * 1.75))


@on_any_backend
def test_the_best_model_is_kept(tmp_path):
    callback = hvd.callbacks.BestModelCheckpoint("loss", mode="max")  # So the first is best.
    with pytest.raises(ValueError, match="needs a filepath"):
        trained(keras.optimizers.SGD(0.1), True, [callback])
    callback.filepath = str(tmp_path / "best.keras")
    trained(keras.optimizers.SGD(0.1), True, [callback], epochs=2)
    after_one_epoch = trained(keras.optimizers.SGD(0.1), False)
    assert (tmp_path / "best.keras").exists() == (hvd.rank() == 0)
    written = hvd.broadcast_object((tmp_path / "best.keras").read_bytes() if hvd.rank() == 0 else 0)
    (tmp_path / "copy.keras").write_bytes(written)
    assert_same_weights(keras.models.load_model(str(tmp_path / "copy.keras")), after_one_epoch)


def test_collectives_take_plain_values():
    rank, size = hvd.rank(), hvd.size()
    assert float(hvd.allreduce(float(rank))) == (size - 1) / 2
    assert int(hvd.allreduce(np.int32(1), "count", op=hvd.Sum)) == size
    assert list(map(int, hvd.allgather([rank]))) == list(range(size))
    assert int(hvd.broadcast(rank, size - 1)) == size - 1
    assert list(map(int, hvd.reducescatter(np.arange(size), op=hvd.Sum))) == [rank * size]


@pytest.mark.parametrize("module", ["", ".callbacks", ".elastic", ".layers"])
def test_public_names(module):
    public_names.check(f"roundel.keras{module}")


def test_every_back_end_takes_tensorflows_arguments():
    assert hvd.broadcast_object(hvd.rank(), 0, None, "one") == 0
    assert hvd.allgather_object(hvd.rank(), None, "all") == list(range(hvd.size()))
    model = make_model(hvd.rank())
    hvd.broadcast_variables(model.weights, 0, inplace=True)
    hvd.broadcast_variables([], 0)
    assert_same_weights(model, make_model(0))
    assert hvd.join() in range(hvd.size())


@on_any_backend
def test_batches_per_commit():
    model = trained(keras.optimizers.SGD(), True)
    state, seen = hvd.elastic.KerasState(model, batch=0), []
    state.commit = lambda: seen.append(state.batch)
    counting = hvd.elastic.UpdateBatchStateCallback(state)
    fit(model, True, [hvd.elastic.CommitStateCallback(state, 3), counting])
    assert seen == [3, 0]


@on_any_backend
def test_an_elastic_state_goes_back_to_before_the_first_step():
    model = make_model(hvd.rank())
    model.compile(hvd.DistributedOptimizer(keras.optimizers.Adagrad(0.1)), "binary_crossentropy")
    state = hvd.elastic.KerasState(model, epoch=0)
    reference = trained(keras.optimizers.Adagrad(0.1), False)
    state.sync()
    for _ in range(2):
        fit(model, True, [hvd.elastic.UpdateEpochStateCallback(state)])
        assert state.epoch == 1
        assert_same_weights(model, reference)
        state.restore()
    with pytest.raises(ValueError, match="make it with batch=0"):
        hvd.elastic.UpdateBatchStateCallback(state)


def test_an_elastic_state_builds_the_optimizers_that_rank_0_has_built():
    model = make_model()
    model.compile(keras.optimizers.Adam(0.01), "mse")
    if hvd.rank() == 0:
        fit(model, False)
    hvd.elastic.KerasState(model).sync()
    hvd.verify_mirrored([*model.weights, *model.optimizer.variables])
    assert model.optimizer.iterations.numpy() == STEPS
