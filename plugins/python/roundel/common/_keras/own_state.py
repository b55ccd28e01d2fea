"""The parts of a Keras model that each rank commits for itself."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from roundel.common._keras._compat import (
    global_seed_variables,
    move_seeds_to_variables,
    seed_variables,
)
from roundel.common._keras.arrays import to_numpy
from roundel.common._keras.layers import retrace
from roundel.common._keras.local import batch_statistics, local_weights
from roundel.common._keras.slots import slots_for
from roundel.common._keras.variables import is_of_table
from roundel.common._mirroring import attributes
from roundel.common._types import StateDict

if TYPE_CHECKING:
    import numpy as np
    from keras import Layer, Optimizer, Variable


def keep_seeds_in_variables(layers: Sequence[Layer]) -> None:
    """Moves Keras 2's seeds out of TensorFlow's kernels, where they cannot be saved."""
    for layer in layers if move_seeds_to_variables(layers) else ():
        retrace(layer)


def _write(variables: Sequence[Variable], values: Sequence[np.ndarray]) -> None:
    """The lists may differ in length, if the optimizer was not yet built when it was saved."""
    for variable, value in zip(variables, values, strict=False):
        variable.assign(value)


class OwnState:
    """Seeds, batch statistics, local weights, and the rank's part of a running `fit`."""

    def __init__(self, layers: list[Layer], optimizers: list[Optimizer], fit: StateDict) -> None:
        self._layers, self._optimizers, self._fit = layers, optimizers, fit

    def _local(self, with_statistics: bool = True) -> list[Variable]:
        local = [w for w in local_weights(self._layers, self._optimizers) if not is_of_table(w)]
        found = batch_statistics(self._layers) if with_statistics else []
        found += local
        for optimizer in self._optimizers if local else ():
            found += slots_for(optimizer, local)
        return found

    def capture(self) -> StateDict:
        groups = seed_variables(self._layers), global_seed_variables(False), self._local()
        return {"variables": [list(map(to_numpy, group)) for group in groups], "fit": self._fit}

    def apply(self, saved: StateDict) -> None:
        seeds, global_seed, local = saved["variables"]
        _write(seed_variables(self._layers), seeds)
        _write(global_seed_variables(bool(global_seed)), global_seed)
        _write(self._local(), local)
        attributes.refill(self._fit, saved["fit"])

    @contextlib.contextmanager
    def keeping_local_weights(self, with_statistics: bool) -> Iterator[None]:
        variables = self._local(with_statistics)
        values = list(map(to_numpy, variables))
        yield
        _write(variables, values)
