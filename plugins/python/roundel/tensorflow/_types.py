"""Names for TensorFlow's types, which mypy does not read."""

from typing import Any, TypeAlias

Tensor: TypeAlias = Any
