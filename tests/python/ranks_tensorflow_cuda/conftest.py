"""Every rank of a job runs these tests, on a real GPU or on the stand-in.

On the stand-in TensorFlow's own GPU kernels do nothing, but its copies, streams, allocator and
placement are real. So the tests that are to run there compute on the CPU.
"""

import ctypes
import os

import pytest
import tensorflow as tf

import roundel.tensorflow as hvd

IS_FAKE = "stand_in" in os.environ.get("ROUNDEL_CUDA_PLUGIN", "")
if IS_FAKE:
    os.environ["XLA_FLAGS"] = "--xla_gpu_enable_command_buffer="  # It has no CUDA graphs.

hvd.init()
gpus = tf.config.list_physical_devices("GPU")
own = gpus[hvd.local_rank() % len(gpus)]
tf.config.set_visible_devices(own, "GPU")


@pytest.fixture(autouse=True)
def _in_a_job(engine):
    pass


@pytest.fixture
def real_gpu():
    if IS_FAKE:
        pytest.skip("the fake GPU runs none of TensorFlow's kernels")


@pytest.fixture
def delay_stream():
    """A function that keeps TensorFlow's stream busy for a while, and returns at once."""

    def on_stand_in():
        tf.sin(1.0)
        ctypes.CDLL(os.environ["ROUNDEL_CUDA_PLUGIN"]).stand_in_delay_kernels()

    def on_gpu():
        x = tf.eye(8192)
        for _ in range(30):
            x @= x

    return on_stand_in if IS_FAKE else on_gpu


@pytest.fixture(params=["eager", "function"])
def mode(request):
    """A decorator."""
    return (lambda f: f) if request.param == "eager" else tf.function(autograph=False)
