"""Makes saves atomic, so that neither two ranks at once nor a crash can damage the file."""

from __future__ import annotations

import contextlib
import functools
import os
import uuid
from typing import TYPE_CHECKING

from roundel import _native
from roundel.common._types import Function, StrPath

if TYPE_CHECKING:
    from keras import Model

_ONE_FILE = (".keras", ".h5")


def _is_replaceable(path: str, options: dict[str, object]) -> bool:
    is_plain = options.get("overwrite", True) and options.get("zipped") is not False
    is_one_file = path.endswith(_ONE_FILE) and options.get("save_format") != "tf"
    is_local = "://" not in path and os.access(os.path.dirname(os.path.realpath(path)), os.W_OK)
    return bool(is_plain and is_one_file and is_local) and not os.path.isdir(path)


def atomic(save: Function) -> Function:
    """Wraps `Model.save` or `save_weights` to write a temporary file, and rename it."""

    @functools.wraps(save)
    def saving(model: Model, filepath: StrPath, *args: object, **options: object) -> object:
        path = os.fspath(filepath) if isinstance(filepath, str | os.PathLike) else ""
        if args or not (_native.is_initialized() and _is_replaceable(path, options)):
            return save(model, filepath, *args, **options)
        target = os.path.realpath(path)
        # Keras chooses the format by the end of the name.
        name = f".{uuid.uuid4().hex[:12]}.{os.path.basename(path)}"
        draft = os.path.join(os.path.dirname(target), name)
        try:
            result = save(model, draft, **options)
            os.replace(draft, target)
            return result
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.remove(draft)

    return saving
