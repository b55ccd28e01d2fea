"""Type aliases that belong to no framework."""

import os
from collections.abc import Callable
from typing import Any, TypeAlias

Capsule: TypeAlias = object
"""A DLPack capsule, through which a tensor passes between a framework and the engine."""

StrPath: TypeAlias = str | os.PathLike[str]

Function: TypeAlias = Callable[..., Any]
"""A framework's function or method that Roundel wraps, and whose arguments it passes on."""

Decorator: TypeAlias = Callable[[Function], Function]

StateDict: TypeAlias = dict[str, Any]
"""Saved state by name, in a layout that only its owner knows."""
