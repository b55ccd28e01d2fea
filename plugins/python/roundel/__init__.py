"""Roundel: collectives for training on many cards. Import an adapter, such as `roundel.torch`."""

from roundel import _native

__version__: str = _native.version()
