"""The code for tables on a GPU, with variables on the CPU."""

import pytest
import tensorflow as tf

from jobs import in_matrix
from tensorflow_gpu_tables import *  # noqa: F403

pytestmark = pytest.mark.usefixtures("as_on_a_gpu")


@pytest.fixture(params=["function", in_matrix("eager")])
def mode(request):
    """A decorator."""
    return (lambda f: f) if request.param == "eager" else tf.function(autograph=False)
