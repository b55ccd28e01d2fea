"""The manual's samples work."""

import tensorflow as tf

import roundel.tensorflow as hvd
from manual import run_sample
from oracles import BATCH, assert_same, batches, keras


def make_model():
    return keras.Sequential([keras.Input([3]), keras.layers.Dense(1, kernel_initializer="ones")])


def test_the_one_line(folder):
    dataset, path = batches().take(2), folder / "model.keras"
    run_sample("from-mirrored-strategy", 0, make_model=make_model, dataset=dataset, path=path)
    alone = make_model()
    alone.compile("adam", "mse")
    alone.fit(dataset, epochs=2, verbose=0)
    assert_same(keras.models.load_model(path).get_weights(), alone.get_weights())


def test_splitting_for_a_distributed_optimizer():
    model, alone = make_model(), make_model()
    model.weights[0].assign(model.weights[0] + hvd.rank())  # As an initializer without a seed does.
    names = {"tf": tf, "hvd": hvd, "losses_of": tf.math.squared_difference, "batch_size": BATCH}
    optimizer = keras.optimizers.SGD(0.1)
    run_sample(
        "from-mirrored-strategy", 1, **names, model=model, optimizer=optimizer, dataset=batches()
    )
    for x, y in batches():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((y - alone(x)) ** 2) / BATCH
        for weight, gradient in zip(alone.weights, tape.gradient(loss, alone.weights), strict=True):
            weight.assign_sub(0.1 * gradient)
    assert_same(model.get_weights(), alone.get_weights())
