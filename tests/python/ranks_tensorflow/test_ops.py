"""The collectives and their gradients, against NumPy."""

import time
from concurrent.futures import ThreadPoolExecutor, as_completed

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import roundel.tensorflow as hvd

DTYPES = "int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64"


def values(rank, rows=4):
    return np.arange(rows * 3, dtype=np.float32).reshape(rows, 3) % 5 + rank + 1


def everyone(rows=lambda rank: 4):
    return [values(rank, rows(rank)) for rank in range(hvd.size())]


def mine(rows=4):
    return tf.constant(values(hvd.rank(), rows))


def test_every_dtype(run):
    dtypes = [*DTYPES.split(), "complex64", "complex128"]

    def collectives():
        tensors = [tf.cast(mine(), dtype) for dtype in dtypes]
        truth = tf.constant([hvd.rank() == 0, False])
        return hvd.grouped_allreduce(tensors, op=hvd.Sum), hvd.grouped_allgather([*tensors, truth])

    sums, gathered = run(collectives)
    assert [total.dtype.name for total in sums] == dtypes
    for total, rows in zip(sums, gathered, strict=False):
        assert_array_equal(total.real.astype(float), sum(everyone()))
        assert_array_equal(rows.real.astype(float), np.concatenate(everyone()))
    assert gathered[-1].tolist() == [True] + [False] * (2 * hvd.size() - 1)


def test_ops_scales_and_compression(run):
    results = run(
        lambda: [
            hvd.allreduce(mine()),
            hvd.allreduce(mine(), False),
            *(hvd.allreduce(mine(), op=op) for op in (hvd.Min, hvd.Max, hvd.Product)),
            hvd.allreduce(mine(), op=hvd.Sum, prescale_factor=0.5, postscale_factor=3),
            hvd.allreduce(mine() + 2.0**-14, op=hvd.Sum, compression=hvd.Compression.fp16),
            hvd.allreduce(tf.ones([4, 3]), op=hvd.Adasum),
        ]
    )
    total, stack = sum(everyone()), np.stack(everyone())
    expected = [total / hvd.size(), total, stack.min(0), stack.max(0), stack.prod(0), total * 1.5]
    assert_allclose(results, [*expected, total, np.ones((4, 3))], rtol=1e-6)


def test_a_scale_keeps_all_its_digits():
    result = hvd.allreduce(tf.constant(1, tf.float64), op=hvd.Max, postscale_factor=0.1 + 0.2)
    assert result.numpy() == 0.1 + 0.2


def test_the_input_is_left_alone(run):
    def reduce():
        own = mine() * tf.cast(hvd.size_op() > 0, tf.float32)
        return hvd.allreduce(own, op=hvd.Sum), own + 1

    total, after = run(reduce)
    assert_array_equal(total, sum(everyone()))
    assert_array_equal(after, values(hvd.rank()) + 1)


def test_copy_collectives(run):
    rank, size = hvd.rank(), hvd.size()

    def move():
        sent = tf.repeat(tf.range(size) + 10 * rank, tf.range(size))
        return (
            hvd.allgather(mine(rows=rank)),
            hvd.allgather(tf.constant(rank)),
            hvd.broadcast(mine(), size - 1),
            hvd.alltoall(tf.range(size) + 10 * rank),
            hvd.alltoall(sent, splits=np.arange(size)),
            hvd.reducescatter(mine(), op=hvd.Sum),
            hvd.allreduce(tf.zeros([0, 2])),
        )

    gathered, ranks, copy, even, (uneven, splits), share, empty = run(move)
    assert_array_equal(gathered, np.concatenate(everyone(lambda rank: rank)))
    assert ranks.tolist() == list(range(size))
    assert_array_equal(copy, values(size - 1))
    assert even.tolist() == [10 * source + rank for source in range(size)]
    assert uneven.tolist() == np.repeat(even, rank).tolist()
    assert (splits.dtype, splits.tolist()) == (np.int32, [rank] * size)
    assert_array_equal(share, np.array_split(sum(everyone()), size)[rank])
    assert empty.shape == (0, 2)


def test_a_group_is_scattered(run):
    shares = run(lambda: hvd.grouped_reducescatter([mine(), mine(rows=7)[:, 0]], op=hvd.Sum))
    totals = [sum(everyone()), sum(everyone(lambda _: 7))[:, 0]]
    for share, total in zip(shares, totals, strict=True):
        assert_array_equal(share, np.array_split(total, hvd.size())[hvd.rank()])


@pytest.mark.parametrize("run", ["function", "session"], indirect=True)
def test_a_name_may_ignore_its_scope(run):
    def reduce():
        with tf.name_scope(f"rank{hvd.rank()}"):
            return hvd.allreduce(mine(), op=hvd.Sum, name="shared", ignore_name_scope=True)

    assert_array_equal(run(reduce), sum(everyone()))


class InTenths:
    @staticmethod
    def compress(tensor):
        return tf.cast(tensor * 10, tf.int32), tensor.dtype

    @staticmethod
    def decompress(tensor, dtype):
        return tf.cast(tensor, dtype) / 10


def test_a_compressor_of_the_programs_own(run):
    def reduce():
        source = mine()
        with tf.GradientTape() as tape:
            tape.watch(source)
            loss = source * (mine() + 0.03)
        tape = hvd.DistributedGradientTape(tape, compression=InTenths, op=hvd.Sum)
        direct = hvd.allreduce(mine() + 0.03, op=hvd.Sum, compression=InTenths)
        return direct, tape.gradient(loss, source)

    assert_allclose(run(reduce), [sum(everyone())] * 2, rtol=1e-6)


def test_static_shapes():
    @tf.function(input_signature=[tf.TensorSpec([6, None, 3])], autograph=False)
    def collectives(x):
        return hvd.allreduce(x), hvd.broadcast(x, 0), hvd.allgather(x), hvd.reducescatter(x)

    shapes = [shape.as_list() for shape in collectives.get_concrete_function().output_shapes]
    assert shapes == [[6, None, 3]] * 2 + [[None, None, 3]] * 2


@pytest.mark.parametrize(
    ("options", "combine"),
    [
        ({}, lambda stack: stack.mean(0)),
        ({"op": hvd.Sum, "prescale_factor": 3.0}, lambda stack: 3 * stack.sum(0)),
        ({"compression": hvd.Compression.bf16}, lambda stack: stack.mean(0)),
        ({"op": hvd.Max}, lambda stack: stack.max(0)),
    ],
)
def test_indexed_slices(run, options, combine):
    def slices(rank):
        rows = tf.constant([0, rank, rank][: rank + 1])
        return tf.IndexedSlices(values(rank, rank + 1), rows, tf.constant([5, 3]))

    def reduce():
        own = slices(hvd.rank())
        own = tf.IndexedSlices(tf.constant(own.values), own.indices, own.dense_shape)
        total, dense = hvd.grouped_allreduce([own, mine()], **options)
        assert isinstance(total, tf.IndexedSlices) == (options.get("op") != hvd.Max)
        return tf.convert_to_tensor(total), dense

    stack = np.zeros((hvd.size(), 5, 3))
    for rank in range(hvd.size()):
        np.add.at(stack[rank], [0, rank, rank][: rank + 1], values(rank, rank + 1))
    total, dense = run(reduce)
    assert_allclose(total, combine(stack), rtol=1e-6)
    assert_allclose(dense, combine(np.stack(everyone())), rtol=1e-2)


def test_gradients(run):
    rank, size = hvd.rank(), hvd.size()
    mean, weight = (size + 1) / 2, rank + 1.0
    collectives = {
        "sum": lambda x: hvd.allreduce(x, op=hvd.Sum, postscale_factor=2),
        "group": lambda x: hvd.grouped_allreduce([x, 5 * x, tf.range(2)])[1],
        "broadcast": lambda x: hvd.broadcast(x, 0),
        "allgather": lambda x: tf.cumsum(hvd.allgather(x[: rank + 1]), reverse=True),
        "alltoall": lambda x: hvd.alltoall(x, [1] * (size - 1) + [7 - size])[0],
        "reducescatter": lambda x: hvd.reducescatter(x, op=hvd.Average),
    }

    def differentiate():
        x = tf.ones([6])
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            losses = {name: weight * tf.reduce_sum(f(x)) for name, f in collectives.items()}
        return {name: tape.gradient(loss, x) for name, loss in losses.items()}

    gradients = run(differentiate)
    first = rank * (rank + 1) // 2
    assert_allclose(gradients["sum"], 2 * size * mean)
    assert_allclose(gradients["group"], 5 * mean)
    assert_allclose(gradients["broadcast"], size * mean if rank == 0 else 0)
    assert_allclose(
        gradients["allgather"], [size * mean * (first + i + 1) * (i <= rank) for i in range(6)]
    )
    assert_allclose(gradients["alltoall"], np.minimum(np.arange(6) + 1, size))
    assert_allclose(gradients["reducescatter"], (np.arange(6) // (6 // size) + 1) / size)


def test_gradients_through_functions_and_control_flow(compiled):
    @tf.function(autograph=False)
    def nested(x):
        x = tf.cond(x > 0, lambda: hvd.allreduce(x, op=hvd.Sum), lambda: x)
        step = lambda i, y: (i + 1, hvd.allreduce(y * y, name="square"))  # noqa: E731
        return tf.while_loop(lambda i, _: i < 2, step, (0, x))[1]

    def differentiate(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = nested(x)
        return y, tape.gradient(y, x)

    size = hvd.size()
    assert_allclose(compiled(differentiate)(tf.constant(1.0)), [size**4, 4 * size**4])


def test_a_collective_runs_each_time_even_if_constant_or_unused():
    @tf.function(autograph=False)
    def step():
        hvd.allreduce(tf.constant(1.0), name="same")
        hvd.allreduce(tf.constant(1.0), name="same")
        hvd.barrier()

    before = hvd.stats()["operations"]
    for _ in range(3):
        step()
    assert hvd.stats()["operations"] - before == 9


@pytest.mark.parametrize("run", ["function", "session"], indirect=True)
def test_names_pair_in_any_order(run):
    def reduce():
        order = np.random.default_rng(hvd.rank()).permutation(20)
        return {i: hvd.allreduce(tf.constant(i), op=hvd.Sum, name=f"n {i}") for i in order.tolist()}

    assert run(reduce) == {i: i * hvd.size() for i in range(20)}


def test_parallel_iterations_of_a_v1_loop_pair_by_iteration():
    def body(i, results):
        # Each rank is late in other iterations.
        late = tf.numpy_function(
            lambda i: time.sleep(0.002 * ((i + hvd.rank()) % 3)) or i, [i], tf.int32
        )
        return i + 1, results.write(i, hvd.allreduce(late, op=hvd.Sum))

    config = tf.compat.v1.ConfigProto(inter_op_parallelism_threads=4, use_per_session_threads=True)
    tf.compat.v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
            loop = tf.while_loop(lambda i, _: i < 30, body, (0, tf.TensorArray(tf.int32, 30)))
            assert session.run(loop[1].stack()).tolist() == [i * hvd.size() for i in range(30)]
    finally:
        tf.compat.v1.enable_control_flow_v2()


def test_process_sets(run, several_ranks):
    last = hvd.size() - 1
    group = hvd.add_process_set([last] if last == 1 else [0, last])
    try:
        number = group.process_set_id
        place = run(lambda: [hvd.size_op(number), hvd.process_set_included_op(number)])
        assert place == [len(group.ranks), group.included()]
        if group.included():
            total = run(lambda: hvd.allreduce(mine(), op=hvd.Sum, process_set=group))
            assert_array_equal(total, sum(values(rank) for rank in group.ranks))
        else:
            with pytest.raises(tf.errors.InvalidArgumentError, match="process set"):
                run(lambda: hvd.allreduce(mine(), process_set=group))
    finally:
        hvd.remove_process_set(group)


def test_the_place_in_the_job(run):
    place = run(lambda: [hvd.rank_op(), hvd.size_op(), hvd.local_rank_op(), hvd.local_size_op()])
    assert place == [hvd.rank(), hvd.size(), hvd.local_rank(), hvd.local_size()]


def test_join(run):
    for step in range(hvd.rank()):
        assert run(lambda: hvd.allreduce(1, op=hvd.Sum)) == hvd.size() - 1 - step
    assert run(hvd.join) == hvd.size() - 1


def test_objects():
    assert hvd.allgather_object({"rank": hvd.rank()}) == [{"rank": r} for r in range(hvd.size())]
    assert hvd.broadcast_object(hvd.rank(), hvd.size() - 1) == hvd.size() - 1
    assert hvd.broadcast_object_fn(0)(hvd.rank()) == 0


def test_a_saved_function_keeps_its_collective(tmp_path):
    module = tf.Module()
    module.add_up = tf.function(
        lambda x: hvd.allreduce(x, op=hvd.Sum), [tf.TensorSpec([])], autograph=False
    )
    tf.saved_model.save(module, tmp_path)
    x = tf.constant(2.0)
    with tf.GradientTape() as tape:
        tape.watch(x)
        total = tf.saved_model.load(tmp_path).add_up(x)
    assert (total, tape.gradient(total, x)) == (2 * hvd.size(), hvd.size())


def test_a_disagreement_is_an_error_and_the_job_goes_on(run, several_ranks):
    with pytest.raises(tf.errors.FailedPreconditionError, match=r"(?s)Mismatched.*'odd'.*\[2\]"):
        run(lambda: hvd.allreduce(tf.ones([1 + hvd.rank()]), name="odd"))
    with pytest.raises(tf.errors.FailedPreconditionError, match="Mismatched"):
        hvd.broadcast_object(1, root_rank=hvd.rank())
    assert run(lambda: hvd.allreduce(1, op=hvd.Sum, name="odd")) == hvd.size()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: hvd.broadcast(1, 9), tf.errors.InvalidArgumentError, "root 9 is not a rank"),
        (lambda: hvd.broadcast(1, 0.5), TypeError, "root_rank must be an integer"),
        (lambda: hvd.alltoall([1], [9] * hvd.size()), tf.errors.InvalidArgumentError, "add up"),
        (lambda: hvd.alltoall([1], [[1]]), tf.errors.InvalidArgumentError, "a vector"),
        (lambda: hvd.allgather(["text"]), tf.errors.InvalidArgumentError, "only numbers"),
        (lambda: hvd.allreduce(1, True, op=hvd.Sum), ValueError, "not both"),
        (lambda: hvd.allreduce(1, op=17), tf.errors.InvalidArgumentError, "17 is not an op"),
        (lambda: hvd.allreduce(1, name=3), TypeError, "name must be a string"),
        (lambda: hvd.allreduce(1, prescale_factor="x"), TypeError, "prescale_factor"),
        (lambda: hvd.allreduce(1, compression="fp16"), TypeError, "compression must be"),
        (lambda: hvd.grouped_allreduce(tf.ones(2)), TypeError, "a list of tensors"),
    ],
)
def test_bad_input(run, call, error, message):
    with pytest.raises(error, match=message):
        run(call)


def test_a_step_that_fails_leaves_its_collective_to_end():
    @tf.function(autograph=False)
    def step(fails):
        total = hvd.allreduce(tf.ones(100_000), op=hvd.Sum, name="orphan")
        tf.debugging.Assert(not fails, ["this step fails"])
        return total[-1]

    with pytest.raises(tf.errors.InvalidArgumentError, match="this step fails"):
        step(True)
    assert step(False) == hvd.size()


def test_after_a_shutdown(several_ranks):
    hvd.barrier()
    if hvd.rank() != 0:
        with pytest.raises(tf.errors.UnknownError, match="has been shut down by rank 0"):
            hvd.allreduce(1)
    hvd.shutdown()
    with pytest.raises(tf.errors.FailedPreconditionError, match="has not been initialized"):
        hvd.allreduce(1)


def test_a_name_in_flight_is_refused(several_ranks):
    def call():
        return hvd.allreduce(1, op=hvd.Sum, name="twice")

    if hvd.rank() == 0:
        with ThreadPoolExecutor(2) as pool:
            refused = next(as_completed([pool.submit(call) for _ in range(2)]))
            hvd.barrier()
        with pytest.raises(tf.errors.InvalidArgumentError, match="twice"):
            refused.result()
    else:
        hvd.barrier()
        assert call() == hvd.size()
