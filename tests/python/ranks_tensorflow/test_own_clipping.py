"""A program clips a plain tape's gradients, and gives them to a wrapped optimizer."""

import importlib
import sys
import types

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import roundel.tensorflow as hvd
from models import Model, apply, assert_like_one_process, batch, wrapped

SGD = tf.keras.optimizers.SGD
Refused = (ValueError, tf.errors.InvalidArgumentError)


def each(clip):
    return lambda gradients: [None if g is None else clip(g) for g in gradients]


CLIPS = {
    "global norm": lambda gradients: tf.clip_by_global_norm(gradients, 0.5)[0],
    "norm": each(lambda g: tf.clip_by_norm(t=g, clip_norm=0.2)),
    "value, then global norm": lambda gradients: tf.clip_by_global_norm(
        [gradients[0], *each(lambda g: tf.clip_by_value(g / 2, -0.1, 0.1))(gradients[1:])], 0.2
    )[0],
}


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("clip", CLIPS)
@pytest.mark.parametrize("layout", ["eager", "one function", "two functions"])
def test_the_totals_are_clipped(op, clip, layout):
    def run(distributed):
        model, optimizer = Model(), wrapped(SGD(0.1), distributed, op=op)
        share = tf.constant(1 / hvd.size() if distributed and op == hvd.Sum else 1.0)

        def function(f, wanted):
            return tf.function(f, autograph=False) if layout == wanted else f

        update = function(lambda g: apply(optimizer, CLIPS[clip](g), model.all), "two functions")
        step = function(
            lambda data: update(model.gradients(data, output_gradients=share)), "one function"
        )
        for index in range(2):
            step(batch(index, distributed))
        return model.all

    assert_like_one_process(run)


@pytest.mark.skipif(tf.__version__.startswith("2.15"), reason="its XLA has no FFI")
def test_under_xla():
    def run(distributed):
        model, optimizer = Model(), wrapped(SGD(0.1), distributed)

        @tf.function(autograph=False, jit_compile=True)
        def step(data):
            apply(optimizer, CLIPS["global norm"](model.gradients(data)), model.all)

        step(batch(0, distributed))
        return model.all

    assert_like_one_process(run)


def test_in_a_session():
    def run(distributed):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            model = Model()
            gradients = tf.gradients(model.loss(*batch(0, distributed)), model.all)
            v1 = importlib.import_module("tensorflow.compat.v1")
            clipped = v1.clip_by_global_norm(gradients, 0.5)[0]
            optimizer = wrapped(tf.compat.v1.train.GradientDescentOptimizer(0.1), distributed)
            step = apply(optimizer, clipped, model.all)
            session.run(tf.compat.v1.global_variables_initializer())
            session.run(step)
            return session.run(model.all)

    assert_like_one_process(run)


class Pair:
    """Two weights, whose own gradients are 3 and 4 times 1 + rank."""

    def __init__(self, **options):
        self.weights = [tf.Variable([0.0], name=name) for name in ("first", "second")]
        self.optimizer = hvd.DistributedOptimizer(SGD(1.0), **options)

    def gradients(self, wrap=lambda tape: tape):
        with tf.GradientTape() as tape:
            loss = (3 * self.weights[0] + 4 * self.weights[1]) * (1 + hvd.rank())
        return wrap(tape).gradient(loss, self.weights)

    def update(self, gradients):
        self.optimizer.apply_gradients(zip(gradients, self.weights, strict=False))


def test_a_gradient_that_some_ranks_lack_counts_as_zero():
    pair = Pair()
    first, second = pair.gradients()
    pair.update(tf.clip_by_global_norm([None if hvd.rank() else first, second], 1)[0])
    total = np.array([[3], [2 * hvd.size() * (hvd.size() + 1)]])
    assert_allclose(pair.weights, -total / np.linalg.norm(total), rtol=1e-6)


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_each_pass_of_a_step_has_its_total_clipped(compiled, op):
    pair = Pair(op=op, backward_passes_per_step=2)
    own = [tf.constant([3.0 * (hvd.rank() == 0)]), tf.constant([4.0 * (hvd.rank() == 0)])]
    step = compiled(lambda: pair.update(to_one([g * hvd.size() for g in own])))
    for _ in range(4):
        step()
    assert_allclose(pair.weights, [[-2.4], [-3.2]], rtol=1e-6)


def step_in_passes(compiled, pair, clipped):
    steps = [compiled(lambda f=f: pair.update(f(pair.gradients()))) for f in (list, to_one)]
    for number in (1, 2):
        steps[number in clipped]()


@pytest.mark.parametrize(("ours", "theirs"), [([1], [2]), ([2], [])])
def test_ranks_that_clip_in_different_passes_are_refused(compiled, several_ranks, ours, theirs):
    pair = Pair(backward_passes_per_step=2)
    with pytest.raises(Refused, match=r"different passes.*Clip in the same"):
        step_in_passes(compiled, pair, theirs if hvd.rank() else ours)
    assert_allclose(pair.weights, 0)


@pytest.mark.parametrize("clipped", [1, 2])
def test_clipping_only_some_passes_is_averaged(compiled, clipped):
    pair = Pair(backward_passes_per_step=2)
    step_in_passes(compiled, pair, [clipped])
    unit = np.array([[0.6], [0.8]])
    assert_allclose(pair.weights, -unit - 5 * unit * (hvd.size() + 1) / 2, rtol=1e-6)


@pytest.mark.parametrize("clipped", [1, 2])
def test_under_sum_it_is_refused(compiled, several_ranks, clipped):
    pair = Pair(op=hvd.Sum, backward_passes_per_step=2)
    with pytest.raises(Refused, match="clip all passes or none"):
        step_in_passes(compiled, pair, [clipped])
    assert_allclose(pair.weights, 0)


def test_a_function_that_was_imported_before_roundel_clips_the_totals(compiled):
    # Importing Roundel leaves this module's name alone, so it is what an earlier import got.
    clip = importlib.import_module("tensorflow.python.ops.clip_ops").clip_by_global_norm
    pair = Pair()
    own = [tf.constant([3.0 * (hvd.rank() == 0)]), tf.constant([4.0 * (hvd.rank() == 0)])]
    compiled(lambda: pair.update(clip([g * hvd.size() for g in own], 1)[0]))()
    assert_allclose(pair.weights, [[-0.6], [-0.8]], rtol=1e-6)


def test_examples_that_are_clipped_and_summed_stay_local(compiled):
    pair = Pair()

    @compiled
    def step():
        examples = [tf.clip_by_global_norm(pair.gradients(), 6)[0] for _ in range(2)]
        pair.update([tf.add_n(parts) for parts in zip(*examples, strict=True)])

    step()
    norm = np.mean([min(5 * (1 + rank), 6) for rank in range(hvd.size())])
    assert_allclose(pair.weights, -2 * norm * np.array([[0.6], [0.8]]), rtol=1e-6)


def to_one(gradients, **options):
    return tf.clip_by_global_norm(gradients, 1, **options)[0]


def function(f):
    return tf.function(f, autograph=False)


OUT_OF_REACH = {
    "own norm": lambda pair: pair.update(
        to_one(g := pair.gradients(), use_norm=tf.linalg.global_norm(g))
    ),
    "in part": lambda pair: pair.update(to_one(pair.gradients())[:1]),
    "returned": lambda pair: pair.update(function(lambda: to_one(pair.gradients()))()),
    "given": lambda pair: function(pair.update)(to_one(pair.gradients())),
}


@pytest.mark.parametrize("case", OUT_OF_REACH)
def test_what_cannot_be_repeated_is_refused(compiled, several_ranks, case):
    pair = Pair()
    with pytest.raises(Refused, match=r"(?s)clipped before.*DistributedGradientTape.*first"):
        compiled(lambda: OUT_OF_REACH[case](pair))()


def test_totals_may_be_clipped_together_and_applied_apart(compiled):
    pair = Pair()
    update = compiled(lambda gradients: pair.update(to_one(gradients)[:1]))
    update(pair.gradients(hvd.DistributedGradientTape))
    assert_allclose(pair.weights, [[-0.6], [0]], rtol=1e-6)


def test_clipping_on_some_ranks_is_refused(several_ranks):
    pair = Pair()
    with pytest.raises(Refused, match="clip differently"):
        pair.update(to_one(pair.gradients()) if hvd.rank() else pair.gradients())


@pytest.mark.parametrize("case", OUT_OF_REACH)
def test_a_script_for_horovod_is_not_refused(compiled, case, monkeypatch):
    monkeypatch.setitem(sys.modules, "horovod", types.ModuleType("horovod"))
    pair = Pair()
    compiled(lambda: OUT_OF_REACH[case](pair))()
    assert_allclose(pair.weights[0], -0.6, rtol=1e-6)
