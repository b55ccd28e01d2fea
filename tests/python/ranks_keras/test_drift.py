"""The guard against drift under Keras on PyTorch and JAX. All ranks run it."""

import numpy as np
import pytest

import roundel.keras as hvd
from roundel.keras._backends.active import keras
from test_fit import ON_TENSORFLOW, dataset, fit, make_model

pytestmark = [
    pytest.mark.usefixtures("several_ranks"),
    pytest.mark.skipif(ON_TENSORFLOW, reason="ranks_tensorflow has its tests"),
]


def compiled(optimizer, seed=0):
    model = make_model(seed)
    model.compile(hvd.DistributedOptimizer(optimizer), "mse")
    return model


def step(model):
    model.train_on_batch(*dataset(True))


def test_a_model_that_was_not_mirrored():
    with pytest.raises(hvd.HorovodInternalError, match=r"(?s)by step 1.*kernel.*\[1\].*mirror\(\)"):
        step(compiled(keras.optimizers.SGD(), hvd.rank() == 1))


def test_rounding_is_mended():
    model = compiled(keras.optimizers.SGD(0.1 * (1 + 2e-7 * (hvd.rank() == 1))))
    if hvd.rank() == 1:
        model.set_weights([np.nextafter(weight, 9, dtype="f") for weight in model.get_weights()])
    step(model)
    hvd.verify_mirrored(model)


@pytest.mark.parametrize("name", ["learning_rate", "momentum", "loss scale"])
def test_a_hyperparameter_that_differs(name):
    factor = {name: 1 + (hvd.rank() == 1)}
    inner = keras.optimizers.SGD(
        0.1 * factor.get("learning_rate", 1), factor.get("momentum", 1) / 4
    )
    model = compiled(keras.optimizers.LossScaleOptimizer(inner, 2.0 * factor.get("loss scale", 1)))
    with pytest.raises(Exception, match=rf"(?s)Mismatched hyperparameters.*{name}.*ranks? \[?1"):
        step(model)
    hvd.barrier()


def test_a_schedule_on_one_rank_is_refused_in_the_step_that_it_changes():
    model = compiled(keras.optimizers.SGD(0.1))
    schedule = keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 / (1 + epoch))
    with pytest.raises(Exception, match=r"(?s)Mismatched hyperparameters.*learning_rate"):
        fit(model, True, [schedule] * (hvd.rank() == 0), 2)
    hvd.barrier()


def test_a_commit_checks_the_weights():
    model = compiled(keras.optimizers.SGD())
    state = hvd.elastic.KerasState(model)
    fit(model, True)
    model.set_weights(make_model(hvd.rank()).get_weights())
    with pytest.raises(hvd.HorovodInternalError, match="drifted apart"):
        state.commit()


def test_a_loop_of_the_programs_own():
    variable = keras.Variable(np.full(2, hvd.rank(), "f"), name="own")
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD())
    with pytest.raises(hvd.HorovodInternalError, match=r"(?s)drifted apart.*own"):
        optimizer.apply([keras.ops.ones(2)], [variable])


@pytest.mark.skipif(keras.backend.backend() != "jax", reason="it is about JAX")
def test_a_stateless_loop_under_jit():
    import jax

    variable = keras.Variable(np.ones(2, "f"), name="own")
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0))
    optimizer.build([variable])
    state = [each.value for each in optimizer.variables]
    apply = jax.jit(
        lambda value: optimizer.stateless_apply(state, [np.ones(2, "f")], [value])[0][0]
    )
    assert np.allclose(apply(variable.value * (3 + 3e-7 * hvd.rank())), 2)
    with pytest.raises(Exception, match=r"(?s)drifted apart.*mirror\(\).*own"):
        apply(variable.value * hvd.rank()).block_until_ready()
    hvd.barrier()
