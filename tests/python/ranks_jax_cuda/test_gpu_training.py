"""Training with the guard on, against one process on the whole batch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import roundel.jax as hvd

WIDTH, LAYERS = 128, 4


def initial(seed):
    random = np.random.default_rng(seed)
    weights = random.normal(size=(LAYERS, WIDTH, WIDTH)).astype("f") / WIDTH**0.5
    return [{"w": jnp.array(w), "b": jnp.array(w[0])} for w in weights]


def loss(params, x):
    y = x
    for layer in params:
        y = jnp.tanh(y @ layer["w"] + layer["b"])
    return jnp.mean((y - x) ** 2)


def step_of(optimizer):
    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, x):
        updates, state = optimizer.update(jax.grad(loss)(params, x), state, params)
        return optax.apply_updates(params, updates), state

    return step


def batches(count):
    return np.random.default_rng(0).normal(size=(count, 24, WIDTH)).astype("f")


def train(step, params, state, batches):
    for x in batches:
        params, state = step(params, state, x)
    return jax.block_until_ready((params, state))


def test_training_equals_one_process_and_the_guard_names_drift(several_ranks):
    """One test, since compiling the step takes most of the time."""
    plain = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(1.0, momentum=0.9))
    optimizer = hvd.DistributedOptimizer(plain)
    step, shares = step_of(optimizer), batches(17)[:, hvd.rank() :: hvd.size()]
    params = hvd.mirror(initial(hvd.rank()))
    params, state = train(step, params, optimizer.init(params), shares[:12])
    hvd.verify_mirrored(params)
    expected, _ = train(step_of(plain), initial(0), plain.init(initial(0)), batches(12))
    jax.tree.map(functools.partial(assert_allclose, atol=1e-5), params, expected)

    params[2]["w"] = params[2]["w"].at[3, 5].add(0.1 * (hvd.rank() == 1))
    with pytest.raises(Exception, match=r"(?s)drifted apart.*differ:.*\[2\]\['w'\].* on rank 1"):
        train(step, params, state, shares[12:])
    hvd.barrier()
    assert jax.jit(hvd.allreduce)(1.0) == 1
