"""Keras's own calls on models with sharded tables, and their stock copies. All ranks run it."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import roundel.keras as hvd
from roundel.keras._backends.active import backend, keras
from test_fit import ON_TENSORFLOW

pytestmark = [
    pytest.mark.usefixtures("engine"),
    pytest.mark.skipif(not ON_TENSORFLOW, reason="it needs TensorFlow"),
]
ROWS = np.random.default_rng(0).normal(size=(300, 2)).astype(np.float32)
KEYS = np.arange(300) * 2**53 + np.arange(300) % 2
SERVE = """
import pickle, sys
import numpy as np, tensorflow as tf
inputs, expected = pickle.load(open("sample", "rb"))
for serve in (tf.keras.models.load_model("m.keras"), (loaded := tf.saved_model.load("m")).serve):
    for got, want in zip(serve([tf.constant(each) for each in inputs]), expected):
        np.testing.assert_allclose(got, want, atol=1e-5)
assert "roundel" not in sys.modules
"""


def layer_of(keys, **options):
    """`keys` are those of a dynamic table, or the number of rows of a static one."""
    is_static = isinstance(keys, int)
    layer = hvd.layers.ShardedEmbedding(keys if is_static else None, 2, placement="rows", **options)
    keys = np.arange(keys) if is_static else keys
    backend.adapter.sparse.assign(layer.embeddings, keys, ROWS[: len(keys)])
    return layer


def summing_model(**optimizer_options):
    """Predicts the sum of an id's rows in an unfused, a fused and a dynamic table."""
    ids, fused = keras.Input((), dtype="int64"), backend.adapter.sparse.SGD()
    layers = [layer_of(4), layer_of(4, optimizer=fused), layer_of(np.arange(4))]
    model = keras.Model(ids, keras.layers.Add()([layer(ids) for layer in layers]))
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.1, **optimizer_options))
    model.compile(optimizer, "mse", run_eagerly=True)
    return model


def test_fit_validates_uneven_shards_and_keeps_the_best_rows(tmp_path):
    model, folder, ids = summing_model(), hvd.broadcast_object(tmp_path), np.arange(4)
    own = ids[: 3 if hvd.rank() == 0 else 1]
    every = np.concatenate(hvd.allgather_object(own))

    def fit(model, epochs, *callbacks):
        saver = hvd.callbacks.ShardedCheckpoint(folder, save_best_only=True, resume=True)
        return model.fit(
            ids, np.zeros((4, 2)), epochs=epochs, verbose=0, validation_batch_size=1,
            validation_data=(own, 3 * ROWS[own]), callbacks=[saver, *callbacks],
        ).history["val_loss"]  # fmt: skip

    # Each step takes 0.1 * 2 / 8 of the prediction from each of the three tables.
    shrinks, start = 1 - 3 * 0.025, 3 * ROWS[:4]
    losses = [np.mean((start[every] * (1 - shrinks**steps)) ** 2) for steps in (1, 2)]
    stop = keras.callbacks.EarlyStopping(patience=1, restore_best_weights=True)
    assert_allclose(fit(model, 5, stop), losses, rtol=1e-4)
    assert_allclose(model.predict(own, batch_size=1, verbose=0), shrinks * start[own], atol=1e-5)
    assert_allclose(fit(summing_model(), 2), losses[1:], rtol=1e-4)


def test_what_would_lose_rows_is_refused_when_fit_starts(tmp_path):
    data, callbacks = (np.arange(4), np.zeros((4, 2))), keras.callbacks
    for callback in (
        callbacks.ModelCheckpoint(f"{tmp_path}/m.weights.h5", save_weights_only=True),
        callbacks.BackupAndRestore(str(tmp_path)),
    ):
        with pytest.raises(ValueError, match="ShardedCheckpoint instead"):
            summing_model().fit(*data, callbacks=[callback])
    with pytest.raises(ValueError, match="a moving average would miss"):
        summing_model(use_ema=True).fit(*data)


def test_weights_go_back_only_where_they_came_from(several_ranks):
    model, ids = summing_model(), np.arange(5)
    before = model.get_weights()
    model.set_weights([(w + 3 * w) / 2 for w in before])
    assert_allclose(model(ids[:4]), 6 * ROWS[:4], atol=1e-5)
    static, _, dynamic = model.layers[1:4]
    dynamic(ids, training=True)
    model.set_weights(before)
    assert_array_equal(dynamic(ids, training=False), [*ROWS[:4], [0, 0]])
    static.set_weights([ROWS[4:8]])
    assert_array_equal(static(ids[:4]), ROWS[4:8])
    for use in (np.asarray, pickle.dumps):
        with pytest.raises(TypeError, match="only this rank's rows"):
            use(before[0])
    with pytest.raises(ValueError, match="all 4 x 2 values"):
        static.set_weights([ROWS[:2]])
    if hvd.rank() == 0:
        static.set_weights(before[:1])
    with pytest.raises(Exception, match="Mismatched loads"):
        static(ids[:4])


def test_ids_that_a_float_has_rounded_are_refused():
    with pytest.raises(Exception, match="of dtype int64"):
        layer_of(KEYS)(KEYS.astype(np.float32))


def test_a_local_copy_serves_without_roundel(tmp_path):
    ids, keys = (keras.Input([3], dtype="int64") for _ in range(2))
    words, weights = keras.Input([3], dtype="string"), keras.Input([3])
    masking = layer_of(["", "a", "b"], mask_zero=True)
    nested = keras.Sequential([keras.Input([3], dtype="int64"), layer_of(4, mask_zero=True)])
    mean = keras.layers.GlobalAveragePooling1D()
    outputs = [
        layer_of(KEYS)(keys),
        masked := masking(words),
        mean(masked),
        mean(keras.layers.Dense(2, use_bias=False, kernel_initializer="identity")(nested(ids))),
        layer_of(4, combiner="sqrtn", padding_id=1)(ids, weights=weights),
        layer_of(["", "a", "b"], combiner="mean", mask_zero=True)(words),
    ]
    model, zero = keras.Model([ids, keys, words, weights], outputs), np.zeros(2)
    inputs = [
        np.array([[2, 1, 0]]), np.array([[KEYS[299], KEYS[129] - 1, KEYS[128]]]), [["b", "?", ""]],
        [[3.0, 9.0, 4.0]],
    ]  # fmt: skip
    expected = [
        [[ROWS[299], zero, ROWS[128]]], [[ROWS[2], zero, ROWS[0]]], [ROWS[2] / 2],
        [ROWS[1:3].mean(0)], [(3 * ROWS[2] + 4 * ROWS[0]) / 5], [ROWS[2] / 2],
    ]  # fmt: skip
    local = hvd.to_local(model, root_rank=0)
    assert (local is None) == (hvd.rank() != 0)
    for each in filter(None, (model, local)):
        results = each(list(map(backend.to_tensor, inputs)), training=False)
        for got, want in zip(results, expected, strict=True):
            assert_allclose(got, want, atol=1e-5)
    if local is not None:
        local.save(str(tmp_path / "m.keras"))
        local.export(str(tmp_path / "m"))
        (tmp_path / "sample").write_bytes(pickle.dumps((inputs, expected)))
        subprocess.run([sys.executable, "-c", SERVE], cwd=tmp_path, check=True)
    with pytest.raises(ValueError, match="to_local"):
        nested.export(str(tmp_path / "sharded"))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 2e-3), ("int8", 2e-2)])
def test_a_narrow_copy_pools_ragged_ids_after_a_save(dtype, tolerance, tmp_path):
    ids = keras.Input([None], dtype="int64", ragged=True)
    model = keras.Model(ids, layer_of(np.arange(4), combiner="mean")(ids))
    hvd.to_local(model, dtype=dtype).save(path := str(tmp_path / "m.keras"))
    local, bags = keras.models.load_model(path), sys.modules["tensorflow"].ragged.constant
    assert (dtype, (4, 2)) in [(w.dtype.name, w.shape) for w in local.get_weights()]
    got = local(bags([[0, 3], [], [2]], "int64"))
    assert_allclose(got, [ROWS[[0, 3]].mean(0), [0, 0], ROWS[2]], atol=tolerance)


def test_a_copy_of_a_subclassed_model_has_its_own_weights(tmp_path):
    sparse = backend.adapter.sparse

    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.tables, self.own = {"a": layer_of(KEYS)}, sparse.Variable(ROWS[:4])
            self.head = keras.layers.Dense(1, kernel_initializer="ones")

        def call(self, ids):
            return self.head(
                self.tables["a"](ids) + sparse.all2all_dense_embedding(self.own, ids % 4)
            )

    model, ids = Model(), KEYS[[5, 200]]
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD()), "mse")
    model(ids)
    local = hvd.to_local(model)
    model.head.kernel.assign(np.zeros((2, 1), np.float32))
    assert_allclose(local(ids)[:, 0], (ROWS[[5, 200]] + ROWS[[1, 0]]).sum(1), atol=1e-5)
    local.export(str(tmp_path / "m"))


@pytest.mark.matrix
def test_tensorboard_plots_a_model_with_tables(tmp_path):
    board = keras.callbacks.TensorBoard(tmp_path, histogram_freq=1, write_images=True)
    summing_model().fit(np.arange(4), np.zeros((4, 2)), verbose=0, callbacks=[board])
    assert list(tmp_path.rglob("events.*"))


def test_a_layer_takes_pretrained_rows_and_thaws():
    layer = hvd.layers.ShardedEmbedding(4, 2, weights=[ROWS[:4]], trainable=False)
    model, ids = keras.Sequential([keras.Input((), dtype="int64"), layer]), np.arange(4)
    assert not model.trainable_weights
    layer.trainable = True
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(1.0)), "mse", run_eagerly=True)
    model.train_on_batch(ids, np.zeros((4, 2)))
    assert_allclose(model(ids), 0.75 * ROWS[:4], atol=1e-6)


def test_a_copy_reaches_no_sharded_table_through_a_closure(tmp_path):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.layer = layer_of(4)
            self.look_up = lambda ids: self.layer(ids)

        def call(self, ids):
            return self.look_up(ids)

    model, ids = Model(), np.arange(4)
    model(ids)
    local = hvd.to_local(model)
    backend.adapter.sparse.assign(model.layer.embeddings, ids, np.zeros((4, 2)))
    assert_array_equal(local(ids), ROWS[:4])
    with pytest.raises(ValueError, match=r"use model\.export"):
        local.save(tmp_path / "model.keras")
