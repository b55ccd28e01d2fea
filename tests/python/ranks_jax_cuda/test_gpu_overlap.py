"""Gradients that are large enough to be reduced in buckets, while backward goes on."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import roundel.jax as hvd

WIDTH = 1024
# Backward reaches them in neither the pytree's order nor its reverse.
LAYERS = "cdefab"


def initial():
    random = np.random.default_rng(0)
    return {k: jnp.array(random.normal(size=(WIDTH, WIDTH)) / WIDTH**0.5, "f") for k in LAYERS}


@functools.cache
def batch():
    return np.random.default_rng(1).normal(size=(hvd.size(), 2048, WIDTH)).astype("f")


def loss(params, x, layers=LAYERS, after_first=lambda x: x):
    x = after_first(jnp.tanh(x @ params[layers[0]]))
    for key in layers[1:]:
        x = jnp.tanh(x @ params[key])
    return jnp.sum(x**2) / len(x)


def step_of(loss):
    optimizer = hvd.DistributedOptimizer(optax.sgd(1.0))

    @jax.jit
    def step(params, x):
        updates, _ = optimizer.update(jax.grad(loss)(params, x), optimizer.init(params), params)
        return optax.apply_updates(params, updates)

    return step


def one_process(params, orders):
    def total(params, batch):
        return sum(loss(params, x, order) for x, order in zip(batch, orders, strict=True))

    gradients = jax.jit(jax.grad(total))(params, batch())
    return jax.tree.map(lambda p, g: p - g / hvd.size(), params, gradients)


def assert_close(ours, theirs):
    jax.tree.map(functools.partial(assert_allclose, atol=1e-5), ours, theirs)


def schedule_of(compiled):
    """A letter for each start, done and matrix product of backward, in the order of the stream."""
    patterns = {
        "S": 'custom_call_target="roundel_start"',
        "D": 'custom_call_target="roundel_done"',
        "b": r" (fusion|custom-call)\(.*transpose\(jvp.*dot_general",
    }
    lines = compiled.as_text().partition("\nENTRY")[2].splitlines()
    return "".join(k for line in lines for k, p in patterns.items() if re.search(p, line))


def overlaps(device):
    return device.platform == "gpu" and jax.__version_info__ >= (0, 11)


def test_backward_goes_on_between_a_start_and_its_done(device):
    if not overlaps(device):
        pytest.skip("only a GPU overlaps, from JAX 0.11 on")
    schedule = schedule_of(step_of(loss).lower(initial(), batch()[0]).compile())
    assert re.fullmatch("(b+S){2}b+SS?D{3,4}", schedule), schedule


def test_ranks_whose_backwards_have_opposite_orders():
    orders = tuple(LAYERS[:: -1 if rank % 2 else 1] for rank in range(hvd.size()))
    step = step_of(functools.partial(loss, layers=orders[hvd.rank()]))
    assert_close(step(initial(), batch()[hvd.rank()]), one_process(initial(), orders))


def test_a_computation_that_fails_after_a_start_leaves_nothing_in_flight(device):
    failures = [ValueError("on purpose")]

    def fail_once(x):
        if failures:
            raise failures.pop()
        return x

    fragile = jax.custom_vjp(lambda x: x)
    fragile.defvjp(lambda x: (x, None), lambda _, g: (jax.pure_callback(fail_once, g, g),))
    step = step_of(functools.partial(loss, after_first=fragile))
    before = hvd.stats()["operations"]
    with pytest.raises(Exception, match="on purpose"):
        jax.block_until_ready(step(initial(), batch()[hvd.rank()]))
    assert not overlaps(device) or hvd.stats()["operations"] - before >= 2
    fresh = [jnp.full((WIDTH, WIDTH), 7.0) for _ in range(24)]  # In the computation's memory.
    hvd.barrier()
    assert all((array == 7).all() for array in fresh)
    expected = one_process(initial(), (LAYERS,) * hvd.size())
    assert_close(step(initial(), batch()[hvd.rank()]), expected)


def test_buckets_in_a_loop_from_donated_gradients():
    optimizer = hvd.DistributedOptimizer(optax.identity(), op=hvd.Sum)

    @functools.partial(jax.jit, donate_argnums=0)
    def sum_thrice(gradients):
        def once(gradients, _=None):
            return optimizer.update(gradients, optimizer.init(gradients))[0], None

        return jax.lax.scan(once, once(gradients)[0], length=2)[0]

    totals = sum_thrice([jnp.full(2**21, 1.0 + index + hvd.rank()) for index in range(3)])
    for index, total in enumerate(totals):
        assert_array_equal(total, hvd.size() ** 2 * sum(range(1 + index, 1 + index + hvd.size())))


def test_ranks_with_different_numbers_of_buckets_get_an_error(several_ranks):
    optimizer = hvd.DistributedOptimizer(optax.identity())
    gradients = [jnp.ones(2**21 if hvd.rank() or index else 5) for index in range(4)]
    with pytest.raises(Exception, match=r"Mismatched allreduce 'roundel\.gradients'"):
        jax.block_until_ready(jax.jit(lambda g: optimizer.update(g, optimizer.init(g)))(gradients))
