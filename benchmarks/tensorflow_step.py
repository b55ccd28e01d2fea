"""Times a tf.function training step. Rank 0 prints the medians in microseconds, as JSON.

usage, under a launcher: tensorflow_step.py none|roundel|horovod|multiworker|mirrored

`none` does not communicate. `multiworker` and `mirrored` are TensorFlow's strategies; the second
runs in one process. In `roundel`, the tape, the optimizer and the strategy take turns.
"""

import importlib
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

RANK = int(os.environ["PMI_RANK"])
REPLICAS = 2
WIDTHS = [64, 256]
LAYERS = 64  # Of two variables each.
BATCH = 32
TURNS, STEPS = 21, 5  # The first turn warms up.


def same(value: object) -> object:
    return value


class Contender(NamedTuple):
    gather: Callable[[tf.Tensor], tf.Tensor]
    strategy: tf.distribute.Strategy = tf.distribute.get_strategy()
    wrap_tape: Callable[[tf.GradientTape], tf.GradientTape] = same
    wrap_optimizer: Callable[[tf.keras.optimizers.SGD], tf.keras.optimizers.SGD] = same
    splits_each_step: bool = False
    """Otherwise every step has the same batch, which is in place already."""


class Model:
    def __init__(self, width: int, contender: Contender) -> None:
        self.contender, strategy = contender, contender.strategy
        random = np.random.default_rng(0)
        kernels = random.normal(0, 0.1 / width**0.5, (LAYERS, width, width)).astype(np.float32)
        with strategy.scope():
            self.layers = [(tf.Variable(each), tf.Variable(tf.zeros(width))) for each in kernels]
            self.optimizer = contender.wrap_optimizer(tf.keras.optimizers.SGD(0.01))
        self.variables = tf.nest.flatten(self.layers)
        shape = (BATCH * strategy.num_replicas_in_sync, width)
        batch = np.random.default_rng(1 + RANK).normal(size=shape).astype(np.float32)
        dataset = tf.data.Dataset.from_tensors(batch).repeat()
        self.batches = iter(strategy.experimental_distribute_dataset(dataset))
        self.batch = next(self.batches)
        self.step = tf.function(self._step, autograph=False)

    def _step(self) -> tf.Tensor:
        strategy = self.contender.strategy
        batch = next(self.batches) if self.contender.splits_each_step else self.batch
        losses = strategy.run(self._train, [batch])
        return strategy.experimental_local_results(losses)[0]

    def _train(self, inputs: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            for kernel, bias in self.layers:
                inputs += tf.tanh(tf.nn.bias_add(inputs @ kernel, bias))
            loss = tf.reduce_mean(tf.square(inputs))
        gradients = self.contender.wrap_tape(tape).gradient(loss, self.variables)
        self.optimizer.apply_gradients(zip(gradients, self.variables))
        return loss

    def check(self) -> None:
        bias = self.contender.strategy.run(lambda: self.variables[-1][None] + 0)
        replicas = self.contender.gather(bias).numpy()
        if not (replicas == replicas[0]).all() or not replicas.any():
            raise RuntimeError("the replicas differ, or have not trained")


def median_times(models: dict[str, Model]) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(TURNS):
        for name, model in models.items():
            for _ in range(STEPS):
                start = time.perf_counter()
                model.step().numpy()
                times[name].append(time.perf_counter() - start)
    for model in models.values():
        model.check()
    return {name: statistics.median(own[STEPS:]) * 1e6 for name, own in times.items()}


def under(strategy: tf.distribute.Strategy) -> Contender:
    return Contender(lambda value: strategy.gather(value, 0), strategy)


def contenders_of(library: str) -> dict[str, Contender]:
    if library == "none":
        return {library: Contender(same)}
    if library == "mirrored":
        [cpu] = tf.config.list_physical_devices("CPU")
        logical = [tf.config.LogicalDeviceConfiguration()] * REPLICAS
        tf.config.set_logical_device_configuration(cpu, logical)
        devices = [f"CPU:{index}" for index in range(REPLICAS)]
        return {library: under(tf.distribute.MirroredStrategy(devices))}
    if library == "multiworker":
        workers = [f"localhost:{port}" for port in os.environ["WORKER_PORTS"].split()]
        task = {"type": "worker", "index": RANK}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": workers}, "task": task})
        return {library: under(tf.distribute.MultiWorkerMirroredStrategy())}
    hvd = importlib.import_module(f"{library}.tensorflow")
    hvd.init()
    contenders = {library: Contender(hvd.allgather, wrap_tape=hvd.DistributedGradientTape)}
    if library == "roundel":
        contenders["optimizer"] = Contender(hvd.allgather, wrap_optimizer=hvd.DistributedOptimizer)
        contenders["strategy"] = under(hvd.MirroredStrategy())
        contenders["strategy-dataset"] = contenders["strategy"]._replace(splits_each_step=True)
    return contenders


def main(library: str) -> None:
    tf.config.threading.set_intra_op_parallelism_threads(REPLICAS if library == "mirrored" else 1)
    contenders = contenders_of(library)
    medians: dict[str, float] = {}
    for width in WIDTHS:
        times = median_times({name: Model(width, each) for name, each in contenders.items()})
        medians |= {f"{name} {width}": median for name, median in times.items()}
    if RANK == 0:
        print(json.dumps(medians))


if __name__ == "__main__":
    main(*sys.argv[1:])
