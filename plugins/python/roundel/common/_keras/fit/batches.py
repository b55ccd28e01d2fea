"""Controls the batches of a running `fit`, for which Keras has no public API."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from roundel.common._keras._compat import DATA_ADAPTERS, SHUFFLE_COUNT, stacks_batches_on_jax
from roundel.common._keras.arrays import to_numpy
from roundel.common._keras.fit.forwarding import Logs, overriding, replace_steps

if TYPE_CHECKING:
    from keras import Model


class Shuffles:
    """Saves and restores the count with which Keras 3 seeds shuffles, and which `fit` resets."""

    def __init__(self) -> None:
        self._adapters: list[object] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Records the first data adapter that the body creates, which holds the training data."""
        if (module := sys.modules.get(DATA_ADAPTERS)) is None:
            yield
            return
        make = module.get_data_adapter

        def noting(*args: object, **kwargs: object) -> object:
            adapter = make(*args, **kwargs)
            self._adapters = self._adapters or [adapter]
            return adapter

        with overriding(module, get_data_adapter=noting):
            yield

    def count(self) -> int | None:
        return getattr(self._adapters[0], SHUFFLE_COUNT, None) if self._adapters else None

    def resume_from(self, count: int | None) -> None:
        if count is not None and self.count() is not None:
            setattr(self._adapters[0], SHUFFLE_COUNT, count)


def skip_batches(model: Model, batches: int, logs: Logs) -> None:
    """Makes `fit` read this many batches without training on them. It gets `logs` for each."""
    per_step = int(to_numpy(model.steps_per_execution))
    are_stacked = stacks_batches_on_jax()

    def read(*arguments: Any) -> object:
        *jax_state, source = arguments
        if not list(itertools.islice(source, 1 if jax_state and are_stacked else per_step)):
            raise StopIteration
        return (logs, *jax_state) if jax_state else logs

    replace_steps(model, -(-batches // per_step), read)
