"""The ranks' inputs, and where a function's ops run."""

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

import roundel.tensorflow as hvd

ROWS = 12


def given(rank, seed=0):
    return np.random.default_rng([rank, seed]).integers(1, 9, (ROWS, 5)).astype(np.float32)


def everyones(seed=0):
    return np.stack([given(rank, seed) for rank in range(hvd.size())])


def on_gpu(array):
    with tf.device("GPU"):
        return tf.identity(array)


def placed_nodes(function, *arguments):
    """Makes the function's first call, and returns the nodes of its graphs on all devices."""
    context.enable_run_metadata()
    try:
        # Once it has been enabled, TensorFlow keeps the graphs of other functions for the next op.
        tf.function(lambda: tf.constant(0))()
        context.export_run_metadata()
        function(*arguments)
        graphs = context.export_run_metadata().function_graphs
    finally:
        context.disable_run_metadata()
    return [node for each in graphs for part in each.partition_graphs for node in part.node]
