"""Scales a gradient, for the `horovod.*` modules; see common/_horovod.py."""

import jax
import jax.numpy as jnp


def scale_gradient(value: object, factor: float) -> object:
    if not isinstance(value, jax.Array) or not jnp.issubdtype(value.dtype, jnp.inexact):
        return value
    return jax.custom_gradient(lambda array: (array, lambda gradient: gradient * factor))(value)
