"""Collectives on a GPU's tensors outside jit_compile=True, against NumPy on all ranks' inputs."""

import gc
import os
import time

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import roundel.tensorflow as hvd
from gpu_values import ROWS, everyones, given, on_gpu, placed_nodes
from numpy_collectives import collectives_of
from roundel.common._gradients import buckets
from roundel.common._ops import Request
from roundel.common._policy import Policy
from roundel.tensorflow._ops import gpu
from roundel.tensorflow._ops.dispatch import start
from roundel.tensorflow._optim.gradients import reduce_gradients


def total(x):
    return hvd.allreduce(x, op=hvd.Sum)


COLLECTIVES = collectives_of(hvd)


@pytest.mark.parametrize("kind", COLLECTIVES)
def test_results_stay_on_the_gpu_while_its_memory_is_reused(mode, kind):
    call, expected = COLLECTIVES[kind]
    step, results = mode(call), []
    for seed in range(3):
        results.append(step(on_gpu(given(hvd.rank(), seed))))
        on_gpu(np.full((ROWS, 5), np.nan, np.float32))  # This gets the memory of the input.
    for seed, result in enumerate(results):
        assert "GPU" in result.backing_device
        assert_array_equal(result, expected(everyones(seed)))


def test_an_input_that_the_program_keeps_is_unchanged(mode):
    x = on_gpu(given(hvd.rank()))
    assert_array_equal(mode(lambda x: total(total(x)))(x), hvd.size() * everyones().sum(0))
    assert_array_equal(x, given(hvd.rank()))


def test_uneven_alltoall_with_a_late_rank(mode):
    """The others' waits then end on a thread that is not TensorFlow's."""
    rank, size = hvd.rank(), hvd.size()
    step = mode(lambda x: hvd.alltoall(x, [rank] * size))
    for _ in range(2):
        time.sleep(0.1 * (rank == 0))
        rows, received = step(on_gpu(np.full(rank * size, rank, np.float32)))
        assert_array_equal(rows, np.repeat(range(size), range(size)))
        assert_array_equal(received, range(size))


@pytest.mark.parametrize(
    "collective",
    [hvd.allgather, lambda x: hvd.alltoall(x), lambda x: hvd.reducescatter(x, op=hvd.Sum)],
    ids=["allgather", "alltoall", "reducescatter"],
)
def test_outputs_come_from_tensorflows_allocator(collective):
    def in_use():
        for _ in range(3):  # A later operation frees the earlier ones.
            total(small).numpy()
            time.sleep(0.01)
        return tf.config.experimental.get_memory_info("GPU:0")["current"] >> 16

    small, x = on_gpu(given(0)), on_gpu(np.ones((6, 1 << 14), np.float32))
    before = in_use()
    output = collective(x)
    assert in_use() - before >= len(output)
    assert output.numpy().all()
    del output
    assert in_use() <= before


def test_a_group_with_int32s_and_ranks_whose_tensors_lie_apart(mode):
    with tf.device("GPU" if hvd.rank() else "CPU"):
        group = [tf.identity(given(hvd.rank())), tf.constant([1, hvd.rank()])]
    floats, integers = mode(lambda group: hvd.grouped_allreduce(group, op=hvd.Sum))(group)
    assert_array_equal(floats, everyones().sum(0))
    assert_array_equal(integers, [hvd.size(), sum(range(hvd.size()))])


def test_a_cpu_scope_is_followed(mode):
    @mode
    def step(x):
        with tf.device("CPU"):
            return total(x)

    result = step(on_gpu(given(hvd.rank())))
    assert "CPU" in result.backing_device
    assert_array_equal(result, everyones().sum(0))


def test_the_gradient_of_an_unnamed_collective(mode):
    @mode
    def gradient(x, weights):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = total(x)
        return tape.gradient(y, x, output_gradients=weights)

    result = gradient(on_gpu(given(0, 1)), on_gpu(given(hvd.rank())))
    assert_array_equal(result, everyones().sum(0))


def test_a_disagreement_is_an_error_and_the_next_operation_works(mode, several_ranks):
    with pytest.raises(tf.errors.FailedPreconditionError, match="Mismatched unnamed") as raised:
        mode(total)(on_gpu(np.ones(1 + hvd.rank(), np.float32)))
    assert "STAGING" not in raised.value.message
    assert_array_equal(mode(total)(on_gpu(given(hvd.rank()))), everyones().sum(0))


def test_the_memory_of_a_dropped_operation_is_reused_only_after_it(delay_stream):
    kept = on_gpu(given(hvd.rank()))
    hvd.barrier()
    if hvd.rank() == 1:
        delay_stream()
    start(Request("allreduce", "dropped", (), hvd.Sum), [kept])
    for _ in range(3):  # A later start frees the operation, once that has been enqueued.
        time.sleep(0.01)
        hvd.barrier()
    fresh = [on_gpu(given(0, seed)) for seed in range(30)]
    total(kept).numpy()
    for seed, tensor in enumerate(fresh):
        assert_array_equal(tensor, given(0, seed))


def test_gradients_in_buckets(mode, monkeypatch):
    monkeypatch.setattr(buckets, "_LEAST_BYTES_ON_GPU", 1)
    sources = [tf.Variable(given(0)) for _ in range(3)]
    step = mode(lambda own: reduce_gradients(own, sources, Policy(op=hvd.Sum)))
    for first in (0, 3):
        totals = step([on_gpu(given(hvd.rank(), first + index)) for index in range(3)])
        for index, result in enumerate(totals):
            assert_array_equal(result, everyones(first + index).sum(0))


def test_the_gradient_of_a_large_cpu_variable_stays_off_the_gpu(mode):
    """A program puts a variable there because the GPU has no room for it."""
    with tf.device("CPU"):
        gradient = tf.identity(np.ones(2**20, np.float32))
        large = tf.Variable(gradient)
    sources = [tf.Variable(given(0)), large]

    @mode
    def step(own):
        totals = reduce_gradients(own, sources, Policy(op=hvd.Sum))
        for variable, gradient in zip(sources, totals, strict=True):
            variable.assign(gradient, read_value=False)

    own = [on_gpu(given(hvd.rank())), gradient]
    gc.collect()
    tf.config.experimental.reset_memory_stats("GPU:0")
    before = tf.config.experimental.get_memory_info("GPU:0")["current"]
    step(own)
    assert tf.config.experimental.get_memory_info("GPU:0")["peak"] - before < 2**20
    assert_array_equal(sources[0], everyones().sum(0))
    assert_array_equal(large, hvd.size())


def test_ranks_that_cannot_all_use_nccl_are_told_the_remedy(mode, several_ranks, monkeypatch):
    if hvd.rank() == 1:
        monkeypatch.setattr(gpu, "_can_use_gpu", lambda _: False)
    with pytest.raises(tf.errors.FailedPreconditionError, match="ROUNDEL_TENSORFLOW_STAGING=1"):
        mode(total)(on_gpu(given(hvd.rank())))


def test_init_does_not_claim_memory_growth_once_it_is_too_late(monkeypatch):
    on_gpu(given(0))
    monkeypatch.delenv("TF_FORCE_GPU_ALLOW_GROWTH")
    hvd.init()
    assert "TF_FORCE_GPU_ALLOW_GROWTH" not in os.environ


def test_a_v1_graph_stays_on_the_gpu():
    v1 = tf.compat.v1
    # The conftest's set_visible_devices and this must agree, as in the docs.
    config = v1.ConfigProto()
    config.gpu_options.visible_device_list = tf.config.get_visible_devices("GPU")[0].name.split(
        ":"
    )[-1]
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        x = v1.placeholder(tf.float32, [None, 5])
        results = [total(x), hvd.allgather(x)]
        options, trace = v1.RunOptions(output_partition_graphs=True), v1.RunMetadata()
        summed, gathered = session.run(results, {x: given(hvd.rank())}, options, trace)
    assert_array_equal(summed, everyones().sum(0))
    assert_array_equal(gathered, np.concatenate(everyones()))
    ours = [n for graph in trace.partition_graphs for n in graph.node if n.op.startswith("Roundel")]
    assert [node.device[-5:] for node in ours] == ["GPU:0"] * 4


def trainer(wrap):
    """A step whose model needs no cuBLAS, and its variables."""
    variables = [tf.Variable(given(0, seed)[0]) for seed in range(3)]

    @tf.function(autograph=False)
    def step(x):
        with tf.GradientTape() as tape:
            for variable in variables:
                x = tf.sin(x * variable)
        gradients = wrap(tape).gradient(x, variables)
        for variable, gradient in zip(variables, gradients, strict=True):
            variable.assign_sub(1e-4 * gradient)  # Larger steps amplify rounding errors.

    return step, variables


def test_a_training_step_sends_no_gradient_to_the_host():
    step, _ = trainer(hvd.DistributedGradientTape)
    nodes = placed_nodes(step, on_gpu(given(hvd.rank())[0]))
    places = {node.op: node.device for node in nodes if node.op.startswith("Roundel")}
    assert places.keys() == {"RoundelStartOnDevice", "RoundelWaitOnDevice"}
    assert all("GPU" in device for device in places.values())
    sent = [node for node in nodes if node.op.endswith("Send") and "GPU" in node.device]
    assert not [node.input for node in sent if node.attr["T"].type == tf.float32]


def test_training_equals_one_process(real_gpu):
    step, ours = trainer(lambda tape: hvd.DistributedGradientTape(tape, op=hvd.Sum))
    plain, theirs = trainer(lambda tape: tape)
    for seed in range(5):
        step(on_gpu(given(hvd.rank(), seed) / 9))
        plain(on_gpu(np.concatenate(everyones(seed)) / 9))
    assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize(
    ("target", "replacement", "cause"),
    [
        ("roundel.tensorflow._ops.gpu.cuda_built", lambda: False, "built without CUDA"),
        ("roundel.tensorflow._ops.gpu.Sum", 17, "17 is not an op"),
        ("ROUNDEL_TENSORFLOW_STAGING", "yes", None),
    ],
)
def test_staging_says_its_cause_once(monkeypatch, caplog, request, target, replacement, cause):
    (monkeypatch.setenv if target.isupper() else monkeypatch.setattr)(target, replacement)
    gpu._can_use_gpu.cache_clear()
    request.addfinalizer(gpu._can_use_gpu.cache_clear)
    for _ in range(2):
        result = total(on_gpu(given(hvd.rank())))
        assert "CPU" in result.backing_device
        assert_array_equal(result, everyones().sum(0))
    assert caplog.text.count("reduced through host memory") == bool(cause)
    assert (cause or "") in caplog.text


def test_a_full_gpu_is_an_error_and_no_reason_for_staging(monkeypatch):
    def find_no_memory(*_):
        raise tf.errors.ResourceExhaustedError(None, None, "no room for the fusion buffer")

    monkeypatch.setattr(gpu.ops, "roundel_start_on_device", find_no_memory)
    gpu._can_use_gpu.cache_clear()
    with pytest.raises(tf.errors.ResourceExhaustedError):
        total(on_gpu(given(hvd.rank())))
    monkeypatch.undo()
    assert "GPU" in total(on_gpu(given(hvd.rank()))).backing_device
