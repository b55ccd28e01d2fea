"""Controls the batches of a running `fit`, for which Keras has no public API."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from roundel.common._keras._compat import (
    SHUFFLE_COUNT,
    after_epochs,
    data_adapter_factory,
    drops_first_iterator,
    stacks_batches_on_jax,
)
from roundel.common._keras.arrays import to_numpy
from roundel.common._keras.fit.forwarding import Logs, overriding, replace_steps

if TYPE_CHECKING:
    from keras import Model


class Shuffles:
    """Resumes the shuffle order of Keras's data adapters, which a new `fit` would restart.

    Keras 3 seeds each shuffle with a count, which is saved. Keras 2 draws its orders in sequence.
    """

    def __init__(self) -> None:
        self._adapters: list[object] = []

    @contextlib.contextmanager
    def watching(self, model: Model, epochs_done: int) -> Iterator[None]:
        """Records the first data adapter that the body creates, which holds the training data."""
        module, name = data_adapter_factory(model)
        make = getattr(module, name)

        def noting(*args: object, **kwargs: object) -> object:
            if self._adapters:
                return make(*args, **kwargs)
            made = make(*args, **kwargs)
            if isinstance(made, type):  # Keras 2 asks for the class.
                return lambda *a, **k: self._note(after_epochs(made, epochs_done)(*a, **k))
            return self._note(made)

        with overriding(module, **{name: noting}):
            yield

    def _note(self, adapter: object) -> object:
        self._adapters.append(adapter)
        return adapter

    def drops_first_iterator(self) -> bool:
        return any(map(drops_first_iterator, self._adapters))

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
