"""each_adapter.py ADAPTER: trains one weight on 2 ranks, under whichever launcher has started them.

The weight starts at 1 + 7 * rank, and the gradient is rank + 1. So only ranks that mirror it and
average their gradients end at the right value.
"""

import os
import sys

RATE, STEPS = 0.25, 2
EXPECTED = 1 - STEPS * RATE * 1.5


def with_torch():
    import torch

    import roundel.torch as hvd

    hvd.init()
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(model.weight, 1 + 7 * hvd.rank())
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), RATE))
    hvd.mirror(model, optimizer)
    for _ in range(STEPS):
        optimizer.zero_grad()
        model(torch.tensor([hvd.rank() + 1.0])).backward()
        optimizer.step()
    return model.weight.item()


def with_tensorflow():
    import tensorflow as tf

    import roundel.tensorflow as hvd

    hvd.init()
    weight = tf.Variable(1.0 + 7 * hvd.rank())
    hvd.broadcast_variables([weight], 0)
    for _ in range(STEPS):
        with tf.GradientTape() as tape:
            loss = weight * (hvd.rank() + 1)
        weight.assign_sub(RATE * hvd.DistributedGradientTape(tape).gradient(loss, [weight])[0])
    return float(weight)


def with_keras():
    import keras
    import numpy as np

    import roundel.keras as hvd

    hvd.init()
    start = keras.initializers.Constant(1.0 + 7 * hvd.rank())
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer=start)
    model = keras.Sequential([keras.Input([1]), layer])
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(RATE)), loss="mae")
    model.fit(np.full((1, 1), hvd.rank() + 1.0), np.full((1, 1), -9.0), epochs=STEPS, verbose=0)
    return model.get_weights()[0].item()


def with_jax():
    import jax
    import jax.numpy as jnp

    import roundel.jax as hvd

    hvd.init()
    weight = hvd.broadcast(jnp.array(1.0 + 7 * hvd.rank()), 0)
    step = jax.jit(lambda w, x: w - RATE * hvd.allreduce(jax.grad(jnp.multiply)(w, x)))
    for _ in range(STEPS):
        weight = step(weight, hvd.rank() + 1.0)
    return float(weight)


def train(adapter):
    weight = globals()[f"with_{adapter}"]()
    assert weight == EXPECTED, weight
    os.write(1, f"{adapter} has trained\n".encode())


def train_spawned(rank, adapter, port):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    train(adapter)


if __name__ == "__main__":
    train(sys.argv[1])
