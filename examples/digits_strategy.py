"""Trains a classifier of handwritten digits, with the same code under two strategies.

    pip install tensorflow scikit-learn
    roundelrun -np 2 python examples/digits_strategy.py
    python examples/digits_strategy.py --tensorflow

The images are the UCI "Optical Recognition of Handwritten Digits" set, by E. Alpaydin and
C. Kaynak.
"""

import sys

import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

if "--tensorflow" in sys.argv:
    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
else:
    import roundel.tensorflow

    strategy = roundel.tensorflow.MirroredStrategy()

BATCH_SIZE = 64  # Of all replicas together.
keras = tf.keras

images, labels = load_digits(return_X_y=True)
images = (images / 16).astype("float32")
x, test_x, y, test_y = train_test_split(images, labels, test_size=0.2, random_state=0)
training = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x), seed=0).batch(BATCH_SIZE)
held_out = tf.data.Dataset.from_tensor_slices((test_x, test_y)).batch(BATCH_SIZE)

keras.utils.set_random_seed(0)
with strategy.scope():
    model = keras.Sequential(
        [keras.Input([64]), keras.layers.Dense(128, activation="relu"), keras.layers.Dense(10)]
    )
    optimizer = keras.optimizers.Adam(1e-2)
    accuracy = keras.metrics.SparseCategoricalAccuracy()


def train(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    with tf.GradientTape() as tape:
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(images))
        loss = tf.nn.compute_average_loss(losses, global_batch_size=BATCH_SIZE)
    variables = model.trainable_variables
    optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
    return loss


@tf.function
def train_step(batch: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
    return strategy.reduce("SUM", strategy.run(train, batch), axis=None)


@tf.function
def test_step(batch: tuple[tf.Tensor, tf.Tensor]) -> None:
    strategy.run(lambda images, labels: accuracy.update_state(labels, model(images)), batch)


batches = strategy.experimental_distribute_dataset(training)
for epoch in range(12):
    losses = [float(train_step(batch)) for batch in batches]
    print(f"epoch {epoch + 1}: loss {sum(losses) / len(losses):.4f}")
for batch in strategy.experimental_distribute_dataset(held_out):
    test_step(batch)
print(f"held-out accuracy {float(accuracy.result()):.1%}")
