"""Gradients that leave while PyTorch's backward runs. All ranks run it."""

import time

import numpy as np
import pytest
from numpy.testing import assert_allclose

import roundel.keras as hvd
from roundel.keras._backend import keras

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


def doubled(gradients, _):
    return [2 * gradient for gradient in gradients]


def doubled_in_place(gradients, _):
    return [gradient.mul_(2) for gradient in gradients]


def doubled_through_data(gradients, _):
    for gradient in gradients:
        gradient.data.mul_(2)
    return gradients


def doubled_by_another_pass(gradients, backward):
    backward()
    return gradients


@pytest.mark.parametrize(
    "double", [doubled, doubled_in_place, doubled_through_data, doubled_by_another_pass]
)
def test_what_one_rank_changes_after_backward_counts(double):
    variables = [keras.Variable(np.zeros(3, np.float32)) for _ in range(2)]
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), op=hvd.Sum)
    optimizer.build(variables)

    def backward():
        optimizer.scale_loss(sum(v.value.sum() for v in variables)).backward()

    for _ in range(2):
        for variable in variables:
            variable.value.grad = None
        backward()
        gradients = [variable.value.grad for variable in variables]
        optimizer.apply(double(gradients, backward) if hvd.rank() == 0 else gradients, variables)
    assert_allclose([v.numpy() for v in variables], -2 * (hvd.size() + 1))


def test_ranks_may_use_different_variables():
    variables = [keras.Variable(np.zeros(3, np.float32)) for _ in range(hvd.size())]
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), op=hvd.Sum)
    optimizer.build(variables)
    optimizer.scale_loss(variables[hvd.rank()].value.sum() * (hvd.rank() + 1)).backward()
    optimizer.apply([variable.value.grad for variable in variables], variables)
    assert [v.numpy()[0] for v in variables] == [-1 - rank for rank in range(hvd.size())]
