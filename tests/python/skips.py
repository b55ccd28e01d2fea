"""Under CI, a test may be skipped only for a reason that is listed here."""

import os

import pytest

# These tests are for another number of ranks, back end or version than the job's, and run there.
FOR_ANOTHER_JOB = {
    "one rank cannot disagree",
    "it names rank 2",
    "its table is large",
    "it holds up one thread",
    "it has the route",
    "it has one way",
    "it is refused",
    "it works there",
    "the others can",
    "the fake GPU runs none of TensorFlow's kernels",
    "only a GPU overlaps, from JAX 0.11 on",
    "it is about JAX",
    "it is about PyTorch",
    "it is about roundel.tensorflow",
    "it needs TensorFlow",
    "lookups need TensorFlow",
    "datasets need TensorFlow",
    "ranks_tensorflow has its tests",
    "Keras refuses it",
    "Keras 2 lacks this",
    "Keras 2 tries, and gets an error",
    "Keras 3 has no aggregate_gradients",
    "Keras 3 has no legacy optimizers",
    "roundel.keras serves Keras 3 here",
    "PyTorch's C++ code bypasses the fake GPU",
}
FOR_ANOTHER_BACK_END = {"NCCL chooses the order", "the engine holds the copy on the GPU"}
"""Those of the C++ tests, whose sources test_skips.py reads."""
FOR_NEWER_FRAMEWORKS = {
    "it scales only on GPUs",
    "this PyTorch scales only on GPUs",
    "this PyTorch's compiler is too old",
    "this PyTorch has no FSDP2",
    "this PyTorch cannot clip sparse gradients",
    "its XLA has no FFI",
    "its compiler removes the hooks of steps",
    "needs PyTorch 2.5",
    "this PyTorch sorts a group's ranks",
    "this PyTorch monitors only gloo's barriers",
}


def fail_if_unexpected(report):
    """Turns the report of a skip into that of a failure."""
    if not (report.skipped and os.environ.get("TEST_STRICT")) or hasattr(report, "wasxfail"):
        return report
    reason = report.longrepr[2].removeprefix("Skipped: ")
    is_oldest = bool(os.environ.get("TEST_OLDEST"))
    if reason not in FOR_ANOTHER_JOB and not (is_oldest and reason in FOR_NEWER_FRAMEWORKS):
        report.outcome, report.longrepr = "failed", f"unexpected skip: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_if_unexpected((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_if_unexpected((yield))
