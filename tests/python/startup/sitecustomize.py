"""Shortens the frameworks' imports. jobs.py puts it on the path of each job."""

import gc
import sys

# An import makes many objects, and next to no garbage.
gc.set_threshold(100_000)

# Keras imports these if it can, and only the examples use them.
if not any("/examples/" in word for word in sys.orig_argv):
    sys.modules.update(dict.fromkeys(["pandas", "scipy.signal", "sklearn"]))
