"""Trains a classifier of scikit-learn's handwritten digits, in a custom TensorFlow loop.

    pip install tensorflow scikit-learn
    roundelrun -np 2 python examples/digits_tensorflow.py

The numbered lines are all that differs from a script for one process. The images are the UCI
"Optical Recognition of Handwritten Digits" set, by E. Alpaydin and C. Kaynak.
"""

import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import roundel.tensorflow as hvd

EPOCHS = 20
BATCH_SIZE = 64  # Of all ranks together.

hvd.init()  # 1. Connect to the other ranks.
images, labels = load_digits(return_X_y=True)
images = (images / 16).astype("float32").reshape(-1, 8, 8, 1)
x, test_x, y, test_y = train_test_split(images, labels, test_size=0.2, random_state=0)

# 2. Take this rank's part of the data. All ranks must have equally many batches to train on.
batches = (
    tf.data.Dataset.from_tensor_slices((x, y))
    .shuffle(len(y), seed=0)
    .batch(BATCH_SIZE, drop_remainder=True)
    .map(lambda *batch: tuple(part[hvd.rank() :: hvd.size()] for part in batch))
)
test_x, test_y = test_x[hvd.rank() :: hvd.size()], test_y[hvd.rank() :: hvd.size()]

tf.keras.utils.set_random_seed(hvd.rank())
layers = tf.keras.layers
model = tf.keras.Sequential(
    [
        tf.keras.Input((8, 8, 1)),
        layers.Conv2D(32, 3, padding="same", activation="relu"),
        layers.MaxPooling2D(),
        layers.Flatten(),
        layers.Dense(10),
    ]
)
optimizer = tf.keras.optimizers.Adam(1e-2)
hvd.mirror(model, optimizer)  # 3. Start from the same weights.
mean_loss = tf.keras.metrics.Mean()


@tf.function
def train(images: tf.Tensor, labels: tf.Tensor) -> None:
    with tf.GradientTape() as tape:
        logits = model(images, training=True)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
        loss = tf.reduce_mean(losses)
    tape = hvd.DistributedGradientTape(tape)  # 4. Average the gradients.
    gradients = tape.gradient(loss, model.trainable_variables)
    optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
    mean_loss.update_state(losses)


for epoch in range(1, EPOCHS + 1):
    mean_loss.reset_state()
    for batch in batches:
        train(*batch)
    accuracy = tf.keras.metrics.SparseCategoricalAccuracy()
    accuracy.update_state(test_y, model(test_x))
    loss, held_out = hvd.combine_metrics([mean_loss, accuracy])  # 5. Combine the results.
    if hvd.rank() == 0:
        print(f"epoch {epoch}/{EPOCHS}: loss {loss:.4f}, held-out accuracy {held_out:.1%}")
