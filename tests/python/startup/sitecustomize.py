"""Shortens the start and the exit of the tests' jobs. jobs.py puts it on their path."""

import gc
import sys

FRAMEWORKS = ["jax", "keras", "tensorflow", "torch", "roundel.torch"]


def is_being_imported(name):
    return getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False)


def freeze_the_frameworks(phase, _):
    """Their objects stay to the end, and each full collection would visit them all."""
    if phase == "start" and any(map(is_being_imported, FRAMEWORKS)):
        gc.freeze()


gc.callbacks.append(freeze_the_frameworks)

# The frameworks import these if they can. The examples run with them, and need some.
if not any("/examples/" in word for word in sys.orig_argv):
    sys.modules.update(dict.fromkeys(["pandas", "scipy.signal", "sklearn", "triton"]))
