"""Finds the Keras that the program uses, as `tf.keras` does, and the adapter for its back end."""

import importlib
import os
from typing import Any

_ADAPTERS = {"tensorflow": "roundel.keras._on_tensorflow", "torch": "roundel.keras._on_torch"}

_is_legacy = os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True")
keras: Any = importlib.import_module("tf_keras" if _is_legacy else "keras")

_name = keras.backend.backend()
if _name not in _ADAPTERS:
    raise ImportError(
        f"roundel.keras has no adapter for Keras's {_name} back end: set KERAS_BACKEND to "
        f"{' or '.join(_ADAPTERS)}"
    )
backend: Any = importlib.import_module(_ADAPTERS[_name])
