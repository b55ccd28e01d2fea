"""An optimizer reduces what no tape or allreduce has, and nothing else."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import roundel.tensorflow as hvd
from jobs import in_matrix
from models import Model, apply, assert_like_one_process, batch, bytes_reduced, wrapped
from roundel.tensorflow._graph.origins import summing_optimizers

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
@pytest.mark.parametrize(
    "layout", ["eager", "two functions", *map(in_matrix, ["one function", "nested"])]
)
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


def test_local_gradients_may_be_added_up_in_a_variable_beside_metrics(compiled):
    weight, held = tf.Variable(tf.zeros(2)), tf.Variable(tf.zeros(2))
    optimizer = hvd.DistributedOptimizer(SGD(1.0), op=hvd.Sum)

    @compiled
    def accumulate():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weight)
        held.assign_add(tape.gradient(loss, weight))

    @compiled
    def update():
        optimizer.apply_gradients([(held, weight)])
        held.assign(tf.zeros(2))

    for _ in range(2):
        accumulate()
        accumulate()
        hvd.allreduce(tf.ones(2))
        update()
    assert_allclose(weight, -4 * hvd.size())


def test_sums_may_be_added_up_by_the_optimizer(compiled):
    loop = Summing(compiled, backward_passes_per_step=2)
    for _ in range(2):
        loop.update(loop.taped())
    assert_allclose(loop.weight, -2 * loop.total)


def test_a_sum_and_a_local_gradient_in_one_step_are_an_error(several_ranks):
    loop = Summing(lambda function: function, backward_passes_per_step=2)
    loop.update(loop.taped())
    with pytest.raises(ValueError, match="a mix of summed and local"):
        loop.update(loop.equal_everywhere())


COMPARED = {
    "finite": (lambda g: tf.where(tf.math.is_finite(g), g, 0), lambda total: total),
    "capped": (lambda g: tf.where(g > 0.5, 0.5, g), lambda _: 0.5),
    "sign": (lambda g: tf.where(g > 0, 2.0, -2.0), lambda _: 2),
    "rounded": (lambda g: tf.cast(tf.cast(g / 2, tf.int32), g.dtype), lambda total: total // 2),
}


@pytest.mark.parametrize("case", COMPARED)
@pytest.mark.parametrize("place", ["eager", "own function", "one function"])
def test_a_total_stays_reduced_through_comparisons_and_integers(compiled, case, place):
    loop, (change, expected) = Summing(compiled), COMPARED[case]
    change = tf.function(change, autograph=False) if place == "own function" else change
    step = lambda: loop.update(change(loop.taped()))  # noqa: E731
    (tf.function(step, autograph=False) if place == "one function" else step)()
    assert_allclose(loop.weight, -expected(loop.total))


def test_a_mask_or_a_count_from_all_ranks_leaves_a_gradient_local(compiled):
    loop = Summing(compiled)

    def step():
        mask, counts = tf.cast(loop.taped() > 0, tf.float32), hvd.allreduce([1, 2], op=hvd.Sum)
        loop.update(loop.equal_everywhere() * mask / tf.cast(counts, tf.float32))

    compiled(step)()
    assert_allclose(loop.weight, [-1, -0.5], rtol=1e-6)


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


def summed(tensor):
    return hvd.allreduce(tensor, op=hvd.Sum).numpy()


def flat(arrays):
    return np.concatenate([np.ravel(array) for array in arrays])


class ThroughNumPy:
    """Each element's own gradient is 1 + rank. The update takes them as one array."""

    def __init__(self, compiled, shapes=((2, 3), (2,), ())):
        self.weights = weights = [tf.Variable(tf.zeros(shape), name="weight") for shape in shapes]
        optimizer = hvd.DistributedOptimizer(SGD(1.0), op=hvd.Sum)
        self._apply = compiled(lambda gradients: apply(optimizer, gradients, weights) is None)

    def own(self, wrap=lambda tape: tape, sources=None):
        sources = sources or self.weights
        with tf.GradientTape() as tape:
            loss = sum(map(tf.reduce_sum, sources)) * (1.0 + hvd.rank())
        return wrap(tape).gradient(loss, sources)

    def update(self, array):
        parts = np.split(array, np.cumsum([tf.size(weight) for weight in self.weights])[:-1])
        self._apply([tf.reshape(p, w.shape) for p, w in zip(parts, self.weights, strict=True)])


def joined(gradients):
    return tf.concat([tf.reshape(gradient, [-1]) for gradient in gradients], 0)


TOTALS = {
    "each": lambda loop: flat(map(summed, loop.own())),
    "each from NumPy": lambda loop: flat(summed(flat([g])) for g in loop.own()),
    "joined": lambda loop: summed(joined(loop.own())),
    "joined, and changed on each rank": lambda loop: summed(joined(loop.own())) + hvd.rank(),
    "from NumPy, and changed on each rank": lambda loop: summed(flat(loop.own())) + hvd.rank(),
    "a small one, changed on each rank": lambda loop: flat(
        [loop.own()[0], summed(flat([loop.own()[1]])) + hvd.rank(), loop.own()[2]]
    ),
    "joined with the loss": lambda loop: summed(flat([*loop.own(), np.float32(1)]))[:-1],
    "in pieces": lambda loop: flat(map(summed, np.split(flat(loop.own()), 3))),
    "in odd pieces, and changed on each rank": lambda loop: (
        flat(map(summed, np.split(flat(loop.own()), [4, 8]))) + hvd.rank()
    ),
    "as integers": lambda loop: summed(flat(loop.own()).astype(int)).astype(np.float32),
    "scattered": lambda loop: hvd.allgather(hvd.reducescatter(flat(loop.own()))).numpy(),
    "gathered as objects": lambda loop: sum(hvd.allgather_object(flat(loop.own()))),
    "of a flat copy": lambda loop: flat(
        loop.own(lambda t: hvd.DistributedGradientTape(t, op=hvd.Sum), [tf.Variable(tf.zeros(9))])
    ),
}


@pytest.mark.parametrize("case", TOTALS)
def test_a_total_through_numpy_is_an_error(compiled, several_ranks, case):
    loop = ThroughNumPy(compiled)
    loop.update(np.zeros(9, np.float32))
    with pytest.raises(ValueError, match=r"cannot.*not wrapped"):
        loop.update(TOTALS[case](loop))
    assert_allclose(flat(loop.weights), 0)


def test_so_are_scalars_from_a_function_that_is_older_than_the_optimizer(compiled, several_ranks):
    total = tf.function(lambda x: hvd.allreduce(x, op=hvd.Sum), autograph=False)
    total(tf.zeros([]))
    loop = ThroughNumPy(compiled, [(), (1,)])
    with pytest.raises(ValueError, match=r"cannot.*not wrapped"):
        loop.update(flat(total(tf.constant(own)) for own in flat(loop.own())))


@pytest.mark.parametrize("metrics", [(), (3,), (5,)])
def test_local_gradients_through_numpy_are_summed_beside_metrics(compiled, metrics):
    loop, size = ThroughNumPy(compiled), hvd.size()
    for steps in (1, 2 if hvd.rank() == 0 else 0):
        for _ in range(steps):
            hvd.allreduce(tf.ones(metrics))
            # A gradient that is zero, and a single number that is the same everywhere.
            loop.update(flat([loop.own()[0], np.zeros(2, np.float32), np.float32(1)]))
    hvd.join()
    assert_allclose(flat(loop.weights), [-size * (size + 1) / 2 - 2] * 6 + [0, 0, -size - 2])


def test_only_some_ranks_may_go_through_numpy_or_trace_again(compiled):
    loop, total = Summing(compiled), hvd.size() * (hvd.size() + 1) / 2
    kept = tf.Variable([1.0 + hvd.rank()] * 2)
    steps = [compiled(lambda: loop.update(kept)) for _ in range(2)]
    steps[0]()
    hvd.allreduce(1.0)
    kept.assign(kept * 2)
    steps[min(hvd.rank(), 1)]()
    own = loop.equal_everywhere()
    loop.update(tf.constant(own.numpy()) if hvd.rank() else own)
    assert_allclose(loop.weight, -3 * total - hvd.size())


def test_equal_gradients_through_numpy_are_summed_beside_a_loss(compiled):
    loop = ThroughNumPy(compiled)
    hvd.allreduce(1.0)
    loop.update(np.ones(9, np.float32))
    assert_allclose(flat(loop.weights), -hvd.size())


def test_a_metric_of_each_step_never_adds_up(compiled):
    weight = tf.Variable(tf.zeros(3))
    optimizer = hvd.DistributedOptimizer(SGD(1.0), op=hvd.Sum)

    def step(gradient):
        hvd.allreduce(tf.constant([0.5, 8.0]))
        apply(optimizer, [gradient], [weight])

    for traced in [compiled(step), compiled(lambda gradient: step(gradient))] * 2:
        traced(tf.ones(3))
    assert_allclose(weight, -4 * hvd.size())


def test_a_step_ends_the_doubt_only_for_its_own_variables(compiled, several_ranks):
    weights = [tf.Variable(tf.zeros(3)) for _ in range(2)]
    optimizer = hvd.DistributedOptimizer(SGD(1.0), op=hvd.Sum)
    optimizer.build(weights)
    first, second = (compiled(lambda g, w=w: apply(optimizer, [g], [w]) is None) for w in weights)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(weights[0])
    own = tape.gradient(loss, weights[0])
    totals = hvd.grouped_allreduce([own] * 2, op=hvd.Sum)
    first(own)
    first(tf.ones(3))
    with pytest.raises(ValueError, match=r"cannot.*not wrapped"):
        second(tf.constant(totals[1].numpy()))
    assert_allclose(weights, [[-2 * hvd.size()] * 3, [0] * 3])


def test_a_total_that_comes_again_through_numpy_is_an_error(compiled, several_ranks):
    loop = Summing(compiled)
    loop.update(total := loop.taped())
    for _ in range(2):
        with pytest.raises(ValueError, match=r"cannot.*not wrapped"):
            loop.update(tf.constant(total.numpy()))
        hvd.allreduce(1.0)
    assert_allclose(loop.weight, -loop.total)


def stepping(compiled, change, shape=(2,)):
    """Returns weights of 1, and a step that changes their own gradient of 1, given an array."""
    optimizer = hvd.DistributedOptimizer(SGD(1.0), op=hvd.Sum)
    weight, held = tf.Variable(tf.zeros(shape)), tf.Variable(tf.zeros(shape))
    weight.assign(np.ones(shape, np.float32))

    @compiled
    def step(array):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weight)
        apply(optimizer, [change(tape.gradient(loss, weight), array, weight, held)], [weight])

    return weight, lambda: step(tf.constant(summed(np.ones(shape, np.float32))))


ADDED = {
    "as it is": lambda g, total, *_: g + total,
    "scaled": lambda g, total, *_: tf.add_n([g, total / 2]) * 2,
    "in a variable": lambda g, total, _, held: (held.assign(total), g - held)[1],
    "by Python": lambda g, total, *_: g + tf.numpy_function(np.copy, [total], tf.float32),
}


@pytest.mark.parametrize("case", ADDED)
@pytest.mark.parametrize("shape", [(2,), ()])
def test_a_total_added_through_numpy_is_an_error(compiled, several_ranks, case, shape):
    weight, step = stepping(compiled, ADDED[case], shape)
    with pytest.raises(ValueError, match=r"cannot.*not wrapped"):
        step()
    assert_allclose(weight, 1)


HARMLESS = {
    "weight decay": (lambda g, _, weight, __: g + 0.5 * weight, 1.5),
    "noise": (lambda g, *_: g + tf.random.normal([2], 1.0, 0.0), 2),
    "a loop": (lambda g, *_: tf.while_loop(lambda s: s[0] < 2, lambda s: [s + g], [g])[0], 2),
    "a mask": (lambda g, *_: g * np.full(2, 3, np.float32), 3),
    "zeros": (lambda g, *_: g + np.zeros(2, np.float32) + tf.zeros(2), 1),
}


@pytest.mark.parametrize("case", HARMLESS)
def test_other_terms_leave_a_gradient_local_beside_a_total(compiled, case):
    change, gradient = HARMLESS[case]
    weight, step = stepping(compiled, change)
    step()
    assert_allclose(weight, 1 - gradient * hvd.size())


def test_a_term_from_before_any_total_and_scaled_zeros_raise_no_doubt(compiled):
    summing_optimizers.clear()  # Those of earlier tests have heard of totals.
    anchor, zeros = tf.constant([1.0, 1.0]), np.zeros(2, np.float32)
    weight, optimizer = tf.Variable([0.0, 0.0]), hvd.DistributedOptimizer(SGD(1.0), op=hvd.Sum)

    @compiled
    def step(momentum):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weight)
        apply(optimizer, [tape.gradient(loss, weight) + anchor + 0.9 * momentum], [weight])

    for _ in range(2):
        step(tf.constant(zeros))
        hvd.allreduce(tf.ones(20))
    assert_allclose(weight, -4 * hvd.size())


def test_a_variable_is_a_harmless_term_in_every_step(compiled):
    weight, step = stepping(compiled, lambda g, _, weight, __: g + tf.ones([]) * weight)
    for _ in range(4):
        weight.assign(tf.ones(2))
        step()
    assert_allclose(weight, 1 - 2 * hvd.size())


def test_literals_beside_a_single_number_raise_no_doubt(compiled):
    weights = [tf.Variable(tf.zeros(shape)) for shape in ([2], [1], [])]
    optimizer = hvd.DistributedOptimizer(SGD(1.0), op=hvd.Sum)

    @compiled
    def step():
        with tf.GradientTape() as tape:
            loss = sum(map(tf.reduce_sum, weights))
        gradients = tape.gradient(loss, weights)
        apply(optimizer, [tf.clip_by_norm(g, 9.0) + 0.5 for g in gradients], weights)

    hvd.allreduce(tf.ones(20))
    tf.Variable(1.0, dtype=tf.bfloat16)  # NumPy cannot convert such a tensor by itself.
    step()
    assert_allclose(flat(weights), -1.5 * hvd.size(), 1e-6)


def test_a_total_through_numpy_is_an_error_in_any_pass(compiled, several_ranks):
    loop = Summing(compiled, backward_passes_per_step=2)
    with pytest.raises(ValueError, match=r"cannot.*not wrapped"):
        loop.update(tf.constant(summed(np.ones(2, np.float32))))


@pytest.mark.parametrize("pieces", [[], [4, 7]])
@pytest.mark.parametrize("place", ["placeholder", "gradient"])
def test_a_session_may_be_fed_local_gradients_and_no_totals(several_ranks, place, pieces):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        weight, fed = tf.Variable(tf.zeros([3, 3])), tf.compat.v1.placeholder(tf.float32, [3, 3])
        fed = tf.gradients(weight * fed, weight)[0] if place == "gradient" else fed
        optimizer = tf.compat.v1.train.GradientDescentOptimizer(1.0)
        step = hvd.DistributedOptimizer(optimizer, op=hvd.Sum).apply_gradients([(fed, weight)])
        own = np.full(9, hvd.rank(), np.float32)
        totals = [hvd.allreduce(part, op=hvd.Sum) for part in np.split(own, pieces)]
        metrics = hvd.allreduce([0.5, 8.0])
        session.run(weight.initializer)
        for _ in range(6):
            session.run([step, metrics], {fed: own.reshape(3, 3)})
        with pytest.raises(ValueError, match=r"cannot.*not wrapped"):
            session.run(step, {fed: (flat(session.run(totals)) + own).reshape(3, 3)})
        assert_allclose(session.run(weight), -6 * sum(range(hvd.size())))


def test_nor_a_sparse_total(several_ranks):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        table, fed = tf.Variable(tf.zeros([3, 3])), tf.compat.v1.placeholder(tf.float32, [1, 3])
        optimizer = tf.compat.v1.train.GradientDescentOptimizer(1.0)
        hvd.DistributedOptimizer(optimizer, op=hvd.Sum)
        step = apply(optimizer, [tf.IndexedSlices(fed, tf.constant([0]))], [table])
        total = hvd.allreduce(tf.IndexedSlices(tf.ones([1, 3]), tf.constant([0])), op=hvd.Sum)
        with pytest.raises(ValueError, match=r"cannot.*not wrapped"):
            session.run(step, {fed: session.run(total).values.sum(0, keepdims=True)})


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
