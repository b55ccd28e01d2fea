"""Fixtures for the suites that every rank of a job runs."""

import collections
import gc
import os
import zlib

import pytest

from roundel.common._lifecycle import init, size
from skips import pytest_make_collect_report, pytest_runtest_makereport  # noqa: F401

pytest.register_assert_rewrite("faults")


def has_slow_variants(item):
    """TensorFlow and JAX trace and compile each variant anew."""
    is_traced = item.path.parent.name in (
        "ranks_jax",
        "ranks_keras",
        "ranks_tensorflow",
        "ranks_strategy",
    )
    return is_traced or item.get_closest_marker("sampled")


def outside_the_samples(items):
    """A sample is a quarter of a test's variants, and at least one. It is the same in each run."""
    variants = collections.defaultdict(list)
    for item in items:
        if has_slow_variants(item) and not item.get_closest_marker("matrix"):
            variants[item.cls, item.function].append(item)
    for group in variants.values():
        # Every fourth would follow a parameter with two values.
        group.sort(key=lambda item: zlib.crc32(item.name.encode()))
        yield from group[max(1, len(group) // 4) :]


def pytest_collection_modifyitems(config, items):
    if not os.environ.get("TEST_MATRIX"):
        repeats = [item for item in items if item.get_closest_marker("matrix")]
        repeats += outside_the_samples(items)
        config.hook.pytest_deselected(items=repeats)
        items[:] = [item for item in items if item not in repeats]


def pytest_runtest_logreport(report):
    """`--durations` does not show the tests inside the jobs that run a suite."""
    if (path := os.environ.get("TEST_DURATIONS")) and report.when == "call":
        with open(path, "a") as file:
            print(f"{report.duration:.2f}", os.getpid(), report.nodeid, file=file)


def pytest_collection_finish():
    # The guards search all objects that are not frozen, and most are the frameworks' own.
    gc.freeze()


@pytest.fixture
def engine():
    init()
    assert size() == int(os.environ.get("EXPECTED_RANKS", size()))


@pytest.fixture
def several_ranks(engine):
    if size() == 1:
        pytest.skip("one rank cannot disagree")


@pytest.fixture(autouse=True)
def _tables_as_on_a_gpu(request):
    if os.environ.get("TEST_GPU_TABLES"):
        request.getfixturevalue("as_on_a_gpu")


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """TensorFlow's static tables stay on the CPU, but use the code for those on a GPU."""
    monkeypatch.setattr("roundel.tensorflow.sparse._tables._lies_on_gpu", lambda _: True)
