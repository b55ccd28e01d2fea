"""Every rank of a job runs these tests on a GPU, or as a rehearsal with JAX_PLATFORMS=cpu."""

import os

import jax
import pytest

import roundel.jax as hvd

PLATFORM = "cpu" if os.environ.get("JAX_PLATFORMS") == "cpu" else "gpu"


@pytest.fixture(autouse=True)
def device(engine):
    gpus = jax.local_devices(backend=PLATFORM)
    own = gpus[hvd.local_rank() % len(gpus)]
    # By default a GPU multiplies floats with 10 bits.
    with jax.default_device(own), jax.default_matmul_precision("highest"):
        yield own
        hvd.barrier()


@pytest.fixture(params=["eager", "jit"])
def mode(request):
    """A decorator."""
    return jax.jit if request.param == "jit" else lambda function: function
