"""Makes tf.data's seeded shuffles go on after an elastic reset.

A shuffle gives each new iterator the next of its orders. So a commit holds how many it has given,
and a new process makes that many iterators, which read nothing.
"""

import itertools
import weakref
from collections.abc import Iterator, Mapping

import tensorflow as tf

from roundel.common._elastic.world import current_world
from roundel.common._types import Function
from roundel.tensorflow._compat import (
    in_input_pipeline,
    seeds_of_reshuffle,
    sources_of_each_pass,
    wrap_iterator_creation,
    wrap_shuffle,
)


class _Position:
    """How far one shuffle has come in its orders."""

    def __init__(self, due: int) -> None:
        self.due = due
        """The order that the next iterator must get."""
        self.made = 0
        self.iterator: weakref.ref[object] | None = None
        self.is_in_epoch = False
        """False once `fit` has ended the epoch in which the last iterator was made."""

    def is_read(self) -> bool:
        return self.iterator is not None and self.iterator() is not None

    def to_resume(self) -> int:
        """Returns the index of the shuffle order to resume from.

        An unfinished pass gets the same order again, so a script can skip the finished batches.
        """
        return self.due - (self.is_in_epoch and self.is_read())


def _shuffles_in(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    if hasattr(dataset, "_roundel_position"):
        yield dataset
    for source in sources_of_each_pass(dataset):
        yield from _shuffles_in(source)


class Shuffles:
    def __init__(self) -> None:
        self._positions: weakref.WeakValueDictionary[str, _Position] = weakref.WeakValueDictionary()
        self._unclaimed: dict[str, int] = {}
        """Saved positions of shuffles that the script has yet to make."""
        self._is_next_unread = False

    def capture(self) -> dict[str, int]:
        return {key: position.to_resume() for key, position in self._positions.items()}

    def apply(self, saved: Mapping[str, int], /) -> None:
        for key, due in saved.items():
            if (position := self._positions.get(key)) is None:
                self._unclaimed[key] = due
            else:
                position.due = max(position.due, due)  # A shuffle cannot go back.

    def end_epoch(self) -> None:
        """Reserves two shuffle orders per epoch, since `fit` sometimes makes an extra iterator.

        Epochs count even if one iterator spans them all, so that no order repeats after a reset.
        """
        for position in self._positions.values():
            position.due += position.is_read() and not position.is_in_epoch
            position.due += position.due % 2
            position.is_in_epoch = False

    def expect_unread_iterator(self) -> None:
        """Marks the next iterator as unused, so that the one after it gets the next order."""
        self._is_next_unread = True

    def noting(self, shuffle: Function) -> Function:
        def shuffle_and_note(*args: object, **kwargs: object) -> tf.data.Dataset:
            dataset = shuffle(*args, **kwargs)
            is_followed = tf.executing_eagerly() and current_world() is not None
            if is_followed and any(seeds := seeds_of_reshuffle(dataset)):
                # Shuffles with the same seeds pair from one process to the next by their order.
                keys = (f"{seeds} {number}" for number in itertools.count())
                key = next(key for key in keys if key not in self._positions)
                position = _Position(self._unclaimed.pop(key, 0))
                self._positions[key] = dataset._roundel_position = position
            return dataset

        return shuffle_and_note

    def catching_up(self, create: Function) -> Function:
        def catch_up_and_create(iterator: object, dataset: tf.data.Dataset) -> None:
            is_unread, self._is_next_unread = self._is_next_unread, False
            is_followed = self._positions and tf.executing_eagerly() and not in_input_pipeline()
            for shuffle in _shuffles_in(dataset) if is_followed else ():
                position = shuffle._roundel_position
                while position.made < position.due - is_unread:
                    create(object.__new__(type(iterator)), shuffle)
                    position.made += 1
                position.due = position.made = position.made + 1
                position.iterator, position.is_in_epoch = weakref.ref(iterator), True
            create(iterator, dataset)

        return catch_up_and_create


shuffles = Shuffles()
wrap_shuffle(shuffles.noting)
wrap_iterator_creation(shuffles.catching_up)
