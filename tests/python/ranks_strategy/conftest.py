"""Every rank of a job runs these tests. Making a strategy hooks saving, so they have their own."""

import pytest
import tensorflow as tf

import roundel.tensorflow as hvd

hvd.init()
tf.config.threading.set_intra_op_parallelism_threads(1)
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * hvd.size()
)


@pytest.fixture(autouse=True)
def _in_a_job(engine):
    pass


@pytest.fixture
def strategy():
    return hvd.MirroredStrategy()


@pytest.fixture(params=["eager", "function"])
def compiled(request):
    return (lambda f: f) if request.param == "eager" else tf.function


@pytest.fixture
def folder(tmp_path):
    """The same one on all ranks."""
    yield hvd.broadcast_object(tmp_path)
    hvd.barrier()
