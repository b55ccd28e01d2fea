"""Loads the native ops of plugins/tensorflow."""

import contextlib
import ctypes
from pathlib import Path
from types import ModuleType

import tensorflow as tf

from roundel import _native
from roundel.tensorflow._compat import exclude_from_autograph
from roundel.tensorflow._xla.ffi import is_compiling


def _load() -> ModuleType:
    path = str(Path(_native.__file__).parent / "lib" / "libroundel_tensorflow.so")
    module: ModuleType = tf.load_op_library(path)
    find_problem = ctypes.CDLL(path).roundel_tensorflow_problem
    find_problem.restype = ctypes.c_char_p
    if problem := find_problem().decode():
        raise ImportError(
            f"Roundel needs TensorFlow 2.15 or later, and cannot use {tf.__version__}: {problem}"
        )
    return module


ops = _load()
# This package builds its graphs by hand, and AutoGraph warns of syntax that it does not know.
exclude_from_autograph("roundel")


def on_cpu() -> contextlib.AbstractContextManager[None]:
    """Places ops on the CPU: the kernels need host memory, and TensorFlow copies tensors there."""
    stays = tf.executing_eagerly() or is_compiling()
    return contextlib.nullcontext() if stays else tf.device("/device:CPU:0")
