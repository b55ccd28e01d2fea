"""Collectives beside a busy stream, against NumPy on all ranks' inputs.

The host runs ahead of a GPU. So a missing wait gives what a buffer held before, and each round of a
test has other values.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import roundel.jax as hvd
from numpy_collectives import collectives_of, own_share

ROWS = 24


def given(rank, seed, columns=1001):
    return np.random.default_rng([rank, seed]).integers(1, 9, (ROWS, columns)).astype(np.float32)


def everyones(seed, columns=1001):
    return np.stack([given(rank, seed, columns) for rank in range(hvd.size())])


def total(x):
    return hvd.allreduce(x, op=hvd.Sum)


@pytest.fixture
def identity(device):
    """A matrix whose powers keep the last rank's GPU busy for tens of milliseconds."""
    is_slow = device.platform == "gpu" and hvd.rank() == hvd.size() - 1
    return jnp.eye(4096 if is_slow else 64)


@jax.jit
def delayed(x, identity):
    """Returns x, after matrix products that XLA cannot drop."""
    return x * jnp.linalg.matrix_power(identity, 256).max().astype(x.dtype)


COLLECTIVES = collectives_of(hvd)


@pytest.mark.parametrize("kind", COLLECTIVES)
def test_a_collective_waits_for_its_producer_and_its_consumer_for_it(mode, kind, identity, device):
    call, expected = COLLECTIVES[kind]
    step = mode(lambda x, identity: 2 * call(delayed(x, identity)))
    results = [step(given(hvd.rank(), seed), identity) for seed in range(3)]
    for seed, result in enumerate(results):
        assert result.devices() == {device}
        assert_array_equal(result, 2 * expected(everyones(seed)))


def test_gradients_wait_for_a_slow_backward(mode, identity):
    def loss(x, weights, identity):
        return (delayed(total(x) + own_share(hvd, hvd.allgather(x)), identity) * weights).sum()

    gradient = mode(jax.grad(loss))
    results = [gradient(given(0, 9), given(hvd.rank(), seed), identity) for seed in range(2)]
    for seed, result in enumerate(results):
        assert_array_equal(result, everyones(seed).sum(0) + given(hvd.rank(), seed))


def test_scan_and_cond_use_their_buffers_again(identity):
    @jax.jit
    def run(stack, identity):
        def body(carry, pair):
            index, x = pair
            x = delayed(x, identity)
            carry += jax.lax.cond(index % 2, total, lambda x: hvd.broadcast(x, 0), x)
            return carry, carry

        return jax.lax.scan(body, jnp.zeros_like(stack[0]), (jnp.arange(len(stack)), stack))[1]

    terms = [everyones(seed).sum(0) if seed % 2 else given(0, seed) for seed in range(4)]
    stack = np.stack([given(hvd.rank(), seed) for seed in range(4)])
    assert_array_equal(run(stack, identity), np.cumsum(terms, 0))


def test_a_collective_between_slices():
    """XLA fuses slices of a multiple of 256 bytes into a custom call, if it is let."""

    @jax.jit
    def run(x):
        return total(x[8:16]), jax.lax.scan(lambda _, row: (None, total(row)), None, x)[1]

    part, whole = run(given(hvd.rank(), 0, 64))
    assert_array_equal(whole, everyones(0, 64).sum(0))
    assert_array_equal(part, whole[8:16])


@pytest.mark.parametrize("donated", [(), (0,)])
def test_only_a_donated_argument_is_overwritten(identity, donated):
    """The second leaf has over 16 MiB, so it is reduced where it lies and the first is packed."""
    widths = (1001, 180_001)
    step = jax.jit(total, donate_argnums=donated)
    inputs = [delayed(given(hvd.rank(), 0, width), identity) for width in widths]
    results = step(step(inputs))
    for width, before, result in zip(widths, inputs, results, strict=True):
        assert_array_equal(result, hvd.size() * everyones(0, width).sum(0))
        assert before.is_deleted() == bool(donated)
        if not donated:
            assert_array_equal(before, given(hvd.rank(), 0, width))


def test_a_dropped_input_is_not_reused_while_it_is_read(identity):
    gather, results = jax.jit(hvd.allgather), []
    for seed in range(4):
        results.append(gather(delayed(given(hvd.rank(), seed), identity)))
        jnp.full((ROWS, 1001), jnp.nan)  # JAX's allocator gives this the memory of the input.
    for seed, result in enumerate(results):
        assert_array_equal(result, np.concatenate(everyones(seed)))
