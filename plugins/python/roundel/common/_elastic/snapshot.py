"""Turns values into bytes and back, without copying their arrays on the way.

The bytes are a line of JSON with the lengths of the rest, a pickle, and that pickle's buffers.
"""

import collections
import copyreg
import io
import json
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle

Reducers = Mapping[type, Callable[[Any], Any]]
Pieces = list[memoryview]


def _dump(value: Any, kind: Any, table: Any) -> Pieces:
    # A pickler reads the table from its class when it is made.
    pickler = type("Pickler", (kind,), {"dispatch_table": table})
    file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    pickler(file, 5, buffer_callback=buffers.append).dump(value)
    return [file.getbuffer(), *(buffer.raw() for buffer in buffers)]


def to_pieces(value: Any, reducers: Reducers) -> Pieces:
    """They refer to the value's own arrays, so use them before it changes."""
    try:
        # cloudpickle would save the script's classes, and those it loads are not the script's.
        pieces = _dump(value, pickle.Pickler, {**copyreg.dispatch_table, **reducers})
    except (pickle.PicklingError, AttributeError):
        table = collections.ChainMap(dict(reducers), cloudpickle.Pickler.dispatch_table)
        pieces = _dump(value, cloudpickle.Pickler, table)
    return [memoryview(json.dumps(list(map(len, pieces))).encode() + b"\n"), *pieces]


def joined(pieces: Pieces, reused: bytearray | None = None) -> bytearray:
    """New memory costs several times as much as the copy, so `reused` is overwritten."""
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


def from_bytes(data: bytearray) -> Any:
    """The value shares no memory with them."""
    start = data.index(b"\n") + 1
    parts = []
    for length in json.loads(data[:start]):
        parts.append(data[start : start + length])
        start += length
    return pickle.loads(parts[0], buffers=parts[1:])
