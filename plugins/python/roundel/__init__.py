"""Roundel: collectives for training on many GPUs. Import an adapter, such as `roundel.torch`."""

from roundel import _mpi4py, _native
from roundel._run import run

__all__ = ["run"]

__version__: str = _native.version()

_mpi4py.install()
