"""An optimizer reduces what no tape or allreduce has, and nothing else."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import roundel.tensorflow as hvd
from models import Model, apply, assert_like_one_process, batch, bytes_reduced, wrapped

SGD = tf.keras.optimizers.SGD


def on_values(change):
    def changed(g):
        if isinstance(g, tf.IndexedSlices):
            return tf.IndexedSlices(change(g.values), g.indices, g.dense_shape)
        return change(g)

    return lambda gradients: list(map(changed, gradients))


CHANGES = {
    "global norm": lambda gradients: tf.clip_by_global_norm(gradients, 0.5)[0],
    "norm": lambda gradients: [tf.clip_by_norm(g, 0.2) for g in gradients],
    "value": lambda gradients: [tf.clip_by_value(g, -0.1, 0.1) for g in gradients],
    "unscaling": on_values(lambda g: tf.cast(tf.cast(g, tf.float64) / 8, tf.float32)),
    "cond": on_values(lambda g: tf.cond(tf.norm(g) > 0.3, lambda: g / 2, lambda: g)),
}


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("layout", ["eager", "one function", "two functions", "nested"])
def test_a_changed_gradient_stays_reduced(op, change, layout):
    def run(distributed):
        model = Model()
        # clipnorm tells rows that were sent twice from rows that were sent once.
        optimizer = wrapped(SGD(0.1, clipnorm=0.05), distributed, op=op)
        wrap = lambda t: hvd.DistributedGradientTape(t, op=op) if distributed else t  # noqa: E731
        share = tf.constant(1 / hvd.size() if distributed and op == hvd.Sum else 1.0)

        def function(f, *layouts):
            return tf.function(f, autograph=False) if layout in layouts else f

        def taped(data):
            return model.gradients(data, wrap, output_gradients=share)[:3]

        def update(gradients):
            apply(optimizer, gradients, model.all[:3])

        taped, update = (function(f, "two functions", "nested") for f in (taped, update))
        step = function(lambda data: update(CHANGES[change](taped(data))), "one function", "nested")
        for index in range(2):
            step(batch(index, distributed))
        return model.all

    assert_like_one_process(run)


class Summing:
    """Weights whose own gradient is 1 + rank. The tape and the update are separate functions."""

    def __init__(self, compiled, op=hvd.Sum, length=2, **options):
        self.weight = weight = tf.Variable(tf.zeros(length), name="weight")
        self.total = hvd.size() * (hvd.size() + 1) / 2
        optimizer = hvd.DistributedOptimizer(SGD(1.0), op=op, **options)

        def gradient(wrap, factor):
            with tf.GradientTape() as tape:
                loss = weight * factor
            return wrap(tape).gradient(loss, weight)

        def distribute(tape):
            return hvd.DistributedGradientTape(tape, op=op)

        self.taped = compiled(lambda: gradient(distribute, 1.0 + hvd.rank()))
        self.equal_everywhere = compiled(lambda: gradient(lambda tape: tape, 1.0))
        self.update = compiled(lambda g: optimizer.apply_gradients([(g * 1, weight)]) is None)


def test_one_function_may_be_given_reduced_and_local_gradients(compiled):
    loop = Summing(compiled)
    loop.update(tf.zeros(2))
    gradient = loop.taped()
    loop.update(loop.equal_everywhere())
    loop.update(gradient)
    loop.update(gradient)
    assert_allclose(loop.weight, -hvd.size() - 2 * loop.total)


def test_what_goes_to_another_function_is_not_sent_again(compiled):
    loop = Summing(compiled, hvd.Average, length=10_000)
    before = bytes_reduced()
    loop.update(loop.taped() / 2)
    assert (bytes_reduced() - before) // 40_000 == 1
    assert_allclose(loop.weight, -loop.total / hvd.size() / 2)


def test_sums_may_be_added_up_in_a_variable(compiled):
    loop, sums = Summing(compiled), tf.Variable(tf.zeros(2))
    accumulate = compiled(lambda: sums.assign_add(loop.taped()))
    accumulate(), accumulate()
    compiled(lambda: loop.update(sums))()
    assert_allclose(loop.weight, -2 * loop.total)


def test_sums_may_be_added_up_by_the_optimizer(compiled):
    loop = Summing(compiled, backward_passes_per_step=2)
    for _ in range(2):
        loop.update(loop.taped())
    assert_allclose(loop.weight, -2 * loop.total)


DOUBTS = {
    "through NumPy": lambda loop: tf.constant(loop.taped().numpy()),
    "mixed": lambda loop: loop.taped() + loop.equal_everywhere(),
    "changed on each rank": lambda loop: loop.taped() + hvd.rank(),
}


@pytest.mark.parametrize("case", DOUBTS)
def test_a_sum_that_may_have_been_taken_is_an_error(compiled, several_ranks, case):
    loop = Summing(compiled)
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=r"(?s)cannot.*weight"):
        loop.update(DOUBTS[case](loop))
    assert_allclose(loop.weight, 0)


@pytest.mark.parametrize("case", DOUBTS)
def test_the_same_is_averaged(compiled, case):
    loop = Summing(compiled, hvd.Average)
    loop.update(DOUBTS[case](loop))
    added = {"through NumPy": 0, "mixed": 1, "changed on each rank": (hvd.size() - 1) / 2}[case]
    assert_allclose(loop.weight, -loop.total / hvd.size() - added)


@pytest.mark.parametrize("case", ["as it is", "clipped", "as a divisor"])
def test_the_programs_own_allreduce_counts(compiled, case):
    loop = Summing(lambda f: f)

    def step():
        own = loop.equal_everywhere()
        if case == "as a divisor":
            return loop.update(own / hvd.allreduce(1 / hvd.size(), op=hvd.Sum))
        total = hvd.allreduce(own, op=hvd.Sum)
        return loop.update(tf.clip_by_norm(total, 100) if case == "clipped" else total)

    compiled(step)()
    assert_allclose(loop.weight, -hvd.size(), rtol=1e-6)


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
@pytest.mark.parametrize("scale", [lambda g, n: g * 2 / n, lambda g, n: 2 / n * g])
def test_one_element_over_a_reduced_count_is_local(compiled, shape, scale):
    weight = tf.Variable(tf.zeros(shape))
    optimizer = hvd.DistributedOptimizer(SGD(1.0), op=hvd.Sum)

    def step():
        with tf.GradientTape() as tape:
            loss = weight * (1.0 + hvd.rank())
        gradient = scale(tape.gradient(loss, weight), hvd.allreduce(1.0, op=hvd.Sum))
        optimizer.apply_gradients([(gradient, weight)])

    compiled(step)()
    assert_allclose(weight, -hvd.size() - 1, rtol=1e-6)


def test_the_programs_own_sum_through_numpy_is_an_error(compiled, several_ranks):
    loop = Summing(compiled)
    hvd.allreduce(tf.ones(3))
    loop.update(tf.constant(loop.equal_everywhere().numpy()))
    total = hvd.allreduce(loop.equal_everywhere(), op=hvd.Sum)
    with pytest.raises(ValueError, match=r"cannot.*weight.*allreduced"):
        loop.update(tf.constant(total.numpy()))
    assert_allclose(loop.weight, -hvd.size())


def test_gradients_through_an_allreduce_are_local_in_a_session():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        weight = tf.Variable(tf.ones(2))
        optimizer = tf.compat.v1.train.GradientDescentOptimizer(1.0)
        hvd.DistributedOptimizer(optimizer, op=hvd.Sum)
        [gradient] = tf.gradients(weight * hvd.allreduce(tf.ones(2)), [weight])
        step = optimizer.apply_gradients([(gradient, weight)])
        session.run(weight.initializer)
        session.run(step)
        assert_allclose(session.run(weight), np.full(2, 1 - hvd.size()))
