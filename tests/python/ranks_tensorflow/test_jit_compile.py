"""Collectives and training under jit_compile=True, against the same outside it."""

import re

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import roundel.tensorflow as hvd
from models import Model, apply, assert_like_one_process, batch, wrapped
from roundel import _native
from roundel.common._gradients import buckets
from roundel.common._plugins import xla_handlers
from roundel.tensorflow._optim import gradients as gradients_module

HAS_FFI = not tf.__version__.startswith("2.15")
needs_ffi = pytest.mark.skipif(not HAS_FFI, reason="its XLA has no FFI")


def jit(function, **options):
    return tf.function(function, jit_compile=True, autograph=False, **options)


def total(x):
    return hvd.allreduce(x, op=hvd.Sum)


def own(*shape):
    return tf.constant(np.random.default_rng(hvd.rank()).random(shape, np.float32))


@pytest.mark.skipif(HAS_FFI, reason="it has the route")
def test_a_tensorflow_without_the_route_says_what_to_do():
    step = lambda _: Model.gradients(model, batch(0, True), hvd.DistributedGradientTape)  # noqa: E731
    model = Model()
    for call in (hvd.allreduce, hvd.allgather, lambda x: hvd.alltoall(x, [2]), step):
        with pytest.raises(NotImplementedError, match="jit_compile=False"):
            jit(call)(tf.ones(2))


def everything(x):
    return [
        hvd.allreduce(tf.transpose(x), prescale_factor=3, compression=hvd.Compression.bf16),
        hvd.allgather(x),
        hvd.allgather(x[0, 0]),
        hvd.broadcast(x, hvd.size() - 1),
        hvd.alltoall(x),
        *hvd.grouped_reducescatter([x[1:], x], op=hvd.Sum),
    ]


def with_gradient(function, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        results = function(x)
        loss = tf.add_n([tf.reduce_sum(tf.sin(y + hvd.rank())) for y in results])
    return [*results, tape.gradient(loss, x)]


@needs_ffi
@pytest.mark.parametrize("way", ["static", "any rows", "tape outside"])
def test_results_and_gradients(way):
    x = own(2 * hvd.size(), 3)
    if way == "tape outside":
        actual = with_gradient(jit(everything), x)
    else:
        signature = [tf.TensorSpec([None, 3])] if way == "any rows" else None
        actual = jit(lambda x: with_gradient(everything, x), input_signature=signature)(x)
    for ours, theirs in zip(actual, with_gradient(everything, x), strict=True):
        assert_allclose(ours, theirs, atol=1e-5)


def in_cond(x):
    return [tf.cond(x[0] > 0, lambda: total(x * x), lambda: x)]


def in_loop(x):
    def step(index, y):
        return index + 1, in_cond(hvd.allreduce(y * x))[0]

    return [tf.while_loop(lambda index, _: index < 2, step, (0, x), maximum_iterations=2)[1]]


@needs_ffi
def test_gradients_through_conds_and_loops():
    expected = [with_gradient(function, own(2)) for function in (in_cond, in_loop)]
    inside = jit(lambda x: [with_gradient(function, x) for function in (in_cond, in_loop)])
    assert_allclose(inside(own(2)), expected, rtol=1e-4)
    # TensorFlow cannot take a compiled loop's gradient from outside.
    assert_allclose(with_gradient(jit(in_cond), own(2)), expected[0], rtol=1e-4)


def two_calls(way, x, weights):
    """The gradient of the sum of the calls' results, weighed. A weight of None leaves one out."""
    first = jit(total)
    second = first if "one function" in way else jit(lambda x: total(x))

    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            results = first(x), second(x * x)
            loss = sum(w * y for w, y in zip(weights, results, strict=True) if w is not None)
        return tape.gradient(loss, x)

    return (jit(gradient) if "nested" in way else gradient)(x)


@needs_ffi
@pytest.mark.parametrize("way", ["nested", "one function, nested", "apart", "one function"])
def test_backwards_in_different_functions_do_not_pair(several_ranks, way):
    x = tf.constant(1.0 + hvd.rank())
    for _ in range(hvd.rank()):  # The ranks' counts of calls differ from here on.
        jit(total)(x)
    hvd.join()
    with pytest.raises(tf.errors.FailedPreconditionError, match="different unnamed collectives"):
        two_calls(way, x, (None, 1) if hvd.rank() else (1, None))
    gradient = two_calls(way, x, (0, 1) if hvd.rank() else (1, 0))
    assert_allclose(gradient, 1 + 2 * x * (hvd.size() - 1))


@needs_ffi
def test_every_dtype():
    values = [tf.cast([1, 0], name) for name in _native.dtypes()]
    totals = jit(lambda values: hvd.grouped_allreduce(values, op=hvd.Sum))(values)
    for ours, value in zip(totals, values, strict=True):
        assert_array_equal(ours, tf.cast([hvd.size(), 0], value.dtype))


@needs_ffi
def test_ranks_that_compile_different_orders_pair_rightly():
    order = range(6) if hvd.rank() % 2 else range(5, -1, -1)
    nested = tf.function(total, autograph=False)
    ways = [
        total,
        nested,
        lambda x: tf.cond(x > 0, lambda: total(x), lambda: x),
        lambda x: tf.while_loop(lambda i, _: i < 2, lambda i, _: (i + 1, total(x)), (0, x))[1],
    ]

    def step(x):
        inputs = {}
        for index in order:
            x = x @ x
            inputs[index] = x[0, 0] * 10**index
        total(tf.constant(float(hvd.rank())))  # Its result is not used.
        results = [ways[index % 4](inputs[index]) for index in range(6)]
        hvd.barrier()
        return [results[index] for index in order]

    assert jit(step)(tf.eye(64)) == [hvd.size() * 10**index for index in order]


@needs_ffi
def test_compiled_and_eager_ranks_pair():
    assert (jit(total) if hvd.rank() else total)(tf.constant(1)) == hvd.size()
    assert jit(lambda: (hvd.rank_op(), hvd.size_op()))() == (hvd.rank(), hvd.size())


@needs_ffi
@pytest.mark.parametrize("wraps", ["tape", "optimizer", "both"])
def test_training(wraps):
    def train(distributed):
        model = Model()
        sgd = tf.keras.optimizers.SGD(0.1, 0.9, global_clipnorm=0.5)
        optimizer = wrapped(sgd, distributed and wraps != "tape")
        tape = hvd.DistributedGradientTape if distributed and wraps != "optimizer" else lambda t: t
        optimizer.build(model.all[:3])
        step = jit(lambda data: (apply(optimizer, model.gradients(data, tape), model.all), 0)[1])
        for number in range(3):
            step(batch(number, distributed))
        return model.all

    assert_like_one_process(train)


@needs_ffi
@pytest.mark.parametrize("compiled", ["tape", "optimizer"])
def test_a_sum_is_never_made_twice(compiled):
    def train(distributed):
        model = Model()
        optimizer = wrapped(tf.keras.optimizers.SGD(0.1), distributed, op=hvd.Sum)
        tape = lambda t: hvd.DistributedGradientTape(t, op=hvd.Sum) if distributed else t  # noqa: E731
        factor = 1 / hvd.size() if distributed else 1
        steps = {
            "tape": lambda data: factor * model.gradients(data, tape)[1],
            "optimizer": lambda g: (apply(optimizer, [g], [model.kernel]), 0)[1],
        }
        steps[compiled] = jit(steps[compiled])
        for number in range(2):
            steps["optimizer"](steps["tape"](batch(number, distributed)))
        return model.all

    assert_like_one_process(train)


@needs_ffi
def test_a_total_through_numpy_is_refused(several_ranks):
    weight = tf.Variable(tf.zeros([2, 2]))
    optimizer = hvd.DistributedOptimizer(tf.keras.optimizers.SGD(1.0), op=hvd.Sum)
    update = jit(lambda g: (apply(optimizer, [g], [weight]), 0)[1])
    flat = np.full(4, hvd.rank(), np.float32)
    update(flat.reshape(2, 2))
    assert_allclose(weight, -sum(range(hvd.size())))
    summed = np.concatenate([total(piece) for piece in np.split(flat, 2)])
    with pytest.raises(ValueError, match="not wrapped"):
        update(summed.reshape(2, 2))


@needs_ffi
@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_clipping_leaves_dense_and_sparse_gradients_reduced(op):
    def train(distributed):
        model = Model()
        optimizer = wrapped(tf.keras.optimizers.SGD(0.1), distributed, op=op)
        tape = lambda t: hvd.DistributedGradientTape(t, op=op) if distributed else t  # noqa: E731
        share = tf.constant(1 / hvd.size() if distributed and op == hvd.Sum else 1.0)

        @jit
        def step(data):
            gradients = model.gradients(data, tape, output_gradients=share)
            apply(optimizer, tf.clip_by_global_norm(gradients, 0.5)[0], model.all)

        for number in range(2):
            step(batch(number, distributed))
        return model.all

    assert_like_one_process(train)


@needs_ffi
def test_metrics_and_batch_normalization():
    mean, layer = tf.keras.metrics.Mean(), hvd.SyncBatchNormalization(momentum=0)
    x = tf.fill([1, 2], float(hvd.rank()))
    layer.build(x.shape)

    def step(x):
        mean.update_state(x)
        layer(x, training=True)
        return hvd.combine_metrics(mean)

    assert_allclose([jit(step)(x), *layer.moving_mean.numpy()], (hvd.size() - 1) / 2)
    assert mean.result() == hvd.rank()


@needs_ffi
def test_drift_is_named(several_ranks):
    model = Model()
    verify = jit(lambda: (hvd.verify_mirrored(model), 0)[1])
    verify()
    model.bias.assign_add([hvd.rank(), 0])
    with pytest.raises(tf.errors.FailedPreconditionError, match=r"apart:\n  'bias:0'\s"):
        verify()


@needs_ffi
def test_disagreements_have_the_engines_message(several_ranks):
    with pytest.raises(tf.errors.FailedPreconditionError, match="Mismatched allreduce 'loss'"):
        jit(lambda x: hvd.allreduce(x, name="loss"))(own(1 + hvd.rank()))
    with pytest.raises(tf.errors.InvalidArgumentError, match="equally many rows"):
        jit(hvd.allgather)(own(10 ** hvd.rank()))
    assert jit(total)(tf.constant(1)) == hvd.size()


@needs_ffi
@pytest.mark.parametrize(
    "call",
    [
        lambda x: hvd.alltoall(x, [1] * hvd.size()),
        lambda _: hvd.join(),
        lambda x: total(x[x > 0.5]),
    ],
)
def test_what_has_no_static_shape_says_what_to_do(call):
    with pytest.raises(NotImplementedError, match="call it between them"):
        jit(call)(own(hvd.size()))


@pytest.fixture
def in_buckets(monkeypatch):
    """Splits the gradients as for a GPU. On the CPU each start waits for its whole operation."""
    monkeypatch.setattr(gradients_module, "overlapping_buckets", xla_handlers.overlapping_buckets)
    monkeypatch.setattr(buckets, "_LEAST_BYTES_ON_GPU", 1)


def gradients_of(loss, variables):
    with tf.GradientTape() as tape:
        value = loss()
    return hvd.DistributedGradientTape(tape, op=hvd.Sum).gradient(value, variables)


@needs_ffi
@pytest.mark.parametrize("wraps", ["tape", "optimizer"])
def test_training_in_buckets(in_buckets, wraps):
    test_training(wraps)


@needs_ffi
def test_all_buckets_start_and_then_end_in_place(in_buckets):
    variables = [tf.Variable(tf.ones([2, 3])) for _ in range(3)]
    loss = lambda x: sum(tf.reduce_sum(v * x * (i + 1)) for i, v in enumerate(variables))  # noqa: E731
    step = jit(lambda x: gradients_of(lambda: loss(x), variables))
    x = tf.fill([2, 3], 1.0 + hvd.rank())
    for index, gradient in enumerate(step(x)):
        assert_array_equal(gradient, (index + 1) * sum(range(hvd.size() + 1)))
    text = step.experimental_get_compiler_ir(x)(stage="optimized_hlo")
    calls = re.findall(r'target="roundel_(\w+)"', text)
    assert calls == ["collective", *["start"] * 3, *["done"] * 3]
    assert not re.search(r"f32\[2,3\]\S* copy\(", text.partition('"roundel_start"')[2])


@needs_ffi
def test_second_derivatives_pass_through_buckets(in_buckets):
    a, b = tf.Variable(2.0), tf.Variable(3.0)

    @jit
    def second():
        with tf.GradientTape() as outer:
            first = gradients_of(lambda: a**3 + b**2, [a, b])
        return outer.gradient(first, [a, b])

    assert_allclose(second(), np.array([12, 2]) * hvd.size())


@needs_ffi
def test_ranks_with_different_numbers_of_buckets_get_an_error(in_buckets, several_ranks):
    variables = [tf.Variable(tf.ones(n)) for n in (99, 99, 99 if hvd.rank() else 1)]
    with pytest.raises(tf.errors.FailedPreconditionError, match="stands for their sizes"):
        jit(lambda: gradients_of(lambda: sum(map(tf.reduce_sum, variables)), variables))()
    assert jit(total)(tf.constant(1)) == hvd.size()
