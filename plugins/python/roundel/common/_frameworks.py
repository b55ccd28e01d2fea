"""Raises a clear error if a framework is missing or too old, before an adapter uses it."""

import importlib
import re

_OLDEST = {"torch": (2, 1), "tensorflow": (2, 15), "jax": (0, 6), "keras": (2, 15)}


def require(name: str) -> None:
    oldest = ".".join(map(str, _OLDEST[name]))
    remedy = f"pip install --upgrade '{name}>={oldest}'. Roundel needs no rebuild after that"
    try:
        framework = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if name == "keras" and (error.name or "").partition(".")[0] in _OLDEST.keys() - {name}:
            remedy = "install that, or set KERAS_BACKEND to tensorflow, torch or jax"
            message = f"Keras lacks its back end, {error.name}: {remedy}"
            raise ModuleNotFoundError(message, name=error.name) from None
        if error.name != name:
            raise
        raise ModuleNotFoundError(f"roundel.{name} needs {name}: {remedy}", name=name) from None
    version = str(getattr(framework, "__version__", ""))
    numbers = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if numbers and numbers < _OLDEST[name]:
        raise ImportError(f"roundel.{name} cannot use {name} {version}: {remedy}", name=name)
