"""Finds the Keras that the program uses, as `tf.keras` does, and the adapter for its back end."""

import importlib
import os
from types import ModuleType
from typing import Any

from roundel.common._frameworks import require
from roundel.common._keras.fit.hook import hook_fit

_ADAPTERS = ("tensorflow", "torch", "jax")

_is_legacy = os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True")
if not _is_legacy:
    require("keras")
keras: Any = importlib.import_module("tf_keras" if _is_legacy else "keras")

_name = keras.backend.backend()
if _name not in _ADAPTERS:
    raise ImportError(
        f"roundel.keras has no adapter for Keras's {_name} back end: set KERAS_BACKEND to "
        f"{' or '.join(_ADAPTERS)}"
    )
backend: ModuleType = importlib.import_module(f"roundel.keras._backends.on_{_name}")


def hook_keras() -> None:
    """Patches `fit`. It is called again later, since a program may also import `tf_keras`."""
    hook_fit(_name, backend.FIT)


hook_keras()
