"""The values of tables on a real GPU."""

import pytest

from tensorflow_gpu_tables import *  # noqa: F403

pytestmark = pytest.mark.usefixtures("real_gpu")
