"""Runs a request through the native ops of plugins/tensorflow."""

import contextlib
import ctypes
import functools
import json
import logging
import operator
import re
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf
from tensorflow.python.autograph.core import config as autograph

from roundel import _native
from roundel.common._ops import Request
from roundel.tensorflow._flow import in_v1_graph, run_out_of_order

Tensor: TypeAlias = Any

_SCALES = ("prescale", "postscale")


def _load() -> Any:
    path = str(Path(_native.__file__).parent / "lib" / "libroundel_tensorflow.so")
    module = tf.load_op_library(path)
    find_problem = ctypes.CDLL(path).roundel_tensorflow_problem
    find_problem.restype = ctypes.c_char_p
    if problem := find_problem().decode():
        raise ImportError(
            f"Roundel needs TensorFlow 2.15 or later, and cannot use {tf.__version__}: {problem}"
        )
    return module


ops = _load()
# This package builds its graphs by hand, and AutoGraph warns of syntax that it does not know.
autograph.CONVERSION_RULES = (autograph.DoNotConvert("roundel"), *autograph.CONVERSION_RULES)


class Started(NamedTuple):
    request: Request
    tensors: list[Tensor]
    encoded: Tensor
    ticket: Tensor
    buffers: list[Tensor]
    is_independent: bool


def on_cpu() -> Any:
    """The kernels work on host memory, to which TensorFlow copies other tensors."""
    return contextlib.nullcontext() if tf.executing_eagerly() else tf.device("/device:CPU:0")


@functools.cache
def _tell_of_staging() -> None:
    if tf.config.get_visible_devices("GPU"):
        logging.getLogger("roundel").warning(
            "roundel: TensorFlow's GPU tensors are reduced through host memory and not by NCCL, "
            "since TensorFlow gives ops no access to its CUDA stream"
        )


def refuse_compilation(kind: str) -> None:
    if tf.__internal__.get_enclosing_xla_context() is not None:
        raise NotImplementedError(
            f"Roundel's {kind} cannot run under jit_compile=True. With Keras, pass "
            "jit_compile=False to compile(). In your own loop, compile a function that returns the "
            "gradients, and reduce or apply them outside it"
        )


def _integer(value: Any, argument: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{argument} must be an integer, not {value!r}") from None


def _encode(request: Request, **more: Any) -> Any:
    fields = {**request._asdict(), **more}
    for field in _SCALES:
        [fields[field]] = struct.unpack("q", struct.pack("d", fields[field]))
    fields["name"] = request.name or ""
    return tf.constant(np.frombuffer(json.dumps(fields).encode(), np.uint8))


_encode_eagerly = functools.lru_cache(maxsize=1024)(_encode)


def decode(encoded: Tensor) -> Request:
    """For the gradient of an op, which may have come from a SavedModel."""
    fields = json.loads(tf.get_static_value(encoded).tobytes())
    for field in _SCALES:
        [fields[field]] = struct.unpack("d", struct.pack("q", fields[field]))
    fields.update(ranks=tuple(fields["ranks"]), name=fields["name"] or None)
    return Request(**{field: fields[field] for field in Request._fields})


def scoped(name: str | None, ignore_name_scope: bool) -> str | None:
    """In a tf.function a name is within the name scope. In a v1 graph, start() sees to that."""
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r}")
    if not name or tf.executing_eagerly():
        return name
    if in_v1_graph():
        return f"/{name}" if ignore_name_scope else name.lstrip("/")
    scope = "" if ignore_name_scope else tf.compat.v1.get_default_graph().get_name_scope()
    return f"{scope}/{name}" if scope else name


def start(
    request: Request, tensors: Sequence[Tensor], independent: bool = False, advice: str = ""
) -> Started:
    """An independent operation's wait keeps no place among a function's side effects."""
    _tell_of_staging()
    tensors = [tf.convert_to_tensor(tensor) for tensor in tensors]
    request = request._replace(
        op=_integer(request.op, "op"), root=_integer(request.root, "root_rank")
    )
    if tf.executing_eagerly():
        encoded = _encode_eagerly(request)
        ticket, buffers = ops.roundel_start(encoded, tensors)
        return Started(request, tensors, encoded, ticket, buffers, False)

    refuse_compilation(request.kind)
    by_node = in_v1_graph()
    graph = tf.compat.v1.get_default_graph()
    independent &= not by_node and getattr(graph, "experimental_acd_manager", None) is not None
    node, scope = "Roundel" + request.kind.capitalize(), contextlib.nullcontext()
    if by_node and request.name:
        node = re.sub(r"^[^A-Za-z0-9.]|[^A-Za-z0-9_./-]|/$", ".", request.name.lstrip("/")) or node
        scope = graph.name_scope(None) if request.name.startswith("/") else scope
    with on_cpu(), scope:
        encoded = _encode(
            request,
            by_node=by_node,
            takes_turns=not by_node,
            yields=by_node or independent,
            advice=advice,
        )
        ticket, buffers = ops.roundel_start(encoded, tensors, name=node)
    return Started(request, tensors, encoded, ticket, buffers, independent)


def _result_shapes(started: Started) -> list[Any]:
    kind, shapes = started.request.kind, [tensor.shape for tensor in started.tensors]
    if kind in ("allreduce", "broadcast", "join"):
        return shapes
    return [shape if shape.rank is None else [None, *shape.as_list()[1:]] for shape in shapes]


def wait(started: Started) -> Any:
    """Gives the results. A barrier gives its op, or None when eager."""
    with on_cpu():
        results = ops.roundel_wait(started.encoded, started.ticket, started.buffers)
    if tf.executing_eagerly() or not started.tensors:
        return results
    for buffer, tensor in zip(started.buffers, started.tensors, strict=True):
        buffer.set_shape(tensor.shape)
    for result, shape in zip(results, _result_shapes(started), strict=True):
        result.set_shape(shape)
    if started.is_independent:
        run_out_of_order(results[0])
    return results


def run(request: Request, tensors: Sequence[Tensor]) -> list[Tensor]:
    if not tensors:
        return []
    results: list[Tensor] = wait(start(request, tensors, independent=True))
    return results
