"""Reads the numbers that steer an optimizer, cheaply enough for each step."""

from roundel.common._keras.variables import anchor_of
from roundel.tensorflow._compat import is_eager_tensor
from roundel.tensorflow._graph.writes import last_write
from roundel.tensorflow._types import Variable


def value_of(hyperparameter: Variable | float, may_wait: bool) -> float | None:
    """Returns the number, or None if it is in a v1 graph, or on a GPU that we may not wait for."""
    if isinstance(hyperparameter, int | float):
        return hyperparameter
    handle = anchor_of(hyperparameter)
    read_at, value = getattr(handle, "_roundel_value", (None, None))
    if not is_eager_tensor(handle) or not (may_wait or "CPU" in handle.device):
        return None
    if read_at != (written := last_write(hyperparameter)):
        array = hyperparameter.numpy()
        value = float(array) if array.ndim == 0 else None
        handle._roundel_value = written, value
    return value
