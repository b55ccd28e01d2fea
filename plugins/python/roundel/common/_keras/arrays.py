"""Converts the values of any back end to NumPy arrays."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import torch
    from keras import Variable


def _of_torch(tensor: torch.Tensor) -> np.ndarray:
    """Widens bfloat16, which PyTorch cannot give to NumPy."""
    tensor = tensor.detach().cpu()
    return (tensor.float() if "bfloat16" in str(tensor.dtype) else tensor).numpy()


def to_numpy(value: Any) -> np.ndarray:
    """Returns a copy of a variable, a tensor or a number."""
    if hasattr(value, "detach"):
        return np.array(_of_torch(value))
    return np.array(value.numpy() if hasattr(value, "numpy") else value)


def view_of(variable: Variable) -> np.ndarray:
    """Returns the variable's value, without a copy if it is in host memory."""
    value = getattr(variable, "value", variable)
    value = variable if callable(value) else value
    if hasattr(value, "detach"):
        return _of_torch(value)
    if hasattr(value, "read_value"):
        value = value.read_value()
        return np.asarray(value if value.shape.rank else value.numpy())
    return np.asarray(value)
