"""Gradients that leave while PyTorch's backward runs. All ranks run it."""

import gc
import time
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose

import roundel.keras as hvd
from roundel.keras._backends.active import keras

pytestmark = [
    pytest.mark.usefixtures("engine"),
    pytest.mark.skipif(keras.backend.backend() != "torch", reason="it is about PyTorch"),
]


def bytes_reduced():
    return hvd.stats()["collectives"]["allreduce"]["bytes"]


def test_fit_sends_the_last_layer_before_backward_reaches_the_first():
    model = keras.Sequential([keras.Input([64]), keras.layers.Dense(64), keras.layers.Dense(64)])
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD()), "mse")
    model.optimizer.build(model.trainable_variables)
    hvd.mirror(model)
    layer_bytes, seen = 64 * 64 * 4, []

    def wait_for_traffic(_):
        deadline = time.monotonic() + 20
        while bytes_reduced() - before < layer_bytes and time.monotonic() < deadline:
            time.sleep(0.001)
        seen.append(bytes_reduced() - before)

    model.layers[0].kernel.value.register_hook(wait_for_traffic)
    before = bytes_reduced()
    model.train_on_batch(np.ones((2, 64)), np.ones((2, 64)))
    assert seen[0] >= layer_bytes
    assert 2 * layer_bytes < bytes_reduced() - before < 2.1 * layer_bytes


class Sums(keras.Model):
    """Each of the variables that it uses gets a gradient of ones."""

    def __init__(self, used):
        super().__init__()
        self.parts = [self.add_weight((3,), "zeros") for _ in range(hvd.size())]
        self.used = used
        self.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), op=hvd.Sum))
        self.optimizer.build(self.parts)

    def call(self, x):
        return x

    def compute_loss(self, *args, **kwargs):
        return sum(self.parts[index].value.sum() for index in self.used)

    def steps(self, count):
        for _ in range(count):
            self.train_on_batch(np.zeros(1))
        return [part.numpy().tolist() for part in self.parts]


def test_ranks_may_use_different_variables():
    assert Sums([hvd.rank()]).steps(2) == [[-2] * 3] * hvd.size()


def test_what_one_ranks_hook_changes_counts():
    def double(tensor):
        tensor.grad.mul_(2)

    model = Sums(range(hvd.size()))
    model.steps(1)
    if hvd.rank() == 0:
        model.parts[0].value.register_post_accumulate_grad_hook(double)
    assert model.steps(2)[0] == [-3 * hvd.size() - 2] * 3


def test_a_step_of_the_programs_own_may_write_through_data():
    variable = keras.Variable(np.zeros(3, np.float32))
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0))
    optimizer.build([variable])
    optimizer.scale_loss(1000 * variable.value.sum()).backward()
    hvd.barrier()
    variable.value.grad.data.clamp_(-1, 1)
    optimizer.apply([variable.value.grad], [variable])
    assert_allclose(variable.numpy(), -1)


def test_a_trained_model_is_freed():
    model = Sums([0])
    model.steps(1)
    tensor = weakref.ref(model.parts[0].value)
    del model
    gc.collect()
    assert tensor() is None
