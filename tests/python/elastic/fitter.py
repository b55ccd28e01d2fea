"""An elastic `fit`, on any back end. Rank 0 prints all that the training has left.

usage: fitter.py FOLDER STEPS once|each [tables] [uneven]

The first time that it has taken each of STEPS, a list in JSON, rank 0 kills itself. With `once`
the script calls `fit` once, and with `each` for each epoch, on the batches that are left.
With `uneven`, rank 1 has half the batches, only rank 0 has the callbacks that write, and the
script dies once more after its training.
"""

import json
import os
import signal
import sys
from pathlib import Path

import keras
import numpy as np

import roundel.keras as hvd

EPOCHS, STEPS, BATCH = 6, 4, 2
folder, fatal_steps, has_tables = Path(sys.argv[1]), json.loads(sys.argv[2]), "tables" in sys.argv
shuffles = "once" in sys.argv

hvd.init()
keras.utils.set_random_seed(hvd.rank())
table = hvd.layers.ShardedEmbedding(9, 3, placement="rows") if has_tables else None
layers = [keras.layers.BatchNormalization(momentum=0.5), keras.layers.Dropout(0.3)]
first = table or keras.layers.Embedding(9, 3)
model = keras.Sequential([keras.Input((), dtype="int32"), first, *layers, keras.layers.Dense(1)])
model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam(0.1)), "mse", metrics=["mae"])
x = np.random.default_rng(hvd.rank()).integers(9, size=STEPS * BATCH)
is_lesser = "uneven" in sys.argv and hvd.rank() == 1
x = x[: len(x) // 2] if is_lesser else x
state = hvd.elastic.KerasState(model, epoch=0, batch=0)


class Score(keras.callbacks.Callback):
    """It remembers the batches that it has seen, and gives the second epoch the best score."""

    def on_train_begin(self, logs=None):
        self.batches = []

    def on_train_batch_end(self, batch, logs=None):
        self.batches.append(batch)
        mark = folder / f"died at {len(self.batches)}"
        if len(self.batches) in fatal_steps and hvd.rank() == 0 and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def on_epoch_end(self, epoch, logs=None):
        logs["score"] = abs(epoch - 1)


score = Score()
best = {"monitor": "score", "mode": "min"}
checkpoint = keras.callbacks.ModelCheckpoint(folder / "{epoch}.keras", save_best_only=True, **best)
callbacks = [
    hvd.elastic.CommitStateCallback(state),
    hvd.elastic.UpdateBatchStateCallback(state),
    hvd.elastic.UpdateEpochStateCallback(state),
    score,
    hvd.callbacks.LearningRateWarmupCallback(0.1, warmup_epochs=2),
    keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
    keras.callbacks.ReduceLROnPlateau(patience=2, **best),
    keras.callbacks.EarlyStopping(patience=3, restore_best_weights=not has_tables, **best),
    *([] if is_lesser else [keras.callbacks.CSVLogger(folder / "log.csv")]),
    *([] if has_tables or is_lesser else [checkpoint]),
]
options = {"callbacks": callbacks, "validation_data": (x, x / 9), "shuffle": shuffles, "verbose": 0}


@hvd.elastic.run
def train(state):
    print(f"from epoch {state.epoch}, batch {state.batch}")
    if "once" in sys.argv:
        model.fit(x, x / 9, BATCH, EPOCHS, initial_epoch=state.epoch, **options)
    while "each" in sys.argv and state.epoch < EPOCHS:
        rest = x[state.batch * BATCH :]
        model.fit(rest, rest / 9, BATCH, **options)


train(state)
if is_lesser and fatal_steps and not (folder / "died after").exists():
    (folder / "died after").touch()
    os.kill(os.getpid(), signal.SIGKILL)
hvd.barrier()
if hvd.rank() == 0:
    outcome = {
        "weights": [weight.numpy().tolist() for weight in model.weights],
        "batches": score.batches,
        "history": model.history.history,
        "log": (folder / "log.csv").read_text(),
        "saved": sorted(path.stem for path in folder.glob("*.keras")),
    }
    print("outcome", json.dumps(outcome))
