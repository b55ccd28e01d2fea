"""Results and errors, against NumPy on all ranks' inputs."""

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import roundel.jax as hvd
from roundel import _native


def given(rank, *shape):
    return np.random.default_rng(rank).integers(1, 4, shape).astype(np.float32)


def own(*shape):
    return jnp.array(given(hvd.rank(), *shape))


def everyones(*shape):
    return np.stack([given(rank, *shape) for rank in range(hvd.size())])


def operations():
    return sum(totals["operations"] for totals in hvd.stats()["collectives"].values())


def test_ops_and_scales(mode):
    ops = {hvd.Average: np.mean, hvd.Sum: np.sum, hvd.Min: np.min, hvd.Max: np.max}
    ops[hvd.Product] = np.prod
    scales = {"prescale_factor": 2, "postscale_factor": 0.25}
    totals = mode(lambda x: [hvd.allreduce(x, op=op, **scales) for op in ops])(own(2, 3))
    for total, reduce in zip(totals, ops.values(), strict=True):
        assert_allclose(total, reduce(2 * everyones(2, 3), axis=0) / 4, rtol=1e-6)


def test_a_pytree_of_every_dtype_is_one_operation(mode):
    with (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True):
        tree = {name: own(3).astype(name) for name in _native.dtypes()}
        tree["nested"] = (None, [1.5, jnp.zeros((0, 2))])
        before = operations()
        totals = jax.block_until_ready(mode(lambda t: hvd.allreduce(t, op=hvd.Sum))(tree))
    assert operations() == before + 1
    assert totals.pop("nested")[1][0].item() == 1.5 * hvd.size()
    for name, total in totals.items():
        assert total.dtype == name
        assert_array_equal(total, everyones(3).sum(0).astype(total.dtype))


def test_a_transposed_input_keeps_its_meaning(mode):
    total = mode(lambda x: hvd.allgather(x.T).T)(own(2, 3))
    assert_array_equal(total, np.concatenate(everyones(2, 3), 1))


def test_compression(mode):
    class Rounded(hvd.Compression.fp16):
        @classmethod
        def compress(cls, array):
            return super().compress(jnp.round(array))

    def reduce(x):
        ways = (hvd.Compression.fp16, hvd.Compression.bf16, Rounded)
        return [hvd.allreduce(x, op=hvd.Max, compression=way) for way in ways]

    third = np.float32(1 / 3)
    assert mode(reduce)(third) == [np.float16(third), jnp.bfloat16(third).astype("float32"), 0]


def test_broadcast_and_random_keys(mode):
    last = hvd.size() - 1
    tree = {"x": own(2), "key": jax.random.key(hvd.rank())}
    copy, every = mode(lambda t: (hvd.broadcast(t, last), hvd.allgather(t)))(tree)
    assert_array_equal(copy["x"], given(last, 2))
    assert copy["key"] == every["key"][last] == jax.random.key(last)


def test_allgather(mode):
    x, ranks = mode(hvd.allgather)((own(2, 3), hvd.rank()))
    assert_array_equal(x, np.concatenate(everyones(2, 3)))
    assert ranks.tolist() == list(range(hvd.size()))


def test_uneven_allgather():
    expected = np.concatenate([given(rank, rank, 2) for rank in range(hvd.size())])
    tree = {"x": own(hvd.rank(), 2), "y": 1}
    assert_array_equal(hvd.allgather(tree)["x"], expected)
    rows = {"x": len(expected), "y": hvd.size()}
    assert_array_equal(jax.jit(lambda t: hvd.allgather(t, rows=rows))(tree)["x"], expected)


def test_uneven_allgather_under_jit_says_what_to_state(several_ranks):
    with pytest.raises(Exception, match="must state the sum: rows="):
        jax.jit(hvd.allgather)(own(10 ** hvd.rank())).block_until_ready()


def test_reducescatter(mode):
    shares = mode(lambda x: hvd.reducescatter(x, op=hvd.Sum))([own(4, 2), own(1)])
    for share, shape in zip(shares, [(4, 2), (1,)], strict=True):
        assert_array_equal(share, np.array_split(everyones(*shape).sum(0), hvd.size())[hvd.rank()])


def test_alltoall_of_a_pytree(mode):
    size = hvd.size()
    x = own(size, 2)
    before = operations()
    rows, signs, pairs = mode(hvd.alltoall)([x, x[:, 0] > 1, x * 1j])
    expected = everyones(size, 2)[:, hvd.rank()]
    assert_array_equal(rows, expected)
    assert_array_equal(signs, expected[:, 0] > 1)
    assert_array_equal(pairs, expected * 1j)
    assert operations() - before == (2 if mode is jax.jit else 3)


@pytest.mark.parametrize("other", [{"b": np.float32}, {"a": np.int32}])
def test_an_alltoall_of_different_pytrees_is_a_disagreement(several_ranks, other):
    dtypes = {"z": np.float32, **(other if hvd.rank() else {"a": np.float32})}
    with pytest.raises(hvd.HorovodInternalError, match="an alltoall's pytree"):
        hvd.alltoall({key: np.ones(hvd.size(), dtype) for key, dtype in dtypes.items()})


def test_a_batch_of_unknown_size():
    """Keras finds a model's shapes so."""
    [batch] = jax.export.symbolic_shape("batch")
    shaped = jax.ShapeDtypeStruct((batch, 2), "float32")
    result = jax.eval_shape(lambda x: hvd.reducescatter(hvd.allgather(hvd.allreduce(x))), shaped)
    assert result.shape == (batch, 2)


def test_uneven_alltoall():
    rank, size = hvd.rank(), hvd.size()
    x = jnp.full(rank * size, rank)
    expected = np.repeat(range(size), range(size))
    stated = jax.jit(lambda x: hvd.alltoall(x, [rank] * size, received_splits=range(size)))
    for rows, received in (hvd.alltoall(x, [rank] * size), stated(x)):
        assert_array_equal(rows, expected)
        assert received.tolist() == list(range(size))
    with pytest.raises(ValueError, match=r"depends on the other ranks.*received_splits="):
        jax.jit(lambda x: hvd.alltoall(x, [rank] * size))(x)
    with pytest.raises(TypeError, match="under jit plain ones"):
        jax.jit(hvd.alltoall)(x, jnp.full(size, rank))


def test_stated_splits_are_checked(several_ranks):
    size = hvd.size()
    with pytest.raises(ValueError, match=r"has received \[1, 1"):
        hvd.alltoall(own(size), [1] * size, received_splits=[size] + [0] * (size - 1))


def test_process_sets(several_ranks, mode):
    odd = hvd.add_process_set(range(1, hvd.size()))
    if odd.included():
        ranks = mode(lambda x: hvd.allgather(x, process_set=odd))(hvd.rank())
        assert ranks.tolist() == odd.ranks
    hvd.remove_process_set(odd)


def test_join():
    step = jax.jit(lambda x: hvd.allreduce(x, op=hvd.Sum))
    totals = [step(1) for _ in range(hvd.rank() + 1)]
    assert hvd.join() == hvd.size() - 1
    assert totals == [hvd.size() - index for index in range(hvd.rank() + 1)]


def test_objects_do_not_pair_with_computations_that_run_behind():
    slow = jax.jit(lambda x: hvd.allreduce(jnp.linalg.matrix_power(x, 9)[0, 0], op=hvd.Sum))
    total = slow(jnp.eye(400 if hvd.rank() == 0 else 1))
    assert hvd.allgather_object(hvd.rank()) == list(range(hvd.size()))
    assert hvd.broadcast_object(hvd.rank()) == 0
    assert total == hvd.size()


def test_a_disagreement_has_the_engines_message(several_ranks):
    x, message = jnp.ones(1 + (hvd.rank() == 1)), r"Mismatched allreduce 'loss': shape is \["
    with pytest.raises(hvd.HorovodInternalError, match=message):
        hvd.allreduce(x, name="loss")
    assert hvd.allreduce(1, op=hvd.Sum) == hvd.size()
    with pytest.raises(Exception, match=message):
        jax.jit(lambda x: hvd.allreduce(x, name="loss"))(x).block_until_ready()
    hvd.barrier()
    assert jax.jit(hvd.allreduce)(1.0) == 1


def test_different_keys_are_a_disagreement(several_ranks):
    with pytest.raises(hvd.HorovodInternalError, match="keys of the pytree"):
        hvd.allreduce({"a" if hvd.rank() else "b": 1.0})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: hvd.allreduce({"a": "text"}), TypeError, r"leaf \['a'\] is 'text'"),
        (lambda: hvd.allreduce(jnp.ones(1, jnp.float8_e5m2)), TypeError, "no float8_e5m2"),
        (lambda: hvd.allreduce(jax.random.key(0)), TypeError, "no key"),
        (lambda: hvd.allreduce(1.0, op=17), ValueError, "17 is not an op"),
        (lambda: hvd.allreduce(1.0, name=3), TypeError, "name must be a string"),
        (lambda: hvd.allreduce(1.0, prescale_factor=None), TypeError, "prescale_factor must"),
        (lambda: hvd.allreduce(np.array([2**40])), ValueError, "cut to 32 bits"),
        (lambda: hvd.broadcast(1.0, 99), ValueError, "root 99 is not a rank"),
        (lambda: hvd.reducescatter(1.0), ValueError, "a scalar has no rows"),
        (lambda: hvd.allgather(1.0, rows=-1), ValueError, "must not be negative"),
        (lambda: hvd.alltoall(jnp.ones(2), [5]), ValueError, "do not share 2 rows"),
        (lambda: jax.jit(hvd.join)(), RuntimeError, "outside jit"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_name_is_text():
    assert hvd.allreduce(1.0, name='"é\\\n$') == 1
