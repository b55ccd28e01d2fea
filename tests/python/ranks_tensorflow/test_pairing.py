"""Operations never pair by accident."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import roundel.tensorflow as hvd


@pytest.mark.parametrize("is_mirrored", [False, True])
def test_batch_norms_in_different_branches_are_refused(compiled, several_ranks, is_mirrored):
    heads = [hvd.SyncBatchNormalization(name=f"head_{index}") for index in range(2)]
    if is_mirrored:
        hvd.mirror([head for head in heads if head(tf.ones([1, 2])) is not None])
    with pytest.raises(tf.errors.InvalidArgumentError, match="must run the same ones"):
        compiled(lambda: heads[min(hvd.rank(), 1)](tf.ones([3, 2]), training=True))()


@pytest.mark.parametrize("others", ["before", "after", "both, and mirrored"])
def test_one_rank_may_have_made_other_batch_norms(compiled, others):
    name = "norm" if others == "after" else f"norm_{hvd.rank()}"
    layer = hvd.SyncBatchNormalization(momentum=0, name=name)
    layer(tf.ones([1, 2]))
    if hvd.rank() == 0 and others != "before":
        hvd.SyncBatchNormalization()
    if "mirrored" in others:
        hvd.mirror(layer)
    compiled(lambda: layer(tf.fill([3, 2], float(hvd.rank())), training=True))()
    assert_allclose(layer.moving_mean.numpy(), (hvd.size() - 1) / 2)


def test_gradients_pair_after_a_join_that_left_the_ranks_with_different_counts(compiled):
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = hvd.allreduce(hvd.allreduce(x) * (1.0 + hvd.rank()))
        return tape.gradient(loss, x)

    for _ in range(hvd.rank()):
        hvd.allreduce(1.0)
    hvd.join()
    assert_allclose(compiled(gradient)(tf.ones([])), (hvd.size() + 1) / 2)


def test_the_gradients_of_one_function_may_run_in_any_order():
    """Each rank's gradients are ready in another order."""

    @tf.function(autograph=False)
    def totals(inputs):
        outputs = [hvd.allreduce(x, op=hvd.Sum) for x in inputs]
        for index in range(len(inputs)):
            for _ in range(20 * ((index + hvd.rank()) % 3)):
                outputs[index] = tf.sinh(tf.asinh(outputs[index]))
        return outputs

    inputs = [tf.ones(1000, tf.float64) for _ in range(6)]
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        loss = sum(index * total for index, total in enumerate(totals(inputs)))
    assert_allclose(np.array(tape.gradient(loss, inputs))[:, 0], np.arange(6) * hvd.size())
