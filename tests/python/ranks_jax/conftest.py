import jax
import pytest

import roundel.jax as hvd


@pytest.fixture(autouse=True)
def _in_step(engine):
    yield
    hvd.barrier()


@pytest.fixture(params=["eager", "jit"])
def mode(request):
    """A decorator."""
    return jax.jit if request.param == "jit" else lambda function: function
