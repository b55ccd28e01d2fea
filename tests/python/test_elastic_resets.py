"""A reset changes nothing, also for what the script has not put into its state."""

import re
import shutil
import sys

import pytest

import jobs

TRAINER = jobs.ROOT / "tests/python/elastic/random_trainer.py"


@pytest.mark.matrix
def test_generators_schedulers_scalers_and_unapplied_gradients_outlive_it(tmp_path):
    def weights(*fatal_batches):
        job = [jobs.ROUNDELRUN, "-np", 2, "--min-np", 2, sys.executable, TRAINER, tmp_path]
        return re.search("weights (.*)", jobs.succeed(*job, *fatal_batches))[1]

    # At the end of an epoch, and between the two passes of a step.
    assert weights(6, 9) == weights()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["6", "9"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("made = torch.optim.lr_scheduler.StepLR(optimizer, 1)", "the StepLR that acts on"),
        ("optimizer.add_param_group({'params': [model.bias]})", "add all groups before"),
    ],
)
@pytest.mark.matrix
def test_what_a_reset_would_lose_is_refused(change, message):
    code = f"""
        import torch, roundel.torch as hvd
        hvd.init()
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD([model.weight], 1)

        @hvd.elastic.run
        def train(state):
            {change}
            state.commit()

        train(hvd.elastic.TorchState(model, optimizer))
    """
    status, output = jobs.run(*jobs.python(1, code, "--min-np", 1))
    assert status != 0
    assert "starting again" not in output
    assert message in output.splitlines()[-1]


RESIZED = """
import sys, keras, numpy as np, roundel.keras as hvd
hvd.init()
model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, kernel_initializer="zeros")])
model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.0)), "mae")
state = hvd.elastic.KerasState(model, epoch=0)
y = np.arange(24, dtype="float32")[hvd.rank() :: hvd.size(), None]
leave = lambda batch, _: sys.exit() if batch == int(sys.argv[1]) else None
callbacks = [hvd.elastic.CommitStateCallback(state)]
callbacks.append(keras.callbacks.LambdaCallback(on_train_batch_end=leave))
options = {"callbacks": callbacks, "shuffle": False, "verbose": 0}
train = hvd.elastic.run(lambda _: model.fit(y, y, 6 // hvd.size(), 2, initial_epoch=0, **options))
print("loss", train(state).history["loss"][0])
"""


@pytest.mark.parametrize("ranks", [1, jobs.in_matrix(3)])
@pytest.mark.matrix
def test_an_epochs_logs_count_each_sample_once_after_a_change_of_size(tmp_path, ranks):
    for size, last_batch in [(2, 2), (ranks, -1)]:
        job = jobs.python(size, RESIZED, "--state-dir", tmp_path / "state", "--job-name", "resized")
        output = jobs.succeed(*job, last_batch, KERAS_BACKEND="jax")
    assert re.findall("loss (.*)", output) == ["11.5"] * ranks


# The sample is this program's commit on 2 ranks, after one draw and three steps.
VERSION_2 = """
import random, torch, roundel.torch as hvd
hvd.init()
torch.manual_seed(hvd.rank())
random.seed(0)
optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], 1.0)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
hvd.elastic.run(lambda state: None)(hvd.elastic.TorchState(optimizer=optimizer))

own, common = torch.Generator().manual_seed(hvd.rank()), random.Random(0)
if hvd.rank() < 2:
    torch.rand(1, generator=own)
assert torch.rand(1) == torch.rand(1, generator=own)
assert random.random() == [common.random(), common.random()][1]
assert (scheduler.last_epoch, optimizer.param_groups[0]["lr"]) == (3, 0.5)
"""


def test_version_2_opens_and_a_new_rank_follows_only_generators_that_were_seeded_alike(tmp_path):
    folder = shutil.copytree(jobs.ROOT / "tests/checkpoints/elastic2", tmp_path / "state")
    jobs.succeed(*jobs.python(3, VERSION_2, "--state-dir", folder, "--job-name", "version 2"))


ACCUMULATING = """
import os, sys, tensorflow as tf, roundel.tensorflow as hvd
hvd.init()
weight = tf.keras.Variable(0.0)
optimizer = hvd.DistributedOptimizer(tf.keras.optimizers.SGD(1.0), backward_passes_per_step=2)

@hvd.elastic.run
def train(state):
    while state.batch < 6:
        state.batch += 1
        optimizer.apply_gradients([(tf.constant(float(state.batch)), weight)])
        state.commit()
        if state.batch == 3 and not os.path.exists(sys.argv[1]):
            os.mkdir(sys.argv[1])
            os._exit(9)

train(hvd.elastic.TensorFlowState([weight], optimizer=optimizer, batch=0))
print("weight", float(weight))
"""


@pytest.mark.matrix
def test_tensorflow_loses_no_pass_of_a_step(tmp_path):
    python = jobs.ROOT / "build/tensorflow/bin/python"
    job = [jobs.ROUNDELRUN, "-np", 1, "--min-np", 1, python, "-c", ACCUMULATING, tmp_path / "died"]
    assert "weight -21.0" in jobs.succeed(*job, TF_USE_LEGACY_KERAS="0")


DRAWING = """
import os, sys, numpy as np, tensorflow as tf, roundel.tensorflow.keras as hvd
hvd.init()
tf.keras.utils.set_random_seed(1)
noise = tf.keras.layers.Lambda(lambda x: tf.nn.dropout(x, 0.5) + tf.random.normal([], seed=1))
model = tf.keras.Sequential([tf.keras.Input([1]), noise, tf.keras.layers.Dense(1)])
model.compile(hvd.DistributedOptimizer(tf.keras.optimizers.SGD(0.1)), "mae")
state = hvd.elastic.KerasState(model, epoch=0, batch=0)
x = np.arange(8, dtype="float32")[:, None]
batches = tf.data.Dataset.from_tensor_slices((x, x)).shuffle(8).batch(2)
unknown = batches.filter(lambda *_: True)
data = {"arrays": (x, x, 2), "known": (batches,), "unknown": (unknown,)}[sys.argv[2]]

def die(batch, logs):
    mark = os.path.join(sys.argv[1], name := f"{state.epoch}.{batch}")
    if name in sys.argv[3:] and not os.path.exists(mark):
        os.mkdir(mark)
        os._exit(9)

callbacks = [hvd.elastic.CommitStateCallback(state, 2), hvd.elastic.UpdateEpochStateCallback(state)]
callbacks += [tf.keras.callbacks.LambdaCallback(on_batch_end=die)]
options = {"callbacks": callbacks, "epochs": 5, "verbose": 0}
hvd.elastic.run(lambda _: model.fit(*data, initial_epoch=state.epoch, **options))(state)
print("weights", [weight.tolist() for weight in model.get_weights()])
"""


@pytest.mark.matrix
@pytest.mark.parametrize("data", ["arrays", "known", "unknown"])
@pytest.mark.parametrize("is_legacy", "01")
def test_tensorflows_random_ops_and_shuffles_outlive_it(tmp_path, data, is_legacy):
    def weights(*fatal_batches):
        script = [jobs.ROOT / "build/tensorflow/bin/python", "-c", DRAWING, tmp_path, data]
        job = [jobs.ROUNDELRUN, "-np", 1, "--min-np", 1, *script, *fatal_batches]
        return re.search("weights (.*)", jobs.succeed(*job, TF_USE_LEGACY_KERAS=is_legacy))[1]

    # In the middle of an epoch, and at the start of one.
    assert weights("1.3", "3.0") == weights()
    assert len(list(tmp_path.iterdir())) == 2
