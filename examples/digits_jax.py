"""Trains a classifier of scikit-learn's handwritten digits with JAX and Optax.

    pip install jax optax scikit-learn
    roundelrun -np 2 python examples/digits_jax.py

The numbered lines are all that differs from a script for one process. The images are the UCI
"Optical Recognition of Handwritten Digits" set, by E. Alpaydin and C. Kaynak.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import roundel.jax as hvd

BATCH_SIZE = 60  # Of all ranks together.
EPOCHS = 20

Params = list[dict[str, jax.Array]]

hvd.init()  # 1. Connect to the other ranks.
images, labels = load_digits(return_X_y=True)
x, test_x, y, test_y = train_test_split(images / 16, labels, test_size=0.2, random_state=0)


def dense(key: jax.Array, inputs: int, outputs: int) -> dict[str, jax.Array]:
    kernel = jax.random.normal(key, (inputs, outputs)) / inputs**0.5
    return {"kernel": kernel, "bias": jnp.zeros(outputs)}


def predict(params: Params, images: jax.Array) -> jax.Array:
    hidden, last = params
    features = jax.nn.relu(images @ hidden["kernel"] + hidden["bias"])
    return features @ last["kernel"] + last["bias"]


def loss(params: Params, images: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(predict(params, images), labels).mean()


@jax.jit
def step(
    params: Params, state: optax.OptState, images: jax.Array, labels: jax.Array
) -> tuple[Params, optax.OptState]:
    updates, state = optimizer.update(jax.grad(loss)(params, images, labels), state, params)
    return optax.apply_updates(params, updates), state


keys = jax.random.split(jax.random.key(hvd.rank()))
params = hvd.mirror([dense(keys[0], 64, 128), dense(keys[1], 128, 10)])  # 2. Start alike.
optimizer = hvd.DistributedOptimizer(optax.adamw(1e-2))  # 3. Average the gradients.
state = optimizer.init(params)
own = slice(hvd.rank(), None, hvd.size())  # 4. Take this rank's part of the data.

for epoch in range(EPOCHS):
    order = np.random.default_rng(epoch).permutation(len(y))
    for batch in order[: len(y) - len(y) % BATCH_SIZE].reshape(-1, BATCH_SIZE):
        params, state = step(params, state, x[batch[own]], y[batch[own]])
    right = (predict(params, test_x[own]).argmax(1) == test_y[own]).sum()
    right = hvd.allreduce(right, op=hvd.Sum)  # 5. Report on all ranks' data.
    if hvd.rank() == 0:
        print(f"epoch {epoch + 1}: held-out accuracy {right / len(test_y):.1%}")
