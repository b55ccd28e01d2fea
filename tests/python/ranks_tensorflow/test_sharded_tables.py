"""Sharded tables, against one process on the whole batch."""

import random
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import roundel.tensorflow as hvd
import roundel.tensorflow.sparse as sok
from jobs import in_matrix
from models import assert_like_one_process, batch, wrapped

keras = tf.keras
VERSION_1 = Path(__file__).parents[2] / "checkpoints/version1"
OPTIMIZERS = {
    "sgd": (lambda: sok.SGD(), lambda: keras.optimizers.SGD(0.1)),
    "adagrad": (
        lambda: sok.Adagrad(initial_accumulator_value=0.1, eps=0),
        lambda: keras.optimizers.Adagrad(0.1),
    ),
}


@pytest.fixture(params=["unfused", "fused", "dynamic"])
def kind(request):
    return request.param


@pytest.fixture
def folder(tmp_path):
    return hvd.broadcast_object(tmp_path)


def weights_for(rows, width):
    return np.random.default_rng(rows).normal(size=(rows, width)).astype(np.float32)


def table_of(weights, kind, method="sgd", **options):
    if kind != "dynamic":
        fused = OPTIMIZERS[method][0]() if kind == "fused" else None
        return sok.Variable(weights, optimizer=fused, **options)
    table = sok.DynamicVariable(weights.shape[1], **options)
    sok.assign(table, np.arange(len(weights)), weights)
    return table


def pooled(table, ids, weights, combiner):
    # Through a dense tensor, so that the gradient has one row for each id.
    rows = tf.gather(table * 1, ids) * weights[..., None]
    divisors = {
        "sum": 1.0,
        "mean": tf.reduce_sum(weights, 1),
        "sqrtn": tf.reduce_sum(weights**2, 1) ** 0.5,
    }
    return tf.math.divide_no_nan(tf.reduce_sum(rows, 1), tf.reshape(divisors[combiner], [-1, 1]))


def dense(gradients):
    return [tf.convert_to_tensor(gradient) for gradient in gradients]


# The first six seeds have each kind, placement and combiner, and each reducer eager and traced.
@pytest.mark.parametrize("seed", [0, 1, 7, 8, *map(in_matrix, [2, 3, 4, 5, 6, 9, 10, 11])])
def test_any_tables_train_as_in_one_process(seed):
    chance = random.Random(seed)
    method, reducer = list(OPTIMIZERS)[seed % 2], ["tape", "optimizer", "both"][seed % 3]
    placements = ["rows", f"rank:{hvd.size() - 1}", "replicated", "auto"]
    starts = [weights_for(chance.choice([1, 2, 9]), chance.choice([3, 16])) for _ in range(2)]
    kinds = [chance.choice(["unfused", "fused", "dynamic"]) for _ in starts]
    tables = [
        table_of(w, k, method, placement=chance.choice(placements))
        for w, k in zip(starts, kinds, strict=True)
    ]
    plain = [tf.Variable(start) for start in starts]
    combiners = [chance.choice(["sum", "mean", "sqrtn"]) for _ in range(3)]
    wrap = sok.OptimizerWrapper if reducer == "tape" else hvd.DistributedOptimizer
    optimizer, reference = wrap(OPTIMIZERS[method][1]()), OPTIMIZERS[method][1]()

    def step(ids, weights):
        with tf.GradientTape() as tape:
            tape.watch([w.flat_values for w in weights])
            given = [ids[0], ids[1].to_sparse(), ids[2]]
            outputs = sok.lookup_sparse([*tables, tables[0]], given, weights, combiners)
            loss = sum(tf.reduce_sum(tf.sin(output)) for output in outputs)
        tape = tape if reducer == "optimizer" else hvd.DistributedGradientTape(tape)
        if reducer != "optimizer":
            tape.register_local_source(weights[0].flat_values)
        *gradients, of_weights = tape.gradient(loss, [*tables, weights[0].flat_values])
        copies = [tf.IndexedSlices(g.values * 1, g.indices, g.dense_shape) for g in gradients]
        optimizer.apply_gradients(zip(copies if seed % 4 else gradients, tables, strict=True))
        return outputs, of_weights * (1 if reducer == "optimizer" else hvd.size())

    step = tf.function(step, autograph=False, reduce_retracing=True) if seed >= 6 else step
    for _ in range(2):
        lengths = [
            [chance.choice([0, 1, 3]) for _ in range(chance.choice([0, 2]))]
            for _ in range(hvd.size())
        ]
        inputs = []
        for own in lengths:

            def ragged(draw, dtype, own=own):
                values = tf.constant([draw() for _ in range(sum(own))], dtype)
                return tf.RaggedTensor.from_row_lengths(values, tf.constant(own, tf.int64))

            ids = [
                ragged(lambda i=i: chance.randrange(len(starts[i])), tf.int64) for i in (0, 1, 0)
            ]
            inputs.append((ids, [ragged(lambda: chance.uniform(0.5, 2), tf.float32) for _ in ids]))
        with tf.GradientTape() as tape:
            tape.watch(watched := inputs[hvd.rank()][1][0].flat_values)
            expected = [
                list(map(pooled, [*plain, plain[0]], *given, combiners)) for given in inputs
            ]
            loss = sum(tf.reduce_sum(tf.sin(output)) for output in tf.nest.flatten(expected))
        *gradients, of_weights = dense(tape.gradient(loss, [*plain, watched]))
        reference.apply_gradients(
            [(g / hvd.size(), v) for g, v in zip(gradients, plain, strict=True)]
        )
        results = tf.nest.flatten(step(*inputs[hvd.rank()]))
        for ours, theirs in zip(results, [*expected[hvd.rank()], of_weights], strict=True):
            assert_allclose(ours, theirs, atol=1e-4)
    for table, variable in zip(tables, plain, strict=True):
        assert_allclose(sok.gather(table)[1], variable, atol=1e-4)


def test_a_plain_tape_gives_the_sum_over_the_ranks(kind, compiled):
    sent = [[0, 1, 1, 3, 3], [0, 1, 2, 2, 3], []]
    table, optimizer = table_of(np.zeros((4, 2), np.float32), kind), sok.SGD(1.0)

    @compiled
    def step(table):
        with tf.GradientTape() as tape:
            rows = sok.all2all_dense_embedding(table, tf.constant(sent[hvd.rank()], tf.int32))
        optimizer.apply_gradients([(tape.gradient(rows, table), table)])

    step(table)
    counts = np.bincount([id for ids in sent[: hvd.size()] for id in ids])
    assert_array_equal(sok.gather(table)[1], -counts[:, None].repeat(2, 1))
    keys, rows = sok.export(table)
    assert sorted(hvd.allgather(keys).numpy()) == [0, 1, 2, 3]
    assert_array_equal(rows[:, 0], -counts[keys])


def test_soks_defaults():
    table = sok.Variable([[1.0], [3.0]], mode="distributed")
    assert_array_equal(sok.lookup_sparse(table, tf.ragged.constant([[0, 1], []])), [[2], [0]])
    dynamic = sok.DynamicVariable(1, "ones", key_type=tf.int32)
    assert_array_equal(sok.all2all_dense_embedding(dynamic, tf.constant([7])), [[1]])


class Model(tf.Module):
    def __init__(self, kind, method="sgd", **options):
        weights = weights_for(6, 3)
        self.table = table_of(weights, kind, method, **options) if kind else tf.Variable(weights)
        self.kernel, self.is_sharded = tf.Variable(weights_for(3, 2)), bool(kind)

    def gradients(self, ids, targets, scale=lambda loss: loss, distribute=False):
        with tf.GradientTape() as tape:
            if self.is_sharded:
                rows = sok.all2all_dense_embedding(self.table, ids)
            else:
                rows = tf.gather(self.table * 1, ids)
            loss = scale(tf.reduce_mean(tf.square(tf.tanh(rows) @ self.kernel - targets)))
        tape = hvd.DistributedGradientTape(tape) if distribute else tape
        gradients = tape.gradient(loss, self.trainable_variables)
        return list(
            zip(
                gradients if self.is_sharded else dense(gradients),
                self.trainable_variables,
                strict=True,
            )
        )

    def contents(self):
        return [sok.gather(self.table)[1] if self.is_sharded else self.table, self.kernel]


@pytest.mark.parametrize("by", ["backward_passes_per_step", "gradient_accumulation_steps"])
def test_two_micro_batches_equal_a_double_batch(kind, by):
    if by == "gradient_accumulation_steps" and not hasattr(keras, "ops"):
        pytest.skip("Keras 2 lacks this")

    def run(distributed):
        model, options = Model(distributed and kind, "adagrad"), {}
        in_keras = {by: 2} if distributed and by == "gradient_accumulation_steps" else {}
        if not in_keras:
            options = {by: 2, "average_aggregated_gradients": True} if distributed else {}
        optimizer = wrapped(keras.optimizers.Adagrad(0.1, **in_keras), distributed, **options)
        step = tf.function(
            lambda *data: optimizer.apply_gradients(model.gradients(*data)), autograph=False
        )
        for first in (0, 2):
            pair = batch(first, distributed), batch(first + 1, distributed)
            for data in (
                pair
                if distributed
                else [[tf.concat(parts, 0) for parts in zip(*pair, strict=True)]]
            ):
                step(*data)
        return model.contents()

    assert_like_one_process(run)


def test_an_overflow_in_one_shard_skips_the_step_on_all_ranks(kind):
    def run(distributed):
        model = Model(distributed and kind)
        scaler = keras.mixed_precision.LossScaleOptimizer(
            wrapped(keras.optimizers.SGD(0.1), distributed)
        )
        scale = getattr(scaler, "scale_loss", None) or scaler.get_scaled_loss
        for step in range(3):
            gradients, variables = zip(
                *model.gradients(*batch(step, distributed), scale), strict=True
            )
            gradients = getattr(scaler, "get_unscaled_gradients", list)(gradients)
            if step == 1 and not distributed:
                continue
            if step == 1 and hvd.rank() == hvd.allreduce(
                hvd.rank() * (len(gradients[1].values) > 0), op=hvd.Max
            ):
                rows = gradients[1]
                gradients[1] = tf.IndexedSlices(
                    rows.values * np.inf, rows.indices, rows.dense_shape
                )
            scaler.apply_gradients(zip(gradients, variables, strict=True))
        return model.contents()

    assert_like_one_process(run)


def test_a_dynamic_table_follows_adam_and_its_schedule():
    def run(distributed):
        model = Model(distributed and "dynamic")
        schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
        optimizer = wrapped(keras.optimizers.Adam(schedule, epsilon=1e-3), distributed)
        step = tf.function(
            lambda *data: optimizer.apply_gradients(model.gradients(*data)), autograph=False
        )
        for index in range(3):
            # Every id, since a lazy Adam differs for those that are left out.
            ids = tf.range(6)[hvd.rank() :: hvd.size()] if distributed else tf.range(6)
            step(ids, batch(index, distributed)[1])
        return model.contents()

    assert_like_one_process(run)


def test_a_rank_that_has_joined_goes_on_serving_its_rows(kind):
    model, reference = Model(kind, "adagrad"), Model(None)
    optimizer, plain = wrapped(keras.optimizers.Adagrad(0.1), True), keras.optimizers.Adagrad(0.1)
    step = tf.function(
        lambda *data: optimizer.apply_gradients(model.gradients(*data)), autograph=False
    )
    for index in range(hvd.rank() + 1):
        step(*batch(index, False))
    hvd.join()
    for index in range(hvd.size()):
        share = (hvd.size() - index) / hvd.size()
        plain.apply_gradients(
            reference.gradients(*batch(index, False), lambda loss, s=share: loss * s)
        )
    assert_allclose(model.contents()[0], reference.table, atol=1e-5)


@pytest.mark.parametrize("way", [lambda function: function, tf.function])
def test_clipping_is_refused_while_a_rank_has_joined(several_ranks, way):
    table = sok.Variable(np.ones((8, 3), np.float32))
    rows = tf.IndexedSlices(tf.ones([1, 3]), tf.constant([0]), tf.constant(table.shape))
    clip = way(lambda: sok.clip_by_global_norm([rows], [table], 1.0)[1])
    assert_allclose(clip(), np.sqrt(3 * hvd.size()), rtol=1e-6)
    if hvd.rank() > 0:
        with pytest.raises(tf.errors.InvalidArgumentError, match="a rank that has joined"):
            clip()
    hvd.join()


@pytest.mark.parametrize("kind", ["unfused", "dynamic"])
@pytest.mark.parametrize("traced", ["nothing", "all", "each half"])
def test_a_changed_gradient_is_refused_only_while_a_rank_has_joined(several_ranks, kind, traced):
    table = table_of(np.zeros((8, 1), np.float32), kind)
    optimizer = sok.OptimizerWrapper(keras.optimizers.SGD(1.0))
    optimizer.build([table])

    def differentiate():
        with tf.GradientTape() as tape:
            rows = sok.all2all_dense_embedding(table, tf.range(8))
        return hvd.DistributedGradientTape(tape, op=hvd.Average).gradient(rows, table)

    def apply(gradient):
        optimizer.apply_gradients([(gradient, table)])

    def step(factor):
        rows = differentiate()
        halved = tf.IndexedSlices(rows.values * factor, rows.indices, rows.dense_shape)
        apply(rows if factor == 1 else halved)

    if traced == "each half":
        differentiate, apply = (tf.function(f, autograph=False) for f in (differentiate, apply))
    step = tf.function(step, autograph=False) if traced == "all" else step
    step(0.5)
    if hvd.rank() > 0:
        step(1)
        with pytest.raises(tf.errors.InvalidArgumentError, match="changed the gradient of a"):
            step(0.5)
    hvd.join()
    assert_allclose(sok.gather(table)[1], -0.5 - (hvd.size() - 1) / hvd.size(), rtol=1e-6)


@pytest.mark.parametrize(("computed", "applied"), [(2, 1), (1, 2)])
@pytest.mark.parametrize("is_traced", [False, True])
def test_each_gradient_must_be_applied_once_while_a_rank_has_joined(
    several_ranks, computed, applied, is_traced
):
    table = table_of(np.zeros((8, 1), np.float32), "unfused")
    optimizer = sok.OptimizerWrapper(keras.optimizers.SGD(1.0))
    optimizer.build([table])

    def step():
        for _ in range(computed):
            with tf.GradientTape() as tape:
                rows = sok.all2all_dense_embedding(table, tf.range(8))
            gradient = tape.gradient(rows, table)
        for _ in range(applied):
            optimizer.apply_gradients([(gradient, table)])

    step = tf.function(step, autograph=False) if is_traced else step
    step()
    if hvd.rank() > 0:
        with pytest.raises(tf.errors.InvalidArgumentError, match="dropped one or applied one"):
            step()
    hvd.join()


def test_a_rank_that_has_joined_follows_the_loss_scale():
    table = table_of(np.zeros((8, 1), np.float32), "unfused")
    inner = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), op=hvd.Sum)
    scaler = keras.mixed_precision.LossScaleOptimizer(inner)
    for _ in range(hvd.rank() + 1):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(sok.all2all_dense_embedding(table, tf.range(8)))
            loss = (getattr(scaler, "scale_loss", None) or scaler.get_scaled_loss)(loss)
        gradients = getattr(scaler, "get_unscaled_gradients", list)(tape.gradient(loss, [table]))
        scaler.apply_gradients(zip(gradients, [table], strict=True))
    hvd.join()
    assert_allclose(sok.gather(table)[1], -sum(range(hvd.size() + 1)))


def test_a_frozen_table_beside_one_that_trains_outlives_a_join():
    tables = [sok.Variable(np.ones((8, 3), np.float32), trainable=each) for each in (False, True)]
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), op=hvd.Sum)
    for _ in range(hvd.rank() + 1):
        with tf.GradientTape() as tape:
            rows = sok.lookup_sparse(tables, [tf.constant([[0]])] * 2)
        optimizer.apply_gradients([(tape.gradient(rows, tables[1]), tables[1])])
    hvd.join()
    steps = sum(range(hvd.size() + 1))
    assert [sok.gather(table)[1][0, 0] for table in tables] == [1, 1 - steps]


def test_broadcasts_leave_shards_alone_and_training_goes_on_after_a_load(kind, folder):
    def run(distributed):
        model = Model(distributed and kind, "adagrad")
        optimizer = wrapped(keras.optimizers.Adagrad(0.1), distributed)
        for step in range(4):
            optimizer.apply_gradients(model.gradients(*batch(step, distributed)))
            if distributed and step == 0:
                hvd.broadcast_variables([*model.variables, *optimizer.variables], 0)
                hvd.verify_mirrored(model)
            if distributed and step == 1:
                sok.dump(folder, model, optimizer)
                model = Model(kind, "adagrad", mode=f"localized:{hvd.size() - 1}")
                optimizer = wrapped(keras.optimizers.Adagrad(0.5), True)
                sok.load(folder, model, optimizer)
        return model.contents()

    assert_like_one_process(run)


def test_a_script_with_two_optimizers_resumes(folder):
    def make():
        return (
            Model("dynamic"),
            keras.optimizers.Adam(0.1),
            sok.OptimizerWrapper(keras.optimizers.Adagrad(0.1)),
        )

    def step(model, *optimizers):
        for optimizer, pair in zip(optimizers, model.gradients(*batch(0, False)), strict=True):
            optimizer.apply_gradients([pair])

    first, resumed = make(), make()
    step(*first)
    sok.dump(folder, first[0], first[1:])
    sok.load(folder, resumed[0], resumed[1:])
    step(*first)
    step(*resumed)
    for ours, theirs in zip(resumed[0].contents(), first[0].contents(), strict=True):
        assert_array_equal(ours, theirs)


def test_unnamed_tables_keep_their_rows_in_any_order(folder):
    sok.dump(folder, [sok.Variable(shape=(4, 1), initializer=value) for value in (1, 2)])
    tables = [sok.Variable(shape=(4, 1)) for _ in range(2)]
    sok.load(folder, tables[::-1])
    assert [sok.gather(table)[1].numpy().max() for table in tables] == [1, 2]


def test_clipping_by_the_norm_of_all_shards(kind):
    def run(distributed):
        model, optimizer = (
            Model(distributed and kind),
            wrapped(keras.optimizers.SGD(1.0), distributed),
        )
        gradients, variables = zip(
            *model.gradients(*batch(0, distributed), distribute=distributed), strict=True
        )
        clipped, norm = (
            sok.clip_by_global_norm(gradients, variables, 0.1)
            if distributed
            else tf.clip_by_global_norm(gradients, 0.1)
        )
        optimizer.apply_gradients(zip(clipped, variables, strict=True))
        return [norm, *model.contents()]

    assert_like_one_process(run)


def test_a_loss_that_uses_the_shard_itself_is_refused():
    model = Model("unfused")
    with pytest.raises(tf.errors.InvalidArgumentError, match="weight_decay"):
        model.gradients(*batch(0, True), lambda loss: loss + tf.reduce_sum(model.table**2), True)


def test_tables_that_pytorch_has_saved_load_with_their_state():
    tables = [sok.Variable(shape=(7, 3), name="../x"), sok.DynamicVariable(3, name='d "é"\n')]
    optimizer = sok.OptimizerWrapper(keras.optimizers.Adam())
    sok.load(VERSION_1, tables, optimizer)
    shards = [path.read_bytes() for path in sorted(VERSION_1.glob("*/table0-*"))]
    keys, rows = sok.export(tables[0])
    [moments] = [v for v in optimizer.variables[:4] if tuple(v.shape) == tuple(rows.shape)][:1]
    for key, row, moment in zip(keys.numpy(), rows.numpy(), moments.numpy(), strict=True):
        assert row.tobytes() in shards[key % 2]
        assert moment.tobytes() in shards[key % 2]
    assert np.abs(sok.gather(tables[1])[1]).min() > 0
    assert optimizer.iterations.numpy() == 3


def test_evaluation_inserts_nothing():
    table = sok.DynamicVariable(2, "ones")
    assert_array_equal(sok.all2all_dense_embedding(table, [2**40]), [[1, 1]])
    assert_array_equal(
        sok.all2all_dense_embedding(table, [2**40, -5], training=False), [[1, 1], [0, 0]]
    )


def test_an_id_out_of_range_raises_on_every_rank(compiled):
    table, last = sok.Variable(shape=(4, 2), name="users"), hvd.size() - 1
    with pytest.raises(
        tf.errors.InvalidArgumentError, match=rf"'users' .* no id 4 \(on rank {last}\)"
    ):
        compiled(lambda: sok.all2all_dense_embedding(table, [4 * (hvd.rank() == last)]))()


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (lambda: keras.optimizers.SGD(global_clipnorm=1.0), "cannot clip the sharded table"),
        (lambda: keras.optimizers.RMSprop(), "can follow only SGD, Adagrad"),
    ],
)
def test_an_optimizer_that_would_train_wrongly_is_refused(optimizer, message):
    with pytest.raises(ValueError, match=message):
        wrapped(optimizer(), True).apply_gradients(Model("dynamic").gradients(*batch(0, True)))


def test_so_is_a_bare_optimizer_that_would_clip_a_shard():
    with pytest.raises(ValueError, match="cannot clip the sharded table"):
        keras.optimizers.SGD(clipnorm=1.0).apply_gradients(
            Model("unfused").gradients(*batch(0, True))
        )


def test_a_tapes_gradient_that_comes_through_python_is_averaged_once():
    table, ids = sok.Variable(np.zeros([4, 2], np.float32)), tf.ragged.constant([[1]])
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0))
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(sok.lookup_sparse(table, ids, None, "sum"))
    rows = hvd.DistributedGradientTape(tape).gradient(loss, table)

    @tf.function(autograph=False)
    def update():
        values = tf.reshape(tf.numpy_function(rows.values.numpy, [], tf.float32), [-1, 2])
        gradient = tf.IndexedSlices(values, rows.indices, rows.dense_shape)
        optimizer.apply_gradients([(gradient, table)])

    update()
    assert_allclose(sok.lookup_sparse(table, ids, None, "sum"), -1, 1e-6)
