"""The public names stay, and the manual's samples work."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import public_names
import roundel.tensorflow as hvd
from manual import run_sample
from models import assert_like_one_process, batch
from roundel.keras._backends.active import keras


@pytest.mark.parametrize(
    "module",
    ["", ".elastic", ".sparse", ".keras", ".keras.callbacks", ".keras.elastic"],
)
def test_public_names(module):
    public_names.check(f"roundel.tensorflow{module}")


def loss_of(y, outputs):
    return tf.reduce_mean(tf.square(y - outputs))


def given():
    model = keras.Sequential([keras.Input([], dtype="int64"), keras.layers.Embedding(7, 2)])
    model.set_weights([np.arange(14).reshape(7, 2) / 14])
    optimizer = keras.optimizers.SGD(0.5)
    modules = {"tf": tf, "keras": keras, "hvd": hvd}
    return {**modules, "model": model, "optimizer": optimizer, "loss_of": loss_of}


def gradients_of(model, x, y):
    with tf.GradientTape() as tape:
        loss = loss_of(y, model(x))
    return tape.gradient(loss, model.trainable_variables)


def assert_like_one_step(train, reference_optimizer=None):
    """`train(names, x, y)` runs a sample."""

    def weights(distributed):
        names = given()
        model = names["model"]
        if distributed:
            train(names, *batch(0, distributed))
        else:
            gradients = gradients_of(model, *batch(0, distributed))
            optimizer = reference_optimizer or names["optimizer"]
            optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        return model.get_weights()

    assert_like_one_process(weights)


def test_a_training_step():
    assert_like_one_step(lambda names, x, y: run_sample("tensorflow", 0, **names)["train"](x, y))


def test_clipping():
    def train(names, x, y):
        with tf.GradientTape() as tape:
            loss = loss_of(y, names["model"](x))
        variables = names["model"].trainable_variables
        run_sample("tensorflow", 1, **names, tape=tape, loss=loss, variables=variables)

    assert_like_one_step(train, keras.optimizers.SGD(0.5, global_clipnorm=1.0))


def test_fit():
    def train(names, x, y):
        share = tf.data.Dataset.from_tensors((x, y))
        run_sample("keras", 0, **names, loss="mse", metrics=[], my_share=share)

    assert_like_one_step(train)


def test_metrics():
    random = np.random.default_rng(0)
    scores, labels = random.random(30, np.float32), random.integers(2, size=30)
    own = np.arange(30) % (2 * hvd.size() - 1) // 2 == hvd.rank()
    auc, recall = keras.metrics.AUC(), keras.metrics.Recall()
    auc.update_state(labels[own], scores[own])
    recall.update_state(labels[own], scores[own])
    model = given()["model"]
    model.compile(loss="mse")
    share = tf.data.Dataset.from_tensors(batch(0, True))
    names = run_sample(
        "keras", 1, hvd=hvd, model=model, my_share=share, auc_metric=auc, recall_metric=recall
    )
    x, y = batch(0, False)
    assert_allclose(names["logs"]["loss"], loss_of(y, model(x)), rtol=1e-6)
    assert_allclose(names["auc"], keras.metrics.AUC()(labels, scores), rtol=1e-6)
    assert_allclose(names["recall"], keras.metrics.Recall()(labels, scores), rtol=1e-6)


def test_saving_a_table(tmp_path):
    table, ids = hvd.sparse.Variable(shape=(32, 4)), tf.constant([hvd.rank(), 9])
    before = hvd.sparse.all2all_dense_embedding(table, ids)
    names = {"sok": hvd.sparse, "optimizer": keras.optimizers.SGD(0.1)}
    folder = hvd.broadcast_object(str(tmp_path / "saved"))
    run_sample("checkpoints", 1, **names, folder=folder, model_or_variables=[table])
    assert_allclose(hvd.sparse.all2all_dense_embedding(table, ids), before)


def test_lookups():
    if hvd.size() != 2:
        pytest.skip("its table is large")
    ids, head = tf.ragged.constant([[1, 2], [3]], tf.int64), keras.layers.Dense(1)
    head.build((None, 128))
    names = run_sample(
        "embeddings", 1, tf=tf, keras=keras, user_ids=ids, item_ids=ids, head=head, loss_of=tf.norm
    )
    after = hvd.sparse.lookup_sparse([names["users"]], [ids], combiners=["sum"])
    assert not np.array_equal(after[0], names["rows"][0])


def test_the_layer():
    import roundel.keras

    names = run_sample("embeddings", 2, roundel=roundel, input_dim=5, output_dim=3, options={})
    assert names["layer"](tf.constant([[1, 4]])).shape == (1, 2, 3)


def test_elastic_fit():
    import roundel.keras

    elastic, model = roundel.keras.elastic, given()["model"]
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.5)), "mse")
    state = elastic.KerasState(model, epoch=0, batch=0)
    kinds = ("CommitState", "UpdateEpochState", "UpdateBatchState")
    callbacks = [getattr(elastic, f"{kind}Callback")(state) for kind in kinds]
    batches = tf.data.Dataset.from_tensors(batch(0, True)).repeat(2)
    names = run_sample("elastic", 1, hvd=hvd, model=model, my_batches=batches, callbacks=callbacks)
    names["train"](state)
    assert (state.epoch, int(model.optimizer.iterations)) == (10, 20)
    state.batch = 1
    model.fit(batches, epochs=2, callbacks=callbacks, verbose=0)
    assert int(model.optimizer.iterations) == 23
