"""The guard sees a v1 graph's frozen variables, its steps inside control flow, and its end."""

import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import roundel.tensorflow as hvd
from roundel import _native

v1 = tf.compat.v1
Refused = tf.errors.FailedPreconditionError


@pytest.fixture(params=["TensorFlow 1", "TensorFlow 2"])
def session(request, several_ranks):
    """With either version's kinds of variables and of control flow."""
    is_new = request.param == "TensorFlow 2"
    (v1.enable_control_flow_v2 if is_new else v1.disable_control_flow_v2)()
    with tf.Graph().as_default(), v1.variable_scope("", use_resource=is_new), v1.Session() as made:
        yield made
    v1.enable_control_flow_v2()


def variable(name, value, **options):
    return v1.get_variable(name, initializer=[float(value)], **options)


def make_step(weight, factor):
    """Each step takes `factor` times the mean of 1 + rank off the weight."""
    optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(1.0))

    def step():
        with tf.control_dependencies([optimizer.apply_gradients([(factor() * own, weight)])]):
            return tf.constant(1)

    own = tf.constant([1.0 + hvd.rank()])
    return step


PLACES = {
    "plain": lambda step, count: step(),
    "cond": lambda step, count: tf.cond(count > 0, step, lambda: tf.constant(0)),
    "case": lambda step, count: tf.switch_case(count, [lambda: tf.constant(0), step]),
    "loop": lambda step, count: tf.while_loop(lambda i: i < count, lambda i: [i + step()], [0]),
}


def start(session, place, step):
    count = v1.placeholder(tf.int32, [])
    op = PLACES[place](step, count)
    session.run(v1.global_variables_initializer())
    return lambda steps=1: session.run(op, {count: steps})


@pytest.mark.parametrize("place", ["cond", "case", "loop"])
def test_steps_in_control_flow_are_counted(session, place):
    weight = variable("weight", 0, use_resource=place == "case" or None)
    train = start(session, place, make_step(weight, lambda: 1.0))
    for steps in [1, *[0] * hvd.rank(), *([3] if place == "loop" else [1] * 3)]:
        train(steps)
    assert_allclose(session.run(weight), -2 * (hvd.size() + 1))
    session.run(weight.assign([hvd.rank()]))
    train(), train(), train()
    with pytest.raises(Refused, match=r"(?s)by step 8.*weight"):
        train()


@pytest.mark.parametrize("place", ["plain", "cond", "loop"])
def test_a_frozen_variable_that_differs_is_refused(session, place):
    weight, frozen = variable("weight", 0), variable("frozen", hvd.rank(), trainable=False)
    train = start(session, place, make_step(weight, lambda: frozen))
    with pytest.raises(Refused, match=r"(?s)frozen:0': ranks \[1.*frozen layer: call mirror"):
        train(), train()


def test_so_is_one_that_a_rank_changes_later_but_no_state_of_its_own(session):
    weight, frozen, carried = variable("weight", 0), variable("frozen", 2), variable("own", 0)
    data = variable("data", hvd.rank(), collections=[v1.GraphKeys.LOCAL_VARIABLES])
    step = make_step(weight, lambda: frozen + 0 * data * carried.assign_add([hvd.rank()]))
    train = start(session, "plain", step)
    variable("not_initialised", 0)
    session.run(data.initializer)
    train(), train()
    assert_allclose(session.run(weight), -2 * (hvd.size() + 1))
    if hvd.rank() == 1:
        session.run(frozen.assign([3]))
    with pytest.raises(Refused, match="frozen:0"):
        train(), train()


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_session_that_closes_keeps_what_the_last_step_wrote(session, monkeypatch, is_loaded):
    kept = []
    monkeypatch.setattr(_native, "keep_for_exit", lambda _, __, values: kept.extend(values))
    weight = variable("kept", 0)
    load = weight.assign([7])
    start(session, "plain", make_step(weight, lambda: 1.0))()
    if is_loaded:
        session.run(load)
    session.run(weight)
    session.close()
    assert sum("kept" in label for _, label, _ in kept) == (not is_loaded)
