"""Times a tf.function training step. Rank 0 prints the medians in microseconds, as JSON.

usage, under a launcher: tensorflow_step.py none|roundel|horovod|multiworker

`none` does not communicate, and `multiworker` is MultiWorkerMirroredStrategy.
"""

import contextlib
import importlib
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from types import ModuleType
from typing import Optional

import numpy as np
import tensorflow as tf

RANK = int(os.environ["PMI_RANK"])
SIZE = int(os.environ["PMI_SIZE"])
WIDTHS = [64, 256]
LAYERS = 64  # Of two variables each.
BATCH = 32
WARM_UP, STEPS = 10, 100


class Model:
    def __init__(self, width: int) -> None:
        random = np.random.default_rng(0)
        kernels = random.normal(0, 0.1 / width**0.5, (LAYERS, width, width)).astype(np.float32)
        self.layers = [(tf.Variable(kernel), tf.Variable(tf.zeros(width))) for kernel in kernels]
        self.variables = tf.nest.flatten(self.layers)
        self.optimizer = tf.keras.optimizers.SGD(0.01)
        own = np.random.default_rng(1 + RANK).normal(size=(BATCH, width))
        self.inputs = tf.constant(own, tf.float32)

    def step(
        self, inputs: tf.Tensor, wrap: Callable[[tf.GradientTape], tf.GradientTape]
    ) -> tf.Tensor:
        with tf.GradientTape() as tape:
            for kernel, bias in self.layers:
                inputs += tf.tanh(tf.nn.bias_add(inputs @ kernel, bias))
            loss = tf.reduce_mean(tf.square(inputs))
        gradients = wrap(tape).gradient(loss, self.variables)
        self.optimizer.apply_gradients(zip(gradients, self.variables))
        return loss


def median_time(step: Callable[[tf.Tensor], tf.Tensor], inputs: tf.Tensor) -> float:
    compiled, times = tf.function(step, autograph=False), []
    for _ in range(WARM_UP + STEPS):
        start = time.perf_counter()
        compiled(inputs).numpy()
        times.append(time.perf_counter() - start)
    return statistics.median(times[WARM_UP:]) * 1e6


def measure(
    library: str, width: int, hvd: Optional[ModuleType], strategy: tf.distribute.Strategy
) -> float:
    with strategy.scope() if strategy else contextlib.nullcontext():
        model = Model(width)
    wrap = hvd.DistributedGradientTape if hvd else lambda tape: tape

    def step(inputs: tf.Tensor) -> tf.Tensor:
        if strategy:
            return strategy.run(lambda own: model.step(own, wrap), [inputs])
        return model.step(inputs, wrap)

    median = median_time(step, model.inputs)
    if library != "none":
        bias = tf.identity(model.variables[-1])
        gathered = hvd.allgather(bias) if hvd else strategy.gather(bias, 0)
        replicas = gathered.numpy().reshape(SIZE, -1)
        if not (replicas == replicas[0]).all() or not replicas.any():
            raise RuntimeError("the replicas differ, or have not trained")
    return median


def main(library: str) -> None:
    tf.config.threading.set_intra_op_parallelism_threads(1)
    hvd = strategy = None
    if library == "multiworker":
        workers = [f"localhost:{port}" for port in os.environ["WORKER_PORTS"].split()]
        task = {"type": "worker", "index": RANK}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": workers}, "task": task})
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
    elif library != "none":
        hvd = importlib.import_module(f"{library}.tensorflow")
        hvd.init()
    medians = {width: measure(library, width, hvd, strategy) for width in WIDTHS}
    if RANK == 0:
        print(json.dumps(medians))


if __name__ == "__main__":
    main(*sys.argv[1:])
