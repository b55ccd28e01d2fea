"""Turns a model with sharded tables into one that serves without Roundel."""

from __future__ import annotations

from typing import TYPE_CHECKING

from roundel.keras._backends.active import backend, keras

if TYPE_CHECKING:
    from keras import Model


def to_local(model: Model, *, root_rank: int | None = None, dtype: str = "float32") -> Model | None:
    """Copies a model, with stock layers and operators in place of its tables. All ranks call it.

    The copy predicts what the model does now, and its `export` and `save` need no Roundel to load.
    A key that a dynamic table does not have gives zeros.

    Args:
        model: A model or layer that is built.
        root_rank: The only rank that gets the copy. By default all do.
        dtype: How the copy stores rows: "float32", "float16", or "int8" with a scale for each row.

    Returns:
        The copy, which is not compiled, or None on the ranks other than `root_rank`.

    Raises:
        ValueError: An argument is invalid, the model is not built, or a value does not fit `dtype`.
        NotImplementedError: Keras's back end is not TensorFlow.
    """
    if keras.backend.backend() != "tensorflow":
        raise NotImplementedError("to_local needs Keras's TensorFlow back end")
    return backend.local_copy(model, root_rank, dtype)
