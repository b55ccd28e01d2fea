"""Roundel: collectives for training on many GPUs. Import an adapter, such as `roundel.torch`."""

# ruff: noqa: E402
from roundel import _loading

_loading.load_native()

from roundel import _native
from roundel._run import run

__all__ = ["run"]

__version__: str = _native.version()
