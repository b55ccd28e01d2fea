"""Type aliases of the JAX adapter."""

from typing import Any, TypeAlias

PyTree: TypeAlias = Any
"""An array, or nested containers of arrays. Any class can be registered as such a container."""
