"""Requests as the native ops of TensorFlow and XLA read them; see plugins/common/request.hpp."""

import json
import operator
import struct
from typing import Any

from roundel.common._ops import Request

_SCALES = ("prescale", "postscale")


def checked(request: Request) -> Request:
    """Converts the request's numbers to plain ones, and names the argument if that fails."""
    if request.name is not None and not isinstance(request.name, str):
        raise TypeError(f"name must be a string, not {request.name!r}")
    fields: dict[str, Any] = {}
    for field, argument in (("op", "op"), ("root", "root_rank")):
        try:
            fields[field] = operator.index(value := getattr(request, field))
        except TypeError:
            raise TypeError(f"{argument} must be an integer, not {value!r}") from None
    for field in _SCALES:
        try:
            fields[field] = float(value := getattr(request, field))
        except (TypeError, ValueError):
            raise TypeError(f"{field}_factor must be a number, not {value!r}") from None
    return request._replace(**fields)


def encode(request: Request, **more: object) -> str:
    fields = {**request._asdict(), **more}
    for field in _SCALES:
        [fields[field]] = struct.unpack("q", struct.pack("d", fields[field]))
    fields["name"] = request.name or ""
    return json.dumps(fields)


def decode(text: bytes) -> Request:
    fields = json.loads(text)
    for field in _SCALES:
        [fields[field]] = struct.unpack("d", struct.pack("q", fields[field]))
    fields.update(ranks=tuple(fields["ranks"]), name=fields["name"] or None)
    return Request(**{field: fields[field] for field in Request._fields})
