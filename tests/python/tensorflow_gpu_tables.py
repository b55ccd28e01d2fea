"""Tests of TensorFlow's tables on a GPU, against NumPy on all ranks' inputs.

ranks_tensorflow runs them with that code on the CPU, and ranks_tensorflow_cuda on a real GPU.
"""

import gc
import weakref
from typing import NamedTuple

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import roundel.tensorflow as hvd
import roundel.tensorflow.sparse as sok
from jobs import in_matrix
from roundel.keras import to_local
from roundel.keras.layers import ShardedEmbedding
from roundel.tensorflow._tables.shard import shard_of

PADDING = -1


def start_of(rows, width):
    return np.random.default_rng(rows).normal(size=(rows, width)).astype(np.float32)


def on_gpu(values, **options):
    table = sok.Variable(values, **options)
    assert shard_of(table).is_on_gpu
    return table


def own_part(table, whole):
    return whole[sok.export(table)[0].numpy()]


def dense(gradient):
    total = np.zeros(gradient.dense_shape.numpy())
    np.add.at(total, gradient.indices.numpy(), gradient.values.numpy())
    return total


class Bags(NamedTuple):
    lengths: list[int]
    ids: np.ndarray
    weights: np.ndarray
    slopes: np.ndarray
    """The gradient of the output."""


def bags_of(rank, seed, start):
    """Rank 1 has no bags for an odd seed."""
    chance = np.random.default_rng([rank, seed])
    lengths = [] if rank == 1 and seed % 2 else [3, 0, 1, 6, 1]
    ids = chance.integers(PADDING, len(start), sum(lengths))
    ids[-1:] = PADDING
    weights = chance.uniform(0.5, 2, len(ids)).astype(np.float32)
    return Bags(lengths, ids, weights, chance.normal(size=(len(lengths), start.shape[1])))


def shares(bags, weights, rows, combiner):
    """Returns the matrix that turns the table into the output."""
    matrix, ends = np.zeros((len(bags.lengths), rows)), np.cumsum(bags.lengths)
    for bag, (length, end) in enumerate(zip(bags.lengths, ends, strict=True)):
        kept = [i for i in range(end - length, end) if bags.ids[i] != PADDING]
        own = weights[kept].astype(np.float64)
        divisor = {"sum": 1, "mean": own.sum(), "sqrtn": np.sqrt(np.square(own).sum())}[combiner]
        np.add.at(matrix[bag], bags.ids[kept], own / divisor)
    return matrix


def weights_gradient(bags, start, combiner):
    def loss(shift):
        return (
            shares(bags, bags.weights + shift, len(start), combiner) @ start * bags.slopes
        ).sum()

    return [(loss(step) - loss(-step)) / 2e-5 for step in 1e-5 * np.eye(len(bags.ids))]


@pytest.mark.parametrize("is_weighted", [True, in_matrix(False)])
def test_outputs_and_gradients_of_many_tables_in_one_call(mode, is_weighted):
    starts = [start_of(7, 3), start_of(1, 3), start_of(5, 3), start_of(4, 2), start_of(6, 3)]
    placements = ["rows", "rows", f"rank:{hvd.size() - 1}", "replicated", "rows"]
    options = [{"placement": placement, "padding_id": PADDING} for placement in placements]
    tables = [on_gpu(start, **own) for start, own in zip(starts[:4], options, strict=False)]
    tables.append(sok.Variable(starts[4], optimizer=sok.SGD(), **options[4]))
    chosen, combiners = [0, 4, 1, 3, 2, 0], ["sum", "mean", "mean", "sqrtn", "sqrtn", "mean"]
    inputs = [
        [bags_of(rank, seed, starts[table]) for seed, table in enumerate(chosen)]
        for rank in range(hvd.size())
    ]
    own = inputs[hvd.rank()]

    @mode
    def step(ids, weights):
        with tf.GradientTape() as tape:
            tape.watch(weights)
            ragged = [i.with_values(w) for i, w in zip(ids, weights, strict=True)]
            given = [tables[table] for table in chosen], ids, ragged if is_weighted else None
            outputs = sok.lookup_sparse(*given, combiners)
        slopes = [tf.constant(bags.slopes, tf.float32) for bags in own]
        return outputs, *tape.gradient(outputs, [tables[:4], weights], slopes)

    outputs, gradients, of_weights = step(
        [tf.RaggedTensor.from_row_lengths(b.ids, np.array(b.lengths, np.int64)) for b in own],
        [tf.constant(bags.weights) for bags in own],
    )
    totals = [np.zeros(start.shape) for start in starts]
    for index, (table, combiner) in enumerate(zip(chosen, combiners, strict=True)):
        for rank, bags in enumerate(of_rank[index] for of_rank in inputs):
            weights = bags.weights if is_weighted else np.ones(len(bags.ids))
            matrix = shares(bags, weights, len(starts[table]), combiner)
            totals[table] += matrix.T @ bags.slopes
            if rank == hvd.rank():
                assert_allclose(outputs[index], matrix @ starts[table], atol=1e-5)
        if is_weighted:
            expected = weights_gradient(own[index], starts[table], combiner)
            assert_allclose(of_weights[index], expected, atol=1e-4)
    for table, gradient, total in zip(tables, gradients, totals, strict=False):
        assert len(set(gradient.indices.numpy())) == len(gradient.indices)
        assert_allclose(dense(gradient), own_part(table, total), atol=1e-5)
    replicas = hvd.allgather_object(gradients[3].values.numpy().tobytes())
    assert len(set(replicas)) == 1


@pytest.mark.parametrize("has_fused", [False, in_matrix(True)])
def test_ranks_whose_losses_use_different_outputs(has_fused):
    starts = [start_of(4, 2), start_of(4, 3)]
    tables = [
        on_gpu(starts[0]),
        sok.Variable(starts[1], optimizer=sok.SGD() if has_fused else None),
    ]
    with tf.GradientTape() as tape:
        outputs = sok.lookup_sparse(tables, [[[0, 3]], [[1, 2]]], combiners="sum")
    gradient, _ = tape.gradient(outputs[min(hvd.rank(), 1)], tables)
    assert_array_equal(dense(gradient)[:, 0], own_part(tables[0], np.array([1, 0, 0, 1])))


@pytest.mark.parametrize("compression", ["fp16", in_matrix("bf16")])
def test_a_rank_that_has_joined_serves_compressed_rows_and_trains(mode, compression):
    starts = [start_of(6, 2), start_of(5, 3), start_of(4, 2), start_of(7, 2)]
    tables = [on_gpu(start) for start in starts[:3]]
    tables.append(on_gpu(starts[3], placement="replicated"))
    optimizer = hvd.DistributedOptimizer(tf.keras.optimizers.SGD(1.0), op=hvd.Sum)
    narrow = {"fp16": np.float16, "bf16": tf.bfloat16.as_numpy_dtype}[compression]
    compressor, ids = getattr(hvd.Compression, compression), np.arange(4)[:, None]

    @mode
    def step():
        with tf.GradientTape() as tape:
            outputs = sok.lookup_sparse(tables, [ids] * 4, None, "sum", compression=compressor)
        optimizer.apply_gradients(zip(tape.gradient(outputs, tables), tables, strict=True))
        return outputs

    seen = [step() for _ in range(1 + 2 * hvd.rank())]
    hvd.join()
    for index in range(2 * hvd.size() - 1):
        for table, start in enumerate(starts):
            if index < len(seen):
                assert_array_equal(seen[index][table], start[:4].astype(narrow).astype(np.float32))
            start[:4] -= hvd.size() - (index + 1) // 2
    for table, expected in zip(tables, starts, strict=True):
        assert_array_equal(sok.gather(table)[1], expected)


@pytest.mark.parametrize("is_nested", [True, in_matrix(False)])
def test_a_tape_around_a_function_with_several_lookups(is_nested):
    tables = [on_gpu(start_of(4, 2)), on_gpu(start_of(5, 2))]
    order = [0, 1, 0, 1]

    def look_up(index):
        return sok.all2all_dense_embedding(tables[order[index]], [index]) * (index + 1.0)

    inner = tf.function(look_up, autograph=False) if is_nested else look_up
    forward = tf.function(lambda: list(map(inner, range(4))), autograph=False)
    for _ in range(5):
        with tf.GradientTape() as tape:
            outputs = forward()
        gradients = tape.gradient(outputs, tables)
        for table, gradient, sums in zip(
            tables, gradients, ([1, 0, 3, 0], [0, 2, 0, 4, 0]), strict=True
        ):
            expected = own_part(table, hvd.size() * np.array(sums))
            assert_array_equal(tf.convert_to_tensor(gradient)[:, 0], expected)


@pytest.mark.parametrize(
    ("ids", "splits", "message"),
    [
        ([0, 4], [0, 2], "no id 4"),
        in_matrix([-2, 0], [0, 2], "no id -2"),
        in_matrix([0, 1], [0, 3], "must start at 0"),
        in_matrix([0.0, 1.0], [0, 2], "must be int32 or int64"),
    ],
)
def test_bad_input_on_one_rank_raises_on_all_and_changes_nothing(mode, ids, splits, message):
    tables, good = [sok.DynamicVariable(2), on_gpu(start_of(4, 2))], tf.ragged.constant([[1]])
    bad = tf.RaggedTensor.from_row_splits(ids, splits, validate=False)
    look_up = mode(lambda ids: sok.lookup_sparse(tables, [good, ids]))
    with pytest.raises(tf.errors.InvalidArgumentError, match=rf"{message}.*\(on rank 0\)"):
        look_up(good if hvd.rank() else bad)
    assert tables[0].size[0] == 0
    assert_allclose(look_up(good)[1], start_of(4, 2)[1:2])


@pytest.mark.parametrize("count", [1, in_matrix(2)])
def test_ranks_that_differ_in_a_tables_device_are_told_the_remedy(mode, several_ranks, count):
    tables = [on_gpu(start_of(4, 2)) for _ in range(count)]
    shard_of(tables[0]).is_on_gpu = hvd.rank() > 0
    with pytest.raises(tf.errors.FailedPreconditionError, match="on a GPU on all ranks"):
        mode(lambda: sok.lookup_sparse(tables, [[[0, 1]]] * count))()
    assert_allclose(sok.all2all_dense_embedding(on_gpu(start_of(4, 2)), 3), start_of(4, 2)[3])


@pytest.mark.matrix
def test_lookups_in_a_loop_and_a_branch():
    table = on_gpu(start_of(4, 2))

    @tf.function(autograph=False)
    def gradient(count):
        def add(index, total):
            return index + 1, total + tf.reduce_sum(sok.all2all_dense_embedding(table, [index]))

        with tf.GradientTape() as tape:
            _, total = tf.while_loop(lambda index, _: index < count, add, [0, 0.0])
            total = tf.cond(count > 0, lambda: add(0, total)[1], lambda: add(3, total)[1])
        return tf.convert_to_tensor(tape.gradient(total, table))

    expected = own_part(table, hvd.size() * np.array([2, 1, 1, 0]))
    assert_array_equal(gradient(tf.constant(3))[:, 0], expected)


@pytest.mark.matrix
def test_fit_with_uneven_validation_and_then_a_checkpoint_and_a_local_copy(tmp_path):
    def make():
        layer = ShardedEmbedding(7, 1, combiner="mean", mask_zero=True, placement="rows", name="t")
        assert shard_of(layer.embeddings).is_on_gpu
        return tf.keras.Sequential([tf.keras.Input([2], dtype="int64"), layer]), layer.embeddings

    (model, table), expected = make(), start_of(7, 1)
    sok.assign(table, np.arange(7), expected)
    model.compile(hvd.DistributedOptimizer(tf.keras.optimizers.SGD(0.1)), "mse")
    ids = np.random.default_rng(0).integers(0, 7, (hvd.size(), 4, 2))
    own, ones, held_out = ids[hvd.rank()], np.ones((4, 1)), 1 if hvd.rank() else 4
    validation = {"validation_data": (own[:held_out], ones[:held_out]), "validation_batch_size": 1}
    model.fit(own, ones, epochs=2, verbose=0, **validation)

    ids = ids.reshape(-1, 2)
    bags = Bags([2] * len(ids), np.where(ids, ids, PADDING).ravel(), np.ones(ids.size), ones)
    matrix = shares(bags, bags.weights, 7, "mean")
    for _ in range(2):
        expected = expected - 0.1 * 2 * matrix.T @ (matrix @ expected - 1) / len(ids)
    sok.dump(folder := hvd.broadcast_object(tmp_path), [table])
    sok.load(folder, [loaded := make()[1]])
    assert_allclose(sok.gather(loaded)[1], expected, atol=1e-5)
    assert_allclose(to_local(model)(ids), matrix @ expected, atol=1e-5)


@pytest.mark.matrix
def test_a_traced_lookup_does_not_keep_its_table_alive():
    def train():
        table = on_gpu(start_of(4, 2))

        def gradient():
            with tf.GradientTape() as tape:
                rows = sok.all2all_dense_embedding(table, [1])
            return tape.gradient(rows, table)

        tf.function(gradient, autograph=False)()
        return weakref.ref(shard_of(table))

    shard = train()
    for _ in range(3):  # A function's finalizer drops more cycles.
        gc.collect()
    assert shard() is None
