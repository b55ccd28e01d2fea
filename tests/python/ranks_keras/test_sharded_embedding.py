"""ShardedEmbedding in `fit`, against Keras's own layer in one process. All ranks run it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import roundel.keras as hvd
from jobs import in_matrix
from roundel.keras._backends.active import backend, keras
from test_fit import ON_TENSORFLOW, fit

pytestmark = [
    pytest.mark.usefixtures("engine"),
    pytest.mark.skipif(not ON_TENSORFLOW, reason="it needs TensorFlow"),
]
START = np.random.default_rng(0).normal(size=(9, 3)).astype(np.float32)


def model_around(*layers):
    head = keras.layers.Dense(1, "sigmoid", kernel_initializer="ones", dtype="float32")
    return keras.Sequential([keras.Input([2], dtype="int32"), *layers, head])


@pytest.mark.parametrize(
    ("kind", "precision"),
    [
        ("unfused", "mixed_float16"),
        ("fused", "float32"),
        ("dynamic", "mixed_float16"),
        in_matrix("unfused", "float32"),
        in_matrix("fused", "mixed_float16"),
        in_matrix("dynamic", "float32"),
    ],
)
def test_fit(kind, precision):
    sparse = backend.adapter.sparse
    layer = hvd.layers.ShardedEmbedding(
        None if kind == "dynamic" else 9, 3, combiner="mean", placement="rows", dtype=precision,
        optimizer=sparse.SGD() if kind == "fused" else None,
    )  # fmt: skip
    sparse.assign(layer.embeddings, np.arange(9), START)
    model, optimizer = model_around(layer), hvd.DistributedOptimizer(keras.optimizers.SGD(0.5))
    if precision != "float32":
        optimizer = keras.mixed_precision.LossScaleOptimizer(optimizer)
    model.compile(optimizer, "binary_crossentropy")
    fit(model, True, [hvd.callbacks.BroadcastGlobalVariablesCallback(0)])

    plain = keras.layers.Embedding(9, 3)
    reference = model_around(plain, keras.layers.GlobalAveragePooling1D())
    plain.set_weights([START])
    reference.compile(keras.optimizers.SGD(0.5), "binary_crossentropy")
    fit(reference, False)
    tolerance = 1e-5 if precision == "float32" else 2e-3
    assert_allclose(sparse.gather(layer.embeddings)[1], plain.get_weights()[0], atol=tolerance)
    ids = np.array([[1, 8]])
    assert_allclose(model.predict(ids, verbose=0), reference(ids), atol=tolerance)


@pytest.mark.skipif(not hasattr(keras, "ops"), reason="Keras 2 tries, and gets an error")
def test_a_model_with_a_table_is_not_compiled():
    model = model_around(hvd.layers.ShardedEmbedding(9, 3, combiner="mean"))
    with pytest.warns(UserWarning, match="jit_compile=False"):
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD()), "mse", jit_compile=True)
    assert np.isfinite(fit(model, True)["loss"]).all()


def test_a_model_that_does_not_pass_training_on():
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.rows = hvd.layers.ShardedEmbedding(None, 1, "zeros", combiner="sum")

        def call(self, ids):
            return self.rows(ids)

    model = Model()
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)), "mse")
    fit(model, True)
    model.predict(np.array([[100, 101]]), verbose=0)
    keys, rows = backend.adapter.sparse.gather(model.rows.embeddings)
    assert keys.numpy().tolist() == list(range(9))
    assert np.abs(rows).min() > 0


def test_a_keras_save_is_refused_and_dump_is_whole(tmp_path):
    def make():
        model = model_around(hvd.layers.ShardedEmbedding(None, 3), keras.layers.Flatten())
        model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam(0.1)), "mse")
        return model

    model, resumed, sparse = make(), make(), backend.adapter.sparse
    fit(model, True)
    for save, name in ((model.save, "m.keras"), (model.save_weights, "m.weights.h5")):
        with pytest.raises(ValueError, match="hold all rows of the sharded table"):
            save(str(tmp_path / name))
    folder = hvd.broadcast_object(tmp_path / "checkpoint")
    sparse.dump(folder, model)
    sparse.load(folder, resumed)
    assert fit(resumed, True) == fit(model, True)


def test_a_keras_save_of_a_static_shard_is_refused(tmp_path, several_ranks):
    model = model_around(hvd.layers.ShardedEmbedding(9, 3, combiner="mean", placement="rows"))
    with pytest.raises(ValueError, match="hold all rows of the sharded table"):
        model.save(str(tmp_path / "m.keras"))
