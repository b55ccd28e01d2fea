"""Where tables and their ops are placed, and what goes to the host."""

import numpy as np
import tensorflow as tf
from numpy.testing import assert_array_equal

import roundel.tensorflow as hvd
import roundel.tensorflow.sparse as sok
from gpu_values import given, on_gpu, placed_nodes
from roundel.tensorflow._ops import gpu
from roundel.tensorflow._tables import gpu_exchange


def test_only_static_tables_without_a_fused_optimizer_lie_on_the_gpu(monkeypatch):
    table = sok.Variable(given(0))
    assert "GPU" in table.handle.device
    assert_array_equal(sok.gather(table)[1], given(0))
    others = [sok.Variable(given(0), optimizer=sok.SGD()), sok.DynamicVariable(2)]
    with tf.device("CPU"):
        others.append(sok.Variable(given(0)))
    monkeypatch.setattr(gpu, "_can_use_gpu", lambda _: False)
    others.append(sok.Variable(given(0)))
    assert all("CPU" in other.handle.device for other in others)


def test_keys_travel_on_the_gpu_and_keep_their_bits(mode):
    keys = np.array([0, 1, 2**40, 2**63 - 1])  # The last is a NaN as a float.
    send = mode(lambda own: gpu_exchange.send_keys(own, tf.constant([4] * hvd.size())))
    arrived, _ = send(on_gpu(np.tile(keys - hvd.rank(), hvd.size())))
    assert "GPU" in arrived.backing_device
    assert_array_equal(arrived, np.concatenate([keys - rank for rank in range(hvd.size())]))


def test_a_rank_that_gets_no_gradient_merges_none():
    """The kernels' checks of their arguments run on the fake GPU too."""
    keys, rows = on_gpu(np.zeros(0, np.int64)), on_gpu(np.zeros((0, 3), np.float32))
    assert [part.shape for part in gpu_exchange._merge(keys, rows)] == [(0,), (0, 3)]


def test_a_training_step_sends_no_row_or_gradient_to_the_host():
    tables = [
        sok.Variable(given(0), padding_id=0),
        sok.Variable(given(1), placement="rank:0"),
        sok.Variable(given(2), placement="replicated"),
    ]

    optimizer = hvd.DistributedOptimizer(tf.keras.optimizers.SGD(0.1))
    optimizer.build(tables)

    def train(ids, weights):
        with tf.GradientTape() as tape:
            tape.watch(weights)
            combiners, halved = ["sum", "mean", "sqrtn"], hvd.Compression.fp16
            rows = sok.lookup_sparse(tables, [ids] * 3, [None, None, weights], combiners)
            rows.append(sok.all2all_dense_embedding(tables[0], ids, compression=halved))
        *gradients, of_weights = tape.gradient(rows, [*tables, weights])
        optimizer.apply_gradients(zip(gradients, tables, strict=True))
        return of_weights

    # The step is placed but not run, since on the fake GPU its counts would be garbage.
    step = tf.function(
        lambda runs, ids, weights: tf.cond(runs, lambda: train(ids, weights), lambda: weights),
        [tf.TensorSpec([], tf.bool), tf.TensorSpec([None, 5], tf.int64), tf.TensorSpec([None, 5])],
        autograph=False,
    )
    nodes = placed_nodes(step, False, on_gpu(given(0).astype(np.int64)), on_gpu(given(0)))
    on_host = {node.op for node in nodes if "CPU" in node.device and node.op[0] != "_"}
    assert on_host - {"Const", "Identity", "NoOp"} == {
        "RoundelSparse",
        "RoundelStart",
        "RoundelWait",  # For the two counts that tell whether a joined rank would miss an edit.
        "RoundelWaitBlocking",
    }
    assert {"Unique", "RoundelStartOnDevice", "ResourceGather"} <= {node.op for node in nodes}
    sent = [node for node in nodes if node.op.endswith("Send") and "GPU" in node.device]
    floats = [node.input[0] for node in sent if node.attr["T"].type in (tf.float32, tf.float16)]
    assert not [name for name in floats if "/ctrl/" not in name]  # Those carry only an order.
