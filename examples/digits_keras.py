"""Trains a classifier of scikit-learn's handwritten digits with `fit`, on any back end.

    pip install keras scikit-learn
    KERAS_BACKEND=torch roundelrun -np 2 python examples/digits_keras.py

The numbered lines are all that differs from a script for one process. The images are the UCI
"Optical Recognition of Handwritten Digits" set, by E. Alpaydin and C. Kaynak.
"""

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import roundel.keras as hvd

BATCH_SIZE = 64  # Of all ranks together.

hvd.init()  # 1. Connect to the other ranks.
images, labels = load_digits(return_X_y=True)
images = (images / 16).astype("float32").reshape(-1, 8, 8, 1)
x, test_x, y, test_y = train_test_split(images, labels, test_size=0.2, random_state=0)

own = slice(hvd.rank(), None, hvd.size())  # 2. Take this rank's part of the data.

keras.utils.set_random_seed(hvd.rank())
model = keras.Sequential(
    [
        keras.Input((8, 8, 1)),
        keras.layers.Conv2D(32, 3, padding="same", activation="relu"),
        keras.layers.MaxPooling2D(),
        keras.layers.Flatten(),
        keras.layers.Dense(10, activation="softmax"),
    ]
)
model.compile(
    hvd.DistributedOptimizer(keras.optimizers.Adam(1e-2)),  # 3. Average the gradients.
    "sparse_categorical_crossentropy",
    metrics=["accuracy"],
)
history = model.fit(
    x[own],
    y[own],
    batch_size=BATCH_SIZE // hvd.size(),
    epochs=12,
    validation_data=(test_x[own], test_y[own]),
    verbose=2 if hvd.rank() == 0 else 0,
)
if hvd.rank() == 0:
    print(f"held-out accuracy {history.history['val_accuracy'][-1]:.1%}")
