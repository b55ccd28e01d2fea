"""Tapes and optimizers in custom loops, against one process on the whole batch."""

import functools
import time

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import roundel.tensorflow as hvd
import roundel.tensorflow.keras
from models import Model, apply, assert_like_one_process, batch, bytes_reduced, wrapped

optimizers = tf.keras.optimizers


def plain(tape):
    return tape


def train(step, distributed, steps=4):
    for index in range(steps):
        step(batch(index, distributed))


@pytest.mark.parametrize("reducer", ["tape", "optimizer", "both"])
@pytest.mark.parametrize("sparse_as_dense", [False, True])
def test_either_or_both_may_reduce(compiled, reducer, sparse_as_dense):
    def run(distributed):
        model, optimizer = Model(), optimizers.SGD(0.1, momentum=0.9, weight_decay=0.1)
        options = {"sparse_as_dense": sparse_as_dense, "gradient_predivide_factor": 2.0}
        wrapped(optimizer, distributed and reducer != "tape", **options)
        uses_tape = distributed and reducer != "optimizer"
        wrap = functools.partial(hvd.DistributedGradientTape, **options) if uses_tape else plain

        def step(data):
            gradients = model.gradients(data, wrap)
            assert gradients[-1] is None
            assert isinstance(gradients[0], tf.IndexedSlices) != (uses_tape and sparse_as_dense)
            apply(optimizer, gradients, model.all)

        train(compiled(step), distributed)
        return model.all

    assert_like_one_process(run)


def test_dividing_first_avoids_an_overflow():
    variable = tf.Variable(0.0)
    optimizer = hvd.DistributedOptimizer(optimizers.SGD(1.0), gradient_predivide_factor=4.0)
    optimizer.apply_gradients([(tf.constant(2.0**127), variable)])
    assert_allclose(variable, -(2.0**127), rtol=1e-6)


def test_the_keras_module_passes_its_arguments_on():
    shared, own = tf.Variable(0.0), tf.Variable(0.0)
    optimizer = roundel.tensorflow.keras.DistributedOptimizer(
        optimizers.SGD(1.0),
        op=hvd.Sum,
        backward_passes_per_step=2,
        average_aggregated_gradients=True,
        scale_local_gradients=False,
    )
    optimizer.register_local_var(own)
    for _ in range(2):
        optimizer.apply_gradients([(tf.constant(1.0), variable) for variable in (shared, own)])
    assert (shared, own) == (-hvd.size(), -1)


BETWEEN = {
    "nothing": lambda gradients: gradients,
    "clipping": lambda gradients: tf.clip_by_global_norm(gradients, 0.5)[0],
    "a function": tf.function(lambda gradients: [tf.identity(g) for g in gradients]),
}


@pytest.mark.parametrize("between", BETWEEN)
def test_a_sum_is_taken_once_whatever_comes_between(compiled, between):
    def run(distributed):
        model = Model()
        optimizer = wrapped(optimizers.SGD(0.1), distributed, op=hvd.Sum)
        wrap = functools.partial(hvd.DistributedGradientTape, op=hvd.Sum) if distributed else plain
        share = tf.constant(1 / hvd.size() if distributed else 1.0)

        def step(data):
            gradients = model.gradients(data, wrap, output_gradients=share)
            apply(optimizer, BETWEEN[between](gradients[:3]), model.all[:3])

        train(compiled(step), distributed)
        return model.all

    assert_like_one_process(run)


def test_sparse_rows_may_go_from_one_function_to_another():
    def run(distributed):
        model = Model()
        optimizer = wrapped(optimizers.SGD(0.5, clipnorm=0.05), distributed)
        wrap = hvd.DistributedGradientTape if distributed else plain
        gradients = tf.function(lambda data: model.gradients(data, wrap))
        update = tf.function(lambda gradients: apply(optimizer, gradients, model.all) is None)
        train(lambda data: update(gradients(data)), distributed)
        return model.all

    assert_like_one_process(run)


def test_reduced_gradients_are_not_sent_again(compiled):
    weights = tf.Variable(tf.ones(10_000))
    optimizer = hvd.DistributedOptimizer(optimizers.SGD(1.0))

    @compiled
    def step(wrap):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weights) * (1.0 + hvd.rank())
        optimizer.apply_gradients([(wrap(tape).gradient(loss, weights) / 2, weights)])

    for wrap in (hvd.DistributedGradientTape, plain, hvd.DistributedGradientTape):
        before = bytes_reduced()
        step(wrap)
        assert (bytes_reduced() - before) // 40_000 == 1
    assert_allclose(weights, 1 - 3 * (hvd.size() + 1) / 4)


def test_equal_gradients_are_summed_if_no_tape_did(compiled):
    weight = tf.Variable(0.0)
    optimizer = hvd.DistributedOptimizer(optimizers.SGD(1.0), op=hvd.Sum)
    compiled(lambda: optimizer.apply_gradients([(tf.constant(1.0), weight)]) is None)()
    assert weight == -hvd.size()


def test_one_rank_may_trace_again_after_a_tape():
    weight = tf.Variable(0.0)
    optimizer = hvd.DistributedOptimizer(optimizers.SGD(1.0))
    step = tf.function(lambda x: optimizer.apply_gradients([(tf.reduce_mean(x), weight)]) is None)
    step(tf.ones(2))
    with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
        loss = weight * 1
    tape.gradient(loss, weight)
    step(tf.ones(2 + hvd.rank()))
    assert weight == -2


def test_a_variable_that_is_no_longer_known_to_be_local(compiled):
    weight = tf.Variable(0.0, name="own")
    with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
        loss = weight * 1
    tape.register_local_source(weight)
    tape.gradient(loss, weight)
    optimizer = hvd.DistributedOptimizer(optimizers.SGD(1.0))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?s)register_local_var.*own"):
        compiled(lambda: optimizer.apply_gradients([(tf.constant(1.0), weight)]) is None)()


@pytest.mark.skipif(hasattr(tf.keras, "ops"), reason="Keras 3 has no aggregate_gradients")
def test_aggregate_then_clip_then_apply():
    weight = tf.Variable(0.0)
    optimizer = hvd.DistributedOptimizer(optimizers.SGD(1.0), op=hvd.Sum)
    [(total, _)] = optimizer.aggregate_gradients([(tf.constant(1.0), weight)])
    optimizer.apply_gradients([(total + hvd.rank(), weight)], skip_gradients_aggregation=True)
    assert weight == -hvd.size() - hvd.rank()


def test_a_ragged_source():
    source = tf.ragged.constant([[1.0, 2.0], [3.0]])
    with hvd.DistributedGradientTape(tf.GradientTape(), op=hvd.Sum) as tape:
        tape.watch(source)
        loss = tf.reduce_sum(source)
    assert tape.gradient(loss, source).to_list() == [[hvd.size()] * 2, [hvd.size()]]


def test_wrapping_keeps_the_state_and_the_class():
    def run(distributed):
        model, optimizer = Model(), optimizers.Adam(0.1)
        step = lambda data: apply(optimizer, model.gradients(data), model.all)  # noqa: E731
        train(step, False)
        optimizer = wrapped(optimizer, distributed)
        assert type(optimizer) is optimizers.Adam
        train(step, distributed)
        return [*model.all, optimizer.iterations]

    assert_like_one_process(run)


def test_the_tape_takes_what_tensorflows_does(compiled):
    def run(distributed):
        model = Model()

        def differentiate(data):
            tape = tf.GradientTape(persistent=True, watch_accessed_variables=False)
            with hvd.DistributedGradientTape(tape) if distributed else tape as tape:
                tape.watch(model.all)
                loss = model.loss(*data)
                with tape.stop_recording():
                    loss_too = loss + model.unused
                doubled = 2 * model.bias
            nested = tape.gradient([loss], {"a": model.kernel, "b": (model.unused, [model.bias])})
            assert nested["b"][0] is None
            assert tape.gradient(loss_too, model.unused) is None
            return [
                nested["a"],
                nested["b"][1][0],
                tape.gradient(loss, model.bias, tf.constant(3.0)),
                tape.gradient(loss, model.unused, unconnected_gradients="zero"),
                tape.jacobian(doubled, model.bias, experimental_use_pfor=False),
                len(tape.watched_variables()),
            ]

        return compiled(differentiate)(batch(0, distributed))

    assert_like_one_process(run)


def test_a_second_derivative(compiled):
    x = tf.Variable(2.0)

    def differentiate():
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                y = (1.0 + hvd.rank()) * x**3
            slope = hvd.DistributedGradientTape(inner).gradient(y, x)
        return slope, hvd.DistributedGradientTape(outer).gradient(slope, x)

    assert_allclose(compiled(differentiate)(), [12 * (hvd.size() + 1) / 2] * 2)


def uneven_gradients(model):
    """Rank 0 alone uses the bias and `unused`; the kernel is sparse there, and dense elsewhere."""
    with tf.GradientTape() as tape:
        if hvd.rank() == 0:
            used = [model.bias, tf.gather(model.kernel, [1]), tf.gather(model.table, [2, 2])]
        else:
            used = [model.kernel]
        loss = tf.add_n([tf.reduce_sum(value) for value in used])
    return hvd.DistributedGradientTape(tape, op=hvd.Sum).gradient(loss, model.all)


def test_eager_ranks_may_use_different_variables():
    table, kernel, bias, unused = uneven_gradients(Model())
    assert (table.indices.numpy().tolist(), unused) == ([2, 2], None)
    assert_allclose(tf.convert_to_tensor(kernel)[:, 0], hvd.size() - np.array([1, 0, 1]))
    assert_allclose(bias, 1)


def test_graphs_that_use_different_variables_are_refused(several_ranks):
    heads = [tf.Variable([1.0]), tf.Variable([1.0])]

    @tf.function(autograph=False)
    def gradients(unconnected):
        with tf.GradientTape() as tape:
            loss = heads[min(hvd.rank(), 1)] * 1
        return hvd.DistributedGradientTape(tape, op=hvd.Sum).gradient(
            loss, heads, None, unconnected
        )

    with pytest.raises(tf.errors.FailedPreconditionError, match="unconnected_gradients='zero'"):
        gradients("none")
    assert_allclose(gradients("zero"), [[1], [hvd.size() - 1]])


@pytest.mark.parametrize("where", ["tape", "optimizer"])
def test_local_variables(compiled, where):
    shared, own = tf.Variable(0.0), tf.Module()
    own.weight = tf.Variable(0.0)
    optimizer = hvd.DistributedOptimizer(optimizers.SGD(1.0))
    if where == "optimizer":
        optimizer.register_local_var(own.weight)

    def step():
        with tf.GradientTape() as tape:
            loss = (1.0 + hvd.rank()) * (shared + own.weight)
        if where == "tape":
            tape = hvd.PartialDistributedGradientTape(tape, local_layers=own)
            local, others = tape.get_local_and_global_gradients(loss, [shared, own.weight])
            assert local[0][0] is own.weight
            pairs = [(gradient * 1, variable) for variable, gradient in others + local]
        else:
            pairs = zip(
                tape.gradient(loss, [shared, own.weight]), [shared, own.weight], strict=True
            )
        optimizer.apply_gradients(pairs)

    compiled(step)()
    assert_allclose([shared, own.weight], [-(hvd.size() + 1) / 2, -(1 + hvd.rank()) / hvd.size()])


def test_a_rank_outside_the_set_trains_alone(compiled, several_ranks):
    group = hvd.add_process_set(range(1, hvd.size()))
    weight = tf.Variable(0.0)
    optimizer = hvd.DistributedOptimizer(optimizers.SGD(1.0), op=hvd.Sum, process_set=group)
    compiled(lambda: optimizer.apply_gradients([(tf.constant(1.0 + hvd.rank()), weight)]) is None)()
    hvd.remove_process_set(group)
    assert -weight == (1 if hvd.rank() == 0 else sum(range(2, hvd.size() + 1)))


def test_adasum_adds_up_steps_that_are_orthogonal(compiled):
    weights = tf.Variable(tf.ones(hvd.size()))
    optimizer = hvd.DistributedOptimizer(optimizers.SGD(0.25), op=hvd.Adasum)
    own = tf.one_hot(hvd.rank(), hvd.size())
    compiled(lambda: optimizer.apply_gradients([(own, weights)]) is None)()
    assert_allclose(weights, 0.75)


def test_uneven_data_with_join(compiled):
    weight = tf.Variable(0.0)
    optimizer = hvd.DistributedOptimizer(optimizers.SGD(1.0), op=hvd.Sum)
    step = compiled(lambda: optimizer.apply_gradients([(tf.constant(1.0), weight)]) is None)
    for _ in range(1 + hvd.rank()):
        step()
    hvd.mirror([weight], optimizer, root_rank=hvd.join())
    assert -weight == sum(range(1, hvd.size() + 1))


@pytest.mark.skipif(
    tf.config.threading.get_inter_op_parallelism_threads() == 1, reason="it holds up one thread"
)
def test_gradients_fuse_and_leave_while_backward_runs():
    layers = [tf.Variable(tf.ones(100)) for _ in range(100)]
    seen = []

    def wait_for_traffic(gradient):
        deadline = time.monotonic() + 20
        while bytes_reduced() == before["bytes"] and time.monotonic() < deadline:
            time.sleep(0.001)
        seen.append(bytes_reduced() - before["bytes"])
        return gradient

    @tf.custom_gradient
    def watched(x):
        return x, lambda dy: tf.numpy_function(wait_for_traffic, [dy], dy.dtype, stateful=False)

    @tf.function(autograph=False)
    def step():
        with tf.GradientTape() as tape:
            x = watched(layers[0] * 1)
            for layer in layers[1:]:
                x *= layer
        return hvd.DistributedGradientTape(tape).gradient(x, layers)

    before = hvd.stats()["collectives"]["allreduce"]
    step()
    after = hvd.stats()["collectives"]["allreduce"]
    assert 0 < seen[0] < after["bytes"] - before["bytes"]
    assert after["batches"] - before["batches"] <= 16


def late_on(rank, tensor):
    def wait(value):
        time.sleep(0.1 * (hvd.rank() == rank))
        return value

    late = tf.numpy_function(wait, [tensor], tensor.dtype, stateful=False)
    return tf.ensure_shape(late, tensor.shape)


@pytest.mark.parametrize("inside", ["window", "function", "cond", "loop"])
def test_two_optimizers_in_one_step_keep_their_gradients_apart(inside):
    variables = [tf.Variable(0.0), tf.Variable(0.0)]
    passes = 2 if inside == "window" else 1
    pairs = [
        (v, wrapped(optimizers.SGD(1.0), True, backward_passes_per_step=passes)) for v in variables
    ]
    for variable, optimizer in pairs:
        optimizer.build([variable])

    def update(variable, optimizer, gradient):
        def run(gradient=gradient):
            optimizer.apply_gradients([(gradient, variable)])
            return 1

        {
            "window": run,
            "function": lambda: tf.function(run, autograph=False)(gradient),
            "cond": lambda: tf.cond(gradient > 0, run, lambda: 0),
            "loop": lambda: tf.while_loop(lambda i: i < 1, lambda i: [i + run()], [0]),
        }[inside]()

    @tf.function(autograph=False)
    def step(gradients):
        for index, pair in enumerate(pairs):
            update(*pair, late_on(index, gradients[index]))

    for _ in range(2):
        step(tf.constant([1.0, 100.0]))
    assert [variable.numpy() for variable in variables] == [-2, -200]


@pytest.mark.parametrize("failure", ["data in a cond", "check_numerics"])
def test_a_session_goes_on_after_a_step_that_failed_on_all_ranks(failure):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        values = [1.0, np.nan] if failure == "check_numerics" else [1.0]
        data = v1.data.make_initializable_iterator(tf.data.Dataset.from_tensor_slices(values))
        x = tf.cond(v1.placeholder_with_default(True, []), data.get_next, lambda: 0.0)
        x = tf.debugging.check_numerics(x, "x") if failure == "check_numerics" else x
        weight, bias = tf.Variable(0.0), tf.Variable(0.0)
        step = wrapped(v1.train.GradientDescentOptimizer(1.0), True).minimize(weight * x + bias)
        session.run(v1.global_variables_initializer())
        for _ in range(3):
            session.run(data.initializer)
            session.run(step)
            time.sleep(0.05 * hvd.rank())
            with pytest.raises((tf.errors.OutOfRangeError, tf.errors.InvalidArgumentError)):
                session.run(step)
        assert session.run([weight, bias]) == [-3, -3]


def test_a_session_that_fetches_one_gradient_leaves_no_other_in_flight():
    @tf.custom_gradient
    def slow(x):
        return x, lambda dy: late_on(1, dy)

    config = tf.compat.v1.ConfigProto(inter_op_parallelism_threads=2, use_per_session_threads=True)
    with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
        fetched, other = tf.Variable(1.0), tf.Variable(1.0)
        optimizer = hvd.DistributedOptimizer(tf.compat.v1.train.GradientDescentOptimizer(1.0))
        pairs = optimizer.compute_gradients(3 * fetched + slow(other * 1), [fetched, other])
        session.run(tf.compat.v1.global_variables_initializer())
        assert [session.run(pairs[0][0]) for _ in range(3)] == [3, 3, 3]


def test_sync_batch_normalization(compiled):
    rows = np.random.default_rng(0).normal(1000, 2, size=(7, 3, 2)).astype(np.float32)

    def run(distributed):
        kind = hvd.SyncBatchNormalization if distributed else tf.keras.layers.BatchNormalization
        layer = kind(momentum=0.5, dtype="float64")
        own = np.array_split(np.arange(7), hvd.size())[hvd.rank()] if distributed else np.arange(7)

        def step(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                loss = tf.reduce_sum(tf.sin(layer(x, training=True)))
            return tape.gradient(loss, x)

        layer.build(rows.shape)
        gradient = compiled(step)(tf.constant(rows[own], tf.float64))
        return [hvd.allgather(gradient) if distributed else gradient, *layer.weights]

    assert_like_one_process(run)


def test_mirror_and_verify(compiled):
    model, optimizer = Model(seed=hvd.rank()), optimizers.Adam(0.1 + hvd.rank())
    root = hvd.size() - 1
    if hvd.rank() == root:
        optimizer.apply_gradients((tf.ones_like(v), v) for v in model.trainable_variables)
    hvd.mirror(model, optimizer, root)
    compiled(lambda: hvd.verify_mirrored(model) is None)()
    assert optimizer.iterations.numpy() == 1
    assert_allclose(optimizer.learning_rate.numpy(), 0.1 + root)
    assert_allclose(model.bias, Model(seed=root).bias - 0.1 - root, atol=1e-4)
    if hvd.size() > 1:
        model.kernel.assign_add(tf.ones((3, 2)) * (hvd.rank() == 1))
        with pytest.raises(tf.errors.OpError, match=r"(?s)drifted.*kernel.*ranks? \[?1") as error:
            compiled(lambda: hvd.verify_mirrored(model) is None)()
        assert "bias" not in error.value.message.split("drifted")[-1]


def test_mirror_takes_what_a_resumed_script_has_loaded(tmp_path):
    own = 1 + hvd.rank()
    model, optimizer = Model(own), optimizers.Adam()
    schedule = optimizers.schedules.ExponentialDecay(0.5 * own, 10, 0.5)
    epoch, progress = tf.Variable(own), {"best": own}
    checkpoint = tf.train.Checkpoint(step=tf.Variable(own), teacher=Model(own), optimizer=optimizer)
    if hvd.rank() == 0:
        apply(optimizer, [tf.zeros(2)], [model.bias])
        checkpoint.restore(checkpoint.save(tmp_path / "saved"))
    hvd.mirror(
        model, optimizer, schedule=schedule, epoch=epoch, progress=progress, checkpoint=checkpoint
    )
    assert (epoch, checkpoint.step, progress, schedule(10)) == (1, 1, {"best": 1}, 0.25)
    assert_allclose([model.bias, checkpoint.teacher.bias], [Model(1).bias] * 2)
    assert (optimizer.iterations.numpy(), checkpoint.save_counter) == (1, 1)


def test_bad_arguments():
    with pytest.raises(ValueError, match="must be a Keras or TensorFlow optimizer"):
        hvd.DistributedOptimizer("adam")
    with pytest.raises(ValueError, match="already"):
        hvd.DistributedOptimizer(hvd.DistributedOptimizer(optimizers.SGD()))
    with pytest.raises(ValueError, match="needs op=Average"):
        hvd.DistributedGradientTape(tf.GradientTape(), op=hvd.Sum, gradient_predivide_factor=2)
    with pytest.raises(ValueError, match="a model, a module or variables"):
        hvd.mirror([tf.ones(1)])
    with pytest.raises(RuntimeError, match="use mirror"):
        hvd.broadcast_global_variables(0)
