"""The public names stay, and the manual's sample works."""

import jax
import optax
from numpy.testing import assert_allclose

import public_names
import roundel.jax as hvd
from manual import run_sample


def test_public_names():
    public_names.check("roundel.jax")


def test_a_training_step():
    def loss(params, batch):
        return ((params - batch) ** 2).sum()

    start = jax.numpy.full(2, 0.25 + hvd.rank())
    names = run_sample("jax", 0, jax=jax, optax=optax, params=start, loss=loss)
    params, _ = names["step"](names["params"], names["state"], float(hvd.rank()))
    # Adam's first step goes against the sign of the mean gradient.
    assert_allclose(params, 0.251 if hvd.size() > 1 else 0.249, atol=1e-6)
