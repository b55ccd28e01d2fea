"""Optax and mirrored pytrees, against one process on the whole batch."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import roundel.jax as hvd


def initial(seed):
    return {"w": jax.random.normal(jax.random.key(seed), (3, 2)), "b": jnp.zeros(2)}


def loss(params, x):
    return jnp.mean((jnp.tanh(x @ params["w"] + params["b"]) - x[:, :2]) ** 2)


def train(mode, optimizer, distributed, steps=4):
    @mode
    def step(params, state, x):
        value, gradients = jax.value_and_grad(loss)(params, x)
        updates, state = optimizer.update(gradients, state, params, value=value)
        return optax.apply_updates(params, updates), state

    params = hvd.mirror(initial(hvd.rank())) if distributed else initial(0)
    state = optimizer.init(params)
    for x in np.random.default_rng(0).normal(size=(steps, 6, 3)):
        params, state = step(params, state, x[hvd.rank() :: hvd.size()] if distributed else x)
    return params, state


OPTIMIZERS = {
    "clipped": lambda wrap: wrap(optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.1))),
    "clipped outside": lambda wrap: optax.chain(
        optax.zero_nans(), optax.clip_by_global_norm(0.1), wrap(optax.sgd(1)), optax.scale(0.5)
    ),
    "accumulated inside": lambda wrap: wrap(optax.MultiSteps(optax.adam(0.1), 2)),
    "accumulated outside": lambda wrap: optax.MultiSteps(wrap(optax.adam(0.1)), 2),
    "steered by the loss": lambda wrap: wrap(optax.polyak_sgd()),
}


@pytest.mark.parametrize(
    ("mode", "name"), [("eager", "clipped"), *(("jit", n) for n in OPTIMIZERS)], indirect=["mode"]
)
def test_optax(mode, name):
    ours = train(mode, OPTIMIZERS[name](hvd.DistributedOptimizer), True)
    hvd.verify_mirrored(ours[0])
    theirs = train(mode, OPTIMIZERS[name](lambda optimizer: optimizer), False)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5), ours, theirs)


def test_adasum_combines_steps():
    optimizer = hvd.DistributedOptimizer(optax.sign_sgd(1.0), op=hvd.Adasum)
    gradient = 5 * jnp.eye(hvd.size())[hvd.rank()]
    assert optimizer.update(gradient, optimizer.init(0 * gradient))[0].tolist() == [-1] * hvd.size()


def test_what_cannot_work_is_refused():
    optimizer = hvd.DistributedOptimizer(optax.sgd(1.0))
    with pytest.raises(ValueError, match="already"):
        hvd.DistributedOptimizer(optimizer)
    with pytest.raises(ValueError, match="must be an Optax transformation"):
        hvd.DistributedOptimizer(optax.sgd)
    with pytest.raises(ValueError, match="line search"):
        optimizer.update(1.0, optimizer.init(1.0), 1.0, value_fn=loss)


def test_mirror_takes_any_leaves():
    def tree(rank):
        loaded = np.full(2, 0.1) if rank == 0 else jnp.zeros(2)
        return {"key": jax.random.key(rank), "epoch": 2**40 + rank, "tag": str(rank), "w": loaded}

    copy = hvd.mirror(tree(hvd.rank()))
    assert copy.pop("w").tolist() == [0.1, 0.1]
    assert copy == {"key": jax.random.key(0), "epoch": 2**40, "tag": "0"}
    assert jax.jit(hvd.mirror)(hvd.rank()) == 0
    with pytest.raises(TypeError, match="mirror takes one pytree"):
        hvd.mirror(tree(0), tree(1))


def test_mirror_names_a_missing_leaf(several_ranks):
    with pytest.raises(hvd.HorovodInternalError, match=r"\['a'\].* is missing on ranks \[0\]"):
        hvd.mirror({"a": 1} if hvd.rank() else {})


@pytest.mark.parametrize("other", [1.0000001, np.nan])
def test_drift_is_named(several_ranks, mode, other):
    tree = {"same": jnp.array([np.nan, 1j]), "apart": jnp.array(other if hvd.rank() else 1.0)}
    verify = mode(lambda tree: (hvd.verify_mirrored(tree), tree))
    jax.block_until_ready(verify(tree["same"]))
    with pytest.raises(Exception, match=r"drifted apart:\n.*apart") as caught:
        jax.block_until_ready(verify(tree))
    assert "same" not in str(caught.value)


def test_drift_in_one_of_a_batch(several_ranks, mode):
    verify = mode(jax.vmap(lambda x: (hvd.verify_mirrored(x), x)))
    jax.block_until_ready(verify(jnp.ones(2)))
    with pytest.raises(Exception, match="drifted apart"):
        jax.block_until_ready(verify(jnp.array([1, hvd.rank()])))


def test_a_failure_whose_results_go_unread_is_told(several_ranks, caplog):
    try:
        jax.jit(hvd.verify_mirrored)(jnp.full((500, 500), hvd.rank()))
    except Exception as error:  # JAX has chosen to run it at once.
        logging.error(error)
    hvd.barrier()
    assert "drifted apart" in caplog.text
