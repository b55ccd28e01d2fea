"""`roundel.keras`, with the order of arguments that `horovod.tensorflow.keras` has."""

import importlib

from roundel import keras as _keras
from roundel.keras import *  # noqa: F403
from roundel.tensorflow.keras._optimizer import DistributedOptimizer  # type: ignore[assignment]  # noqa: F401

# `from . import callbacks` would find the name that the star import has just bound.
callbacks = importlib.import_module("roundel.tensorflow.keras.callbacks")

__all__ = _keras.__all__
