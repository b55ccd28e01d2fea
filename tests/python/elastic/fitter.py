"""An elastic `fit`, on any back end. Rank 0 prints the weights.

usage: fitter.py FOLDER STEP [tables]

The first time that it comes to STEP, rank 0 kills itself.
"""

import json
import os
import signal
import sys
from pathlib import Path

import keras
import numpy as np

import roundel.keras as hvd

EPOCHS, STEPS, BATCH = 3, 4, 2
mark, fatal_step, has_tables = Path(sys.argv[1]) / "died", int(sys.argv[2]), len(sys.argv) > 3

hvd.init()
keras.utils.set_random_seed(hvd.rank())
table = hvd.layers.ShardedEmbedding(9, 3, placement="rows") if has_tables else None
first = table or keras.layers.Embedding(9, 3)
model = keras.Sequential([keras.Input((), dtype="int32"), first, keras.layers.Dense(1)])
model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam(0.1)), "mse")
x = np.random.default_rng(hvd.rank()).integers(9, size=STEPS * BATCH)


def die(batch, logs):
    if state.epoch * STEPS + state.batch == fatal_step and hvd.rank() == 0 and not mark.exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)


@hvd.elastic.run
def train(state):
    print(f"from epoch {state.epoch}, batch {state.batch}")
    callbacks = [
        hvd.elastic.CommitStateCallback(state),
        hvd.elastic.UpdateBatchStateCallback(state),
        hvd.elastic.UpdateEpochStateCallback(state),
        keras.callbacks.LambdaCallback(on_train_batch_end=die),
    ]
    while state.epoch < EPOCHS:
        rest = x[state.batch * BATCH :]
        model.fit(rest, rest / 9, BATCH, callbacks=callbacks, shuffle=False, verbose=0)


state = hvd.elastic.KerasState(model, epoch=0, batch=0)
train(state)
if hvd.rank() == 0:
    print("weights", json.dumps([weight.tolist() for weight in model.get_weights()]))
