"""PyTorch's own tests of a back end, from its wheel. ci/test-torch-suite runs this.

WORLD_SIZE gives the number of ranks. With TEST_BACKEND=gloo it shows what gloo does.
"""

import multiprocessing
import os
from unittest import mock

# The suite chooses its tests as it is imported, and Roundel must pass those that gloo gets.
os.environ["BACKEND"] = "gloo"

from torch.testing._internal.distributed import distributed_test as suite

suite.BACKEND = os.environ.get("TEST_BACKEND", "roundel")


class TestBackend(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        # Spawned ranks would import PyTorch again for each test.
        self._start_processes(multiprocessing.get_context("fork").Process)

    def _test_accumulate_gradients_no_sync(self, *args, **kwargs):
        # It builds no model for a name that it does not know. The group stays the same.
        with mock.patch.object(suite, "BACKEND", "gloo"):
            super()._test_accumulate_gradients_no_sync(*args, **kwargs)
