"""Turns values into bytes and back, without copying their arrays on the way.

The bytes are a line of JSON that describes the rest, a pickle, and that pickle's buffers.
"""

import collections
import contextlib
import copyreg
import io
import json
import mmap
import pickle
import types
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle

from roundel.common._types import Function

Reducers = Mapping[type, Function]
Pieces = list[memoryview]
Bytes = bytearray | mmap.mmap


def _dump(value: object, kind: type[pickle.Pickler], table: Reducers) -> Pieces:
    # A pickler reads the table from its class when it is made.
    pickler = type("Pickler", (kind,), {"dispatch_table": table})
    file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    pickler(file, 5, buffer_callback=buffers.append).dump(value)
    return [file.getbuffer(), *(buffer.raw() for buffer in buffers)]


def to_pieces(value: object, reducers: Reducers) -> Pieces:
    """Pickles the value. The pieces point into its arrays, so use them before it changes."""
    try:
        # Try plain pickle first. cloudpickle saves the script's classes by value, and loads them as
        # new classes, which are not the script's.
        pieces = _dump(value, pickle.Pickler, {**copyreg.dispatch_table, **reducers})
    except (pickle.PicklingError, AttributeError):
        table = collections.ChainMap(dict(reducers), cloudpickle.Pickler.dispatch_table)
        pieces = _dump(value, cloudpickle.Pickler, table)
    # A reducer sets this mark on a buffer's owner if loading copies the buffer anyway.
    header = [[len(piece), hasattr(piece.obj, "is_copied_on_load")] for piece in pieces]
    return [memoryview(json.dumps(header).encode() + b"\n"), *pieces]


def concatenated(pieces: Pieces, reused: bytearray | None = None) -> bytearray:
    """Concatenates the pieces into `reused`, if given: new memory costs more than the copy."""
    data, end = bytearray() if reused is None else reused, 0
    for piece in pieces:
        if end + len(piece) > len(data):
            del data[end:]
            data += piece
        else:
            memoryview(data)[end : end + len(piece)] = piece
        end += len(piece)
    del data[end:]
    return data


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        """A state names a public function by its private module, which may have moved since."""
        try:
            return super().find_class(module, name)
        except ModuleNotFoundError:
            if not module.startswith("roundel."):
                raise
            return super().find_class(module.partition("._")[0], name)


def from_bytes(data: Bytes) -> Any:
    """Unpickles what `to_pieces` made. The value shares no memory with `data`."""
    start = data.find(b"\n", 0) + 1
    parts: list[memoryview | bytearray] = []
    for length, is_copied in json.loads(data[:start]):
        part = memoryview(data)[start : start + length]
        parts.append(part if is_copied else bytearray(part))
        start += length
    return _Unpickler(io.BytesIO(parts[0]), buffers=parts[1:]).load()


def holds(value: object, is_sought: Callable[[object], bool]) -> bool:
    """Whether pickling the value would reach an object for which `is_sought` is true."""
    found = []

    class SearchingPickler(pickle.Pickler):
        def persistent_id(self, item: object) -> int | None:
            if isinstance(item, type | types.FunctionType | types.ModuleType):
                return 0
            if is_sought(item):
                found.append(item)
            return 0 if found or hasattr(item, "dtype") else None

    with contextlib.suppress(Exception):  # Saving it later reports what cannot be pickled.
        SearchingPickler(io.BytesIO(), 5).dump(value)
    return bool(found)
