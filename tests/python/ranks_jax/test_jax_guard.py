"""The guard against drift, and join."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import roundel.jax as hvd
from roundel.jax import _exit_check

pytestmark = pytest.mark.usefixtures("several_ranks")


def trainer(mode, optimizer, gives_params=True, **options):
    optimizer = hvd.DistributedOptimizer(optimizer, **options)

    @mode
    def step(params, state):
        gradients = jax.tree.map(lambda leaf: jnp.full_like(leaf, hvd.rank() + 1), params)
        updates, state = optimizer.update(gradients, state, params if gives_params else None)
        return optax.apply_updates(params, updates), state

    def train(params, state, steps):
        for _ in range(steps):
            params, state = jax.block_until_ready(step(params, state))
        return params, state

    return optimizer.init, train


def initial():
    return {"w": jnp.linspace(4, 5, 20), "b": jnp.float32(2)}


def refused(match):
    return pytest.raises(Exception, match=match)


@pytest.fixture(autouse=True)
def _after_a_failure():
    yield
    hvd.barrier()


@pytest.mark.parametrize(
    ("mode", "op"),
    [("eager", hvd.Average), ("jit", hvd.Min), ("jit", hvd.Adasum)],
    indirect=["mode"],
)
def test_drift_of_one_element_is_named_at_the_next_check(mode, op):
    init, train = trainer(mode, optax.sgd(0.01), op=op)
    params, state = train(initial(), init(initial()), 5)
    params["w"] = params["w"].at[3].add(1e-3 * (hvd.rank() == 1))
    params, state = train(params, state, 3)
    with refused(r"drifted apart.*differ:\n  .*'w'.* on rank 1"):
        train(params, state, 1)


def test_a_rate_in_a_closure_is_found_between_checks():
    init, train = trainer(jax.jit, optax.sgd(lambda step: 0.01 + (step > 8) * 0.1 * hvd.rank()))
    params, state = train(initial(), init(initial()), 10)
    with refused("drifted apart"):
        train(params, state, 1)


def test_hyperparameters_in_the_state_are_compared_in_each_step():
    init, train = trainer(jax.jit, optax.inject_hyperparams(optax.adam)(0.01))
    params, state = train(initial(), init(initial()), 5)
    state.hyperparams["learning_rate"] *= 1 + hvd.rank()
    with refused(r"Mismatched hyperparameters.*\n.*learning_rate.* on rank 1"):
        train(params, state, 1)


@pytest.mark.parametrize("gives_params", [True, False])
def test_parameters_that_were_never_mirrored_are_refused(gives_params):
    init, train = trainer(jax.jit, optax.sgd(0.01), gives_params)
    params = {"w": jnp.full(3, 1.0 + hvd.rank())}
    with refused(r"mirror\(\)"):
        train(params, init(params), 1)
    hvd.barrier()
    init, train = trainer(jax.jit, optax.sgd(0.01), gives_params)
    hvd.verify_mirrored(train(*hvd.mirror((params, init(params))), 3)[0])


def test_parameters_that_update_is_not_given_are_checked_when_it_is_applied(mode):
    init, train = trainer(mode, optax.sgd(0.01), gives_params=False)
    params, state = train(initial(), init(initial()), 2)
    params["w"] += hvd.rank()
    with refused(r"drifted apart.*differ:\n  .*'w'.* on rank 1"):
        train(params, state, 1)


@pytest.mark.parametrize("pack", [lambda tree: tree, lambda tree: ravel_pytree(tree)[0]])
def test_gradients_that_may_be_sums_are_not_summed_again(mode, pack):
    optimizer = hvd.DistributedOptimizer(optax.sgd(1), op=hvd.Sum)

    def update(gradients, summed):
        hvd.allreduce(summed, op=hvd.Sum)
        return optimizer.update(gradients, optimizer.init(gradients))[0]

    assert mode(update)(initial(), (1.0, jnp.ones(3)))["b"] == -2 * hvd.size()
    with pytest.raises(ValueError, match="count them twice"):
        mode(update)(initial(), pack(initial()))


def summed(values):
    return hvd.allreduce(values, op=hvd.Sum)


@pytest.mark.parametrize(
    "add_up",
    [
        lambda big, small: (big, summed(small)),
        lambda big, small: (jnp.concatenate([summed(big[:4]), summed(big[4:])]), small),
        lambda big, small: (big, hvd.allgather(small[None]).sum(0)),
    ],
)
def test_gradients_that_were_summed_in_part_or_in_pieces_are_refused(mode, add_up):
    optimizer = hvd.DistributedOptimizer(optax.sgd(1), op=hvd.Sum)
    gradients = jnp.ones(9), jnp.ones(3)
    with pytest.raises(ValueError, match="count them twice"):
        mode(lambda g: optimizer.update(add_up(*g), optimizer.init(g)))(gradients)


def test_gradients_that_were_gathered_as_objects_are_refused():
    optimizer = hvd.DistributedOptimizer(optax.sgd(1), op=hvd.Sum)
    total = sum(hvd.allgather_object(jnp.ones(3)))
    with pytest.raises(ValueError, match="count them twice"):
        optimizer.update(total, optimizer.init(total))


def test_sums_of_metrics_or_in_the_model_are_no_gradients():
    optimizer = hvd.DistributedOptimizer(optax.sgd(1), op=hvd.Sum)

    @jax.jit
    def step(weights, batch):
        gradients = jax.grad(lambda w: summed(w * batch.mean()).sum())(weights)
        return optimizer.update(gradients, optimizer.init(weights))[0]

    for rows in (2, 2, 2, 1):  # The last step is traced anew.
        assert step(jnp.ones(5), jnp.ones(rows))[0] == -(hvd.size() ** 2)
        summed(jnp.ones(2))


def test_an_update_may_have_no_leaves(mode):
    optimizer = hvd.DistributedOptimizer(optax.sgd(1))
    state = optimizer.init({})
    assert mode(lambda: optimizer.update({}, state)[0])() == {}


def test_rounding_is_no_error_and_is_mended_outside_jit(mode):
    init, train = trainer(mode, optax.sgd(0.01))
    params = initial()
    params["w"] = jnp.nextafter(params["w"], params["w"] + hvd.rank())
    params, _ = train(params, init(params), 3)
    assert_allclose(params["w"], initial()["w"] - 0.03 * (hvd.size() + 1) / 2, rtol=1e-6)
    if mode is not jax.jit:
        hvd.verify_mirrored(params)


def test_a_step_sends_one_message_between_checks():
    init, train = trainer(jax.jit, optax.adam(0.01))
    both = train(initial(), init(initial()), 5)
    before = hvd.stats()["operations"]
    train(*both, 3)
    assert hvd.stats()["operations"] - before == 3


def test_an_update_may_be_batched_scanned_and_differentiated():
    optimizer = hvd.DistributedOptimizer(optax.sgd(0.5))

    def step(x):
        return x + optimizer.update(x, optimizer.init(x), x)[0]

    def two_steps(x):
        return jax.lax.scan(lambda x, _: (step(x), None), x, length=2)[0]

    assert jax.vmap(step)(jnp.ones(3)).tolist() == [0.5] * 3
    assert jax.grad(step)(1.0) == 0.5
    assert jax.jit(jax.vmap(jax.grad(two_steps)))(jnp.ones(2)).tolist() == [0.25] * 2


def test_join_gives_the_trained_pytree(mode):
    init, train = trainer(mode, optax.sgd(0.01), op=hvd.Sum)
    both = initial(), init(initial())
    for _ in range(2):
        both = hvd.join(train(*both, 3 if hvd.rank() == 0 else 0))
    assert_allclose(both[0]["w"], initial()["w"] - 0.06, rtol=1e-6)


def test_a_leaf_without_a_gradient_may_be_the_ranks_own():
    optimizer = hvd.DistributedOptimizer(optax.sgd(0.5))
    params = {"w": jnp.ones(2), "mean": jnp.full(2, 1.0 + hvd.rank())}
    gradients, update = {"w": jnp.ones(2), "mean": jnp.zeros(2)}, jax.jit(optimizer.update)
    for step in range(1, 8):
        before = hvd.stats()["operations"]
        updates, _ = jax.block_until_ready(update(gradients, optimizer.init(params), params))
        assert (hvd.stats()["operations"] - before == 1) == (step in (4, 6, 7))
    assert jax.tree.map(list, updates) == {"w": [-0.5, -0.5], "mean": [0, 0]}


def test_a_large_leaf_is_checked_without_copies():
    optimizer = hvd.DistributedOptimizer(optax.sgd(0.5))

    def step(params):
        return params + optimizer.update(params * 0 + 1, optimizer.init(params), params)[0]

    params = jnp.sin(jnp.arange(2.0**18)).reshape(512, 512)
    step = jax.jit(step, donate_argnums=0)
    assert step.lower(params).compile().memory_analysis().temp_size_in_bytes < 1.2 * params.nbytes
    params = step(jnp.nextafter(params, params + hvd.rank())).block_until_ready()
    with refused("drifted apart"):
        step(params.at[37, 41].add(0.01 * hvd.rank())).block_until_ready()


def scanned(step):
    return jax.jit(lambda *both: jax.lax.scan(lambda c, _: (step(*c), None), both, length=1)[0])


def donating(step):
    return jax.jit(jax.jit(step), donate_argnums=(0, 1))


def kept_at_exit(monkeypatch, train):
    """What the check at the job's end is given. test_exit_check.py has jobs that it fails."""
    _exit_check._keep_all()
    kept, result = {}, train()
    with monkeypatch.context() as patch:
        patch.setattr(_exit_check, "on_host", np.array)
        patch.setattr(
            _exit_check._native, "keep_for_exit", lambda *a: kept.update(v[1:] for v in a[2])
        )
        _exit_check._keep_all()
    return kept, result


@pytest.mark.parametrize("mode", [lambda step: step, donating, scanned])
def test_the_last_steps_parameters_are_kept_for_the_exit(monkeypatch, mode):
    init, train = trainer(mode, optax.sgd(0.01, 0.5))
    kept, (params, _) = kept_at_exit(monkeypatch, lambda: train(initial(), init(initial()), 2))
    assert [array.tolist() for array in kept.values()] == [params[k].tolist() for k in "bw"]


def test_but_not_if_they_were_donated_or_some_are_the_ranks_own(monkeypatch):
    optimizer = hvd.DistributedOptimizer(optax.sgd(0.5))

    def step(mean, shift=0.0):
        params, gradients = (jnp.ones(2), jnp.full(2, mean)), (jnp.ones(2), jnp.zeros(2))
        updates, _ = optimizer.update(gradients, optimizer.init(params), params)
        return optax.apply_updates((params[0], params[1] + shift), updates)

    double = jax.jit(lambda params: jax.tree.map(lambda leaf: 2 * leaf, params), donate_argnums=0)
    assert not kept_at_exit(monkeypatch, lambda: step(1.0, shift=hvd.rank()))[0]
    assert not kept_at_exit(monkeypatch, lambda: double(step(1.0)))[0]
    assert bool(kept_at_exit(monkeypatch, lambda: step(1.0 + hvd.rank()))[0]) == (hvd.rank() == 0)


def test_nor_the_leaves_of_a_local_optimizer(monkeypatch):
    parts = {"shared": hvd.DistributedOptimizer(optax.sgd(0.5)), "own": optax.sgd(hvd.rank())}
    optimizer, params = optax.multi_transform(parts, {"w": "shared", "b": "own"}), initial()
    for _ in range(2):
        updates, _ = optimizer.update(params, optimizer.init(params), params)
    kept, _ = kept_at_exit(monkeypatch, lambda: optax.apply_updates(params, updates))
    assert list(kept) == ["['w']"]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_parameters_are_read_even_if_jax_has_no_cpu(monkeypatch, dtype):
    array = jnp.arange(6, dtype=dtype).reshape(2, 3)
    expected = _exit_check._native.checksum(array.__dlpack__())

    def no_cpu(backend):
        raise RuntimeError(f"Unknown backend {backend}")

    for name in ("devices", "local_devices"):
        monkeypatch.setattr(jax, name, no_cpu)
    assert _exit_check._native.checksum(_exit_check.on_host(array)) == expected
