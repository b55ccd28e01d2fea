"""What fails under MirroredStrategy, against one process on the whole batch."""

import collections
import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import roundel.tensorflow as hvd
import roundel.tensorflow.sparse as sok
from models import Model, apply, assert_like_one_process, batch, wrapped

keras, v1 = tf.keras, tf.compat.v1


@pytest.mark.parametrize("reducer", ["optimizer", "both"])
def test_gradients_accumulated_in_the_users_own_variables(compiled, reducer):
    def run(distributed):
        model = Model()
        optimizer = wrapped(keras.optimizers.Adam(0.1), distributed)
        wrap = hvd.DistributedGradientTape if distributed and reducer == "both" else lambda t: t
        totals = [
            tf.Variable(
                tf.zeros_like(variable),
                trainable=False,
                synchronization=tf.VariableSynchronization.ON_READ,
                aggregation=tf.VariableAggregation.SUM,
            )
            for variable in model.all[:3]
        ]

        @compiled
        def accumulate(data):
            for total, gradient in zip(totals, model.gradients(data, wrap), strict=False):
                total.assign_add(tf.convert_to_tensor(gradient))

        @compiled
        def update():
            optimizer.apply_gradients(zip(totals, model.all, strict=False))
            for total in totals:
                total.assign(tf.zeros_like(total))

        for index in range(6):
            accumulate(batch(index, distributed))
            if index % 3 == 2:
                update()
        return model.all

    assert_like_one_process(run)


@pytest.mark.parametrize("average", [False, True])
def test_backward_passes_per_step_communicates_once_a_window(compiled, average):
    model, reference = Model(), Model()
    optimizer = hvd.DistributedOptimizer(
        keras.optimizers.SGD(0.1, momentum=0.9, weight_decay=0.1),
        backward_passes_per_step=3,
        average_aggregated_gradients=average,
    )
    step = compiled(lambda data: apply(optimizer, model.gradients(data), model.all) is None)
    stock = keras.optimizers.SGD(0.1, momentum=0.9, weight_decay=0.1)
    for first in (0, 3):
        for index in range(first, first + 3):
            before = hvd.stats()["operations"]
            step(batch(index, True))
            assert (hvd.stats()["operations"] > before) == (index == first + 2)
        passes = [reference.gradients(batch(i, False))[:3] for i in range(first, first + 3)]
        sums = [tf.add_n(list(map(tf.convert_to_tensor, g))) for g in zip(*passes, strict=True)]
        apply(stock, [total / (3 if average else 1) for total in sums], reference.all[:3])
    assert optimizer.iterations.numpy() == 6
    assert_like_one_process(lambda distributed: (model if distributed else reference).all)


def test_a_window_keeps_a_gradient_that_only_its_first_pass_had():
    first, second = tf.Variable(0.0), tf.Variable(0.0)
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), backward_passes_per_step=2)
    optimizer.apply_gradients([(tf.constant(1.0), first), (None, second)])
    optimizer.apply_gradients([(None, first), (tf.constant(2.0), second)])
    assert (first, second) == (-1, -2)


def test_variables_may_not_change_within_a_window(compiled):
    variables = [tf.Variable(0.0), tf.Variable(0.0)]
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), backward_passes_per_step=2)
    step = compiled(
        lambda count: apply(optimizer, [tf.ones([])] * count, variables[:count]) is None
    )
    for count in (2, 2, 1, 1, 2):
        step(count)
    with pytest.raises(tf.errors.InvalidArgumentError, match="variables have changed"):
        step(1)


@pytest.mark.parametrize("evaluators", ["all", "rank 0"])
def test_evaluation_between_training_steps(compiled, evaluators):
    random = np.random.default_rng(0)
    labels, ids = random.integers(2, size=41), random.integers(7, size=41)

    def run(distributed):
        model = Model()
        optimizer = wrapped(keras.optimizers.SGD(0.5), distributed)
        metrics = {"auc": keras.metrics.AUC(), "accuracy": keras.metrics.BinaryAccuracy()}
        edges = [0, 41, 41, 41] if evaluators == "rank 0" else [0, 5, 30, 41]
        edges[hvd.size()] = 41
        own = slice(*edges[hvd.rank() : hvd.rank() + 2]) if distributed else slice(41)
        train = compiled(lambda data: apply(optimizer, model.gradients(data), model.all) is None)

        @compiled
        def evaluate():
            scores = tf.sigmoid(tf.gather(model.table, ids[own]) @ model.kernel)[:, :1]
            for metric in metrics.values():
                metric.update_state(labels[own, None], scores)

        combined = compiled(lambda: hvd.combine_metrics(metrics))
        results = []
        for index in range(3):
            train(batch(index, distributed))
            if len(labels[own]):
                evaluate()
            now = combined() if distributed else {n: m.result() for n, m in metrics.items()}
            results += [now["auc"], now["accuracy"]]
        return results

    assert_like_one_process(run)


class MovingAverage:
    """An optimizer in the manner of TensorFlow Addons'."""

    def __init__(self, inner, variables):
        self.inner = inner
        self.averages = [tf.Variable(variable) for variable in variables]

    @tf.function(autograph=False)
    def apply_gradients(self, gradients, variables):
        apply(self.inner, gradients, variables)
        for average, variable in zip(self.averages, variables, strict=True):
            average.assign(0.75 * average + 0.25 * variable)


@pytest.mark.parametrize("inside", ["function", "cond", "while_loop"])
def test_a_moving_average_inside_control_flow(inside):
    def run(distributed):
        model = Model()
        inner = keras.optimizers.Adam(0.1, use_ema=True, ema_overwrite_frequency=2)
        optimizer = MovingAverage(wrapped(inner, distributed), model.all)

        def update(data):
            optimizer.apply_gradients(model.gradients(data), model.all)
            return 1

        @tf.function(autograph=False)
        def step(index, data):
            if inside == "cond":
                return tf.cond(index != 1, lambda: update(data), lambda: 0)
            if inside == "while_loop":
                return tf.while_loop(lambda i: i < 2, lambda i: [i + update(data)], [0])
            return update(data)

        for index in range(4):
            step(tf.constant(index), batch(index, distributed))
        return [*model.all, *optimizer.averages]

    assert_like_one_process(run)


Pair = collections.namedtuple("Pair", ["kernel", "rest"])


@pytest.mark.parametrize("passes", [1, 2])
def test_variables_are_fetched_from_a_session(passes):
    def run(distributed):
        with tf.Graph().as_default():
            model = Model(seed=hvd.rank() if distributed else 0)
            optimizer = wrapped(
                v1.train.MomentumOptimizer(0.1, 0.9),
                distributed,
                backward_passes_per_step=passes,
                average_aggregated_gradients=True,
            )
            counter = v1.train.get_or_create_global_step()
            step = optimizer.minimize(model.loss(*batch(0, distributed)), counter)
            hooks = [hvd.BroadcastGlobalVariablesHook(0)] if distributed else []
            check = hvd.verify_mirrored(model) if distributed else tf.no_op()
            with v1.train.MonitoredSession(hooks=hooks) as session:
                for _ in range(3 * (passes if distributed else 1)):
                    session.run(step)
                fetched = session.run(
                    [Pair(model.kernel, {"a": (model.table, [model.bias])}), check]
                )
                assert session.run(counter) == 3 * (passes if distributed else 1)
        return [fetched[0].kernel, fetched[0].rest["a"][0], fetched[0].rest["a"][1][0]]

    assert_like_one_process(run)


@pytest.mark.parametrize("passes", [1, 2])
def test_a_v1_optimizer_reduces_before_the_program_clips(passes):
    def run(distributed):
        with tf.Graph().as_default(), v1.Session() as session:
            model = Model()
            options = {"backward_passes_per_step": passes, "average_aggregated_gradients": True}
            optimizer = wrapped(v1.train.AdagradOptimizer(0.1), distributed, op=hvd.Sum, **options)
            loss = model.loss(*batch(0, distributed)) / (hvd.size() if distributed else 1)
            gradients = [gradient for gradient, _ in optimizer.compute_gradients(loss, model.all)]
            gradients = [g if g is None else tf.convert_to_tensor(g) for g in gradients]
            step = apply(optimizer, tf.clip_by_global_norm(gradients, 0.1)[0], model.all)
            session.run(v1.global_variables_initializer())
            for _ in range(2 * (passes if distributed else 1)):
                session.run(step)
            return session.run(model.all)

    assert_like_one_process(run)


@pytest.mark.skipif(hasattr(keras, "ops"), reason="Keras 3 has no legacy optimizers")
def test_a_legacy_optimizers_get_gradients():
    with tf.Graph().as_default(), v1.Session() as session:
        weight = tf.Variable(1.0)
        optimizer = hvd.DistributedOptimizer(keras.optimizers.legacy.SGD(1.0), op=hvd.Sum)
        [gradient] = optimizer.get_gradients(weight * hvd.rank(), [weight])
        step = optimizer.apply_gradients([(gradient, weight)])
        session.run(v1.global_variables_initializer())
        assert session.run([gradient, step])[0] == sum(range(hvd.size()))
        assert session.run(weight) == 1 - sum(range(hvd.size()))


def test_epochs_that_end_when_the_data_runs_out():
    with tf.Graph().as_default(), v1.Session() as session:
        data = v1.data.make_initializable_iterator(tf.data.Dataset.from_tensors(1.0 + hvd.rank()))
        weight, needs_no_data = tf.Variable(0.0), tf.Variable(0.0)
        optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(1.0), op=hvd.Sum)
        step = optimizer.minimize(weight * data.get_next() + needs_no_data)
        session.run(v1.global_variables_initializer())
        for _ in range(50):
            session.run(data.initializer)
            session.run(step)
            with pytest.raises(tf.errors.OutOfRangeError):
                session.run(step)
        assert session.run([weight, needs_no_data]) == [
            -25 * hvd.size() * (hvd.size() + 1),
            -50 * hvd.size(),
        ]


def test_metrics_in_a_session():
    class Total:
        name = "total"

        def __init__(self):
            self.variables = [tf.Variable(1.0 + hvd.rank())]

        def update_state(self):
            pass

        def result(self):
            return 2 * self.variables[0]

    with tf.Graph().as_default(), v1.Session() as session:
        metric = Total()
        session.run(v1.global_variables_initializer())
        assert session.run(hvd.combine_metrics(metric)) == hvd.size() * (hvd.size() + 1)
        assert session.run(metric.variables) == [1 + hvd.rank()]


@pytest.mark.parametrize("calls", ["one", "one for each group"])
def test_a_sharded_table_beside_a_dense_layer(calls):
    start = np.random.default_rng(0).normal(size=(32, 4)).astype(np.float32)

    class Demo(keras.Model):
        def __init__(self, distributed):
            super().__init__()
            self.table = (sok.Variable if distributed else getattr(keras, "Variable", tf.Variable))(
                start
            )
            self.look_up = sok.all2all_dense_embedding if distributed else tf.gather
            self.dense = keras.layers.Dense(2, kernel_initializer="ones")

        def call(self, ids):
            return self.dense(self.look_up(self.table, ids))

    def run(distributed):
        model, optimizer = Demo(distributed), keras.optimizers.SGD(0.1)
        model(batch(0, distributed)[0])
        optimizer.build(model.trainable_variables)

        @tf.function(autograph=False)
        def step(ids, targets):
            tables, others = sok.filter_variables(model.trainable_variables)
            assert (len(tables), len(others)) == ((1, 2) if distributed else (0, 3))
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(ids * 6) - targets))
            tape = hvd.DistributedGradientTape(tape) if distributed else tape
            groups = [tables + others] if calls == "one" or not tables else [tables, others]
            for gradients, variables in zip(tape.gradient(loss, groups), groups, strict=True):
                optimizer.apply_gradients(zip(gradients, variables, strict=True))

        for index in range(3):
            step(*batch(index, distributed))
        return [sok.gather(model.table)[1] if distributed else model.table, *model.dense.weights]

    assert_like_one_process(run)


LOAD = """
import sys
sys.modules["roundel"] = None
import numpy as np, tensorflow as tf
folder = sys.argv[1]
restored = tf.Variable(tf.zeros([3, 2]))
tf.train.Checkpoint(kernel=restored).read(folder + "/checkpoint").expect_partial()
saved = tf.saved_model.load(folder + "/saved")
np.savez(folder + "/loaded.npz", restored, saved.model.kernel, saved.normalize(tf.eye(2)))
"""


@pytest.mark.slow
def test_what_is_saved_loads_without_roundel(tmp_path):
    def train(distributed):
        model = Model()
        optimizer = wrapped(keras.optimizers.SGD(0.1), distributed)
        apply(optimizer, model.gradients(batch(0, distributed)), model.all)
        return model, optimizer

    (model, optimizer), (expected, _) = train(True), train(False)
    if hvd.rank() != 0:
        return
    tf.train.Checkpoint(kernel=model.kernel, optimizer=optimizer).write(f"{tmp_path}/checkpoint")
    module = tf.Module()
    module.model, module.norm = model, hvd.SyncBatchNormalization(epsilon=0.75)
    module.norm.build((None, 2))
    module.normalize = tf.function(lambda x: module.norm(x, training=True), [tf.TensorSpec([2, 2])])
    tf.saved_model.save(module, f"{tmp_path}/saved")
    environment = {key: value for key, value in os.environ.items() if not key.startswith("PMI_")}
    subprocess.run([sys.executable, "-c", LOAD, tmp_path], env=environment, check=True, timeout=120)
    restored, saved, normalized = np.load(tmp_path / "loaded.npz").values()
    assert_allclose([restored, saved], [expected.kernel] * 2, rtol=1e-5)
    assert_allclose(normalized, np.eye(2) - 0.5, rtol=1e-5)
