"""Gradients, batches and control flow, and the order of calls."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import roundel.jax as hvd
import true_gradients


def total(x):
    return hvd.allreduce(x, op=hvd.Sum)


def pulled(mode, function, x):
    """The gradient, where that of the result's row i on rank r is i + 10 r."""

    def loss(x):
        y = function(x)
        return y @ (jnp.arange(len(y)) + 10.0 * hvd.rank())

    return mode(jax.grad(loss))(x)


@pytest.mark.parametrize(("kind", "op"), true_gradients.CASES)
def test_gradients_are_those_of_one_process(mode, kind, op):
    call, x, weights, expected = true_gradients.case(hvd, kind, op)
    assert_allclose(mode(jax.grad(lambda x: call(x) @ weights))(x), expected, atol=1e-4)


@pytest.mark.parametrize("kind", ["allreduce", "alltoall"])
@pytest.mark.parametrize("inner", [lambda f: f, jax.jit, jax.checkpoint, jax.vmap])
def test_backwards_of_different_calls_do_not_pair(mode, kind, inner, several_ranks):
    call = inner(getattr(hvd, kind))

    def loss(x):
        results = [call(x) for _ in range(2)]
        return results[min(hvd.rank(), 1)].sum()

    with pytest.raises(Exception, match="must use the results of the same calls"):
        mode(jax.grad(loss))(jnp.eye(hvd.size())).block_until_ready()
    hvd.barrier()


def test_backwards_pair_after_a_join_that_left_different_counts(mode):
    gradient = mode(jax.grad(jax.jit(total)))
    for _ in range(hvd.rank()):
        gradient(1.0)
    hvd.join()
    assert gradient(1.0) == hvd.size()


def test_gradients_of_uneven_rows(mode):
    rank, size = hvd.rank(), hvd.size()
    sums, x = size * (np.arange(9) + 5 * (size - 1)), jnp.ones(size)
    assert_allclose(pulled(mode, hvd.alltoall, x), rank + 10 * np.arange(size))

    gather = lambda x: hvd.allgather(x, rows=size * (size + 1) // 2)  # noqa: E731
    assert_allclose(pulled(mode, gather, x[: rank + 1]), sums[rank * (rank + 1) // 2 :][: rank + 1])
    scatter = lambda x: hvd.reducescatter(x, op=hvd.Sum, prescale_factor=2)  # noqa: E731
    expected = 2 * np.array([0, 1, *range(10, 10 * size, 10)])
    assert_allclose(pulled(mode, scatter, jnp.ones(size + 1)), expected)
    spread = lambda x: hvd.alltoall(x, [rank] * size, received_splits=range(size))[0]  # noqa: E731
    expected = [rank * (rank - 1) // 2 + row + 10 * to for to in range(size) for row in range(rank)]
    assert_allclose(pulled(mode, spread, jnp.ones(rank * size)), expected)


def test_ranks_may_use_different_results(mode):
    def loss(tree):
        return total({**tree, "count": 1})["a" if hvd.rank() else "b"]

    assert mode(jax.grad(loss))({"a": 1.0, "b": 1.0}) == {"a": hvd.size() - 1, "b": 1}


def test_second_derivatives(mode):
    assert mode(jax.grad(jax.grad(lambda x: hvd.allreduce(x) ** 3)))(2.0) == 12


def test_vmap_equals_a_loop(mode):
    def everything(x, fixed):
        tree = (x, fixed)
        return (
            [call(tree) for call in (total, hvd.allgather, hvd.reducescatter, hvd.alltoall)],
            hvd.broadcast(tree, 0),
            hvd.allgather(x[0]),
            hvd.allreduce(tree, op=hvd.Adasum),
        )

    random = np.random.default_rng(hvd.rank())
    batch, fixed = random.random((2, hvd.size()), "f"), random.random(hvd.size(), "f")
    expected = jax.tree.map(lambda *rows: np.stack(rows), *(everything(x, fixed) for x in batch))
    axis = hvd.rank() % 2
    actual = mode(jax.vmap(everything, (axis, None)))(np.moveaxis(batch, 0, axis), fixed)
    jax.tree.map(assert_array_equal, actual, expected)


def in_scan(x):
    return jax.lax.scan(lambda carry, _: (total(carry) * x, None), 1.0, length=2)[0]


def in_cond(x):
    return jax.lax.cond(x > 0, lambda: total(total(1.0) * x) * x, lambda: x)


def in_checkpoint(x):
    return jax.checkpoint(lambda x: total(total(1.0) * x) * x)(x)


@pytest.mark.parametrize("function", [in_scan, in_cond, in_checkpoint])
def test_control_flow_and_its_gradient(mode, function):
    """Each gives (size * x) ** 2."""
    size = hvd.size()
    assert mode(jax.value_and_grad(function))(3.0) == (9 * size**2, 6 * size**2)


def test_while_loop(mode):
    grow = mode(lambda x: jax.lax.while_loop(lambda x: x < 5, lambda x: total(x) + 1, x))
    assert grow(1) == {1: 5, 2: 7, 3: 13}[hvd.size()]


def test_disable_jit():
    with jax.disable_jit():
        assert in_scan(1.0) == hvd.size() ** 2


def test_unused_and_equal_calls_are_kept():
    def step(x):
        results = [total(x), total(x), total(2 * x)]
        return results[hvd.rank() % 3]

    assert jax.jit(step)(1) == hvd.size() * (1 + (hvd.rank() == 2))


def independent_calls(reduce):
    """The ranks wait longest for different inputs, and want the results in opposite orders."""
    order = range(6) if hvd.rank() % 2 else range(5, -1, -1)

    def step(x):
        inputs = {}
        for index in order:
            x = x @ x
            inputs[index] = x[0, 0] * 10**index
        results = [reduce(inputs[index]) for index in range(6)]
        return [results[index] for index in order]

    return dict(zip(order, jax.jit(step)(jnp.eye(64)), strict=True))


def test_ranks_that_compile_different_orders_pair_rightly():
    for _ in range(3):
        assert independent_calls(total) == {index: hvd.size() * 10**index for index in range(6)}


def test_without_the_token_they_would_not(several_ranks):
    """This shows that the test above can fail."""
    request = '{"kind": "allreduce", "name": ""}'

    def unordered(x):
        call = jax.ffi.ffi_call("roundel_collective", [x, x], has_side_effect=True)
        return call(x, x, request=request)[0]

    right = {index: hvd.size() * 10**index for index in range(6)}
    assert [independent_calls(unordered) for _ in range(3)] != [right] * 3


def test_computations_keep_their_order():
    slow = jax.jit(lambda x: total(jnp.linalg.matrix_power(x, 9)[0, 0]))
    results = [slow(jnp.eye(400 if hvd.rank() == 0 else 1)), jax.jit(total)(10.0)]
    assert results == [hvd.size(), 10 * hvd.size()]


@pytest.mark.parametrize("donated", [(), (0,)])
def test_it_works_in_place_where_that_spares_memory(donated):
    step = jax.jit(lambda x, y: total([x, y, *[2 * y] * 2]), donate_argnums=donated)
    x, y = jnp.ones(3), jnp.ones(3)
    # The third is for the keys of the pytree.
    assert step.lower(x, y).as_text().count("operand_index =") == 3 + len(donated)
    assert_array_equal(step(x, y), hvd.size() * np.outer([1, 1, 2, 2], y))


def test_no_call_goes_through_python():
    text = jax.jit(jax.grad(total)).lower(1.0).as_text()
    assert text.count("custom_call") == text.count("custom_call @roundel_") > 0
