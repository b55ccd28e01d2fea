"""`roundel.keras`, with the order of arguments that `horovod.tensorflow.keras` has."""

import importlib
from typing import Any

from roundel import keras as _keras
from roundel.keras import *  # noqa: F403
from roundel.tensorflow.keras._optimizer import DistributedOptimizer  # type: ignore[assignment]  # noqa: F401

# An import statement would find the name that the star has brought.
callbacks: Any = importlib.import_module("roundel.tensorflow.keras.callbacks")  # type: ignore[no-redef]

__all__ = _keras.__all__
