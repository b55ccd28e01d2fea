"""Every rank of a job runs these tests, in the same order."""

import os

import pytest
import tensorflow as tf

# With one thread, an op that blocks while another is due would deadlock. Jobs of 2 ranks have two.
tf.config.threading.set_inter_op_parallelism_threads(2 if os.environ.get("PMI_SIZE") == "2" else 1)
tf.config.threading.set_intra_op_parallelism_threads(1)


def pytest_collection_modifyitems(items):
    # Once a process has had a table, it may only join eagerly.
    items.sort(key=lambda item: item.originalname != "test_join")


@pytest.fixture(autouse=True)
def _in_a_job(engine):
    pass


def in_session(function):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        fetches = function()
        session.run(tf.compat.v1.global_variables_initializer())
        return session.run(fetches)


def as_numpy(results):
    return tf.nest.map_structure(lambda tensor: tensor.numpy(), results, expand_composites=True)


RUNNERS = {
    "eager": lambda function: as_numpy(function()),
    "function": lambda function: as_numpy(tf.function(function, autograph=False)()),
    "session": in_session,
}


@pytest.fixture(params=RUNNERS)
def run(request):
    """Evaluates a function of no arguments, in each of TensorFlow's modes."""
    return RUNNERS[request.param]


@pytest.fixture(params=["eager", "function"])
def compiled(request):
    return (
        (lambda f: f) if request.param == "eager" else (lambda f: tf.function(f, autograph=False))
    )
