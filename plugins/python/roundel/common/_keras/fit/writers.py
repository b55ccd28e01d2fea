"""Lets only one rank write each file of Keras's own callbacks."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from roundel.common._keras._compat import GET_FILE_PATH, SAVE_MODEL
from roundel.common._keras.fit.forwarding import overriding
from roundel.common._keras.layers import is_a

if TYPE_CHECKING:
    from keras import Model
    from keras.callbacks import Callback

_PATHS = {
    "ModelCheckpoint": "filepath",
    "CSVLogger": "filename",
    "TensorBoard": "log_dir",
    "BackupAndRestore": "backup_dir",
    "OrbaxCheckpoint": "directory",
}

Target = tuple[str, str]
"""A kind of callback, and where it writes."""


class SavesTables:
    """Marks the callback with which all ranks save together."""

    resume: bool

    def _begin_fit(self, model: Model, validates: bool) -> int:
        """Loads the model if it is to resume, and returns how many epochs it has finished."""
        raise NotImplementedError


def target_of(callback: Callback) -> Target | None:
    kind = next((kind for kind in _PATHS if is_a(callback, kind)), None)
    path = kind and getattr(callback, _PATHS[kind], None)
    if not (kind and path):
        return None
    return kind, str(path) if "://" in str(path) else os.path.realpath(path)


def saves_by_batch(callback: Callback) -> bool:
    return is_a(callback, "ModelCheckpoint") and getattr(callback, "save_freq", "epoch") != "epoch"


def writer_of(target: Target, by_rank: Mapping[int, Sequence[Target]], root: int) -> int:
    holders = [rank for rank, targets in by_rank.items() if target in targets]
    return root if root in holders else min(holders)


def _do_nothing(*_args: object, **_kwargs: object) -> None:
    return None


def _without_saving(callback: Callback, model: Model) -> contextlib.AbstractContextManager[None]:
    """Disables the writes. The callback still tracks `best`, which thus matches the writer's."""
    save, path_of = getattr(callback, SAVE_MODEL), getattr(callback, GET_FILE_PATH)

    def save_nothing(*args: object, **kwargs: object) -> None:
        muted = overriding(model, save=_do_nothing, save_weights=_do_nothing)
        with muted, overriding(callback, verbose=0, **{GET_FILE_PATH: without_folder}):
            save(*args, **kwargs)

    def without_folder(*args: object, **kwargs: object) -> str:
        """Drops the folder, since ranks that created it at the same time would fail."""
        return os.path.basename(str(path_of(*args, **kwargs)))

    return overriding(callback, **{SAVE_MODEL: save_nothing})


@contextlib.contextmanager
def silenced(callback: Callback, model: Model) -> Iterator[list[Callback]]:
    """Keeps a callback from writing, and yields a list of it, or an empty one to drop it.

    It is kept where possible, since a subclass may take part in collectives.
    """
    if is_a(callback, "ModelCheckpoint"):
        with _without_saving(callback, model):
            yield [callback]
    elif is_a(callback, "CSVLogger"):
        with overriding(callback, filename=os.devnull):
            yield [callback]
    elif is_a(callback, "TensorBoard"):
        with tempfile.TemporaryDirectory() as scratch, overriding(callback, log_dir=scratch):
            yield [callback]
    else:
        yield []
