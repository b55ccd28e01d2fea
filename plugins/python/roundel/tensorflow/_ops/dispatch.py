"""Runs a request through the native ops of plugins/tensorflow."""

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from roundel.common._ops import Request
from roundel.common._plugins.encoding import checked, encode
from roundel.tensorflow._compat import op_orderer
from roundel.tensorflow._graph.control_flow import in_v1_graph, run_out_of_order
from roundel.tensorflow._ops.compiled import run_compiled, start_compiled
from roundel.tensorflow._ops.gpu import stay_on_gpu
from roundel.tensorflow._ops.loader import on_cpu, ops
from roundel.tensorflow._ops.unnamed import name_if_gradient, with_position
from roundel.tensorflow._types import Tensor
from roundel.tensorflow._xla.ffi import is_compiling

_ON_HOST = ops.roundel_start, ops.roundel_wait_blocking, on_cpu
_ON_DEVICE = ops.roundel_start_on_device, ops.roundel_wait_on_device, contextlib.nullcontext


class StartedCollective(NamedTuple):
    marker: Tensor | tf.Operation
    """A control dependency on this runs after the start."""
    wait: Callable[[], Any]
    """Returns the results. For a barrier it returns the op, or None when eager."""


def _encode(request: Request, **more: object) -> Tensor:
    with tf.device("/device:CPU:0"):
        return tf.constant(np.frombuffer(encode(request, **more).encode(), np.uint8))


_encode_eagerly = functools.lru_cache(maxsize=1024)(_encode)


def scoped(name: str | None, ignore_name_scope: bool) -> str | None:
    """Prefixes the name with a tf.function's name scope. In a v1 graph, `start` does that."""
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r}")
    if not name or tf.executing_eagerly():
        return name
    if in_v1_graph():
        return f"/{name}" if ignore_name_scope else name.lstrip("/")
    scope = "" if ignore_name_scope else tf.compat.v1.get_default_graph().get_name_scope()
    return f"{scope}/{name}" if scope else name


def start(
    request: Request,
    tensors: Sequence[Tensor],
    independent: bool = False,
    advice: str = "",
    rows: Sequence[Tensor] | None = None,
    overlaps: bool = False,
    on_host: bool = False,
) -> StartedCollective:
    """Starts the collective.

    If it is `independent`, its wait is not ordered among the function's other side effects. XLA
    needs the `rows` of an allgather's results if the ranks have different numbers of them. It
    ends the collective before it goes on, unless that is an allreduce which `overlaps`.
    Outside XLA, `on_host` keeps the results out of a GPU's memory.
    """
    tensors = [tf.convert_to_tensor(tensor) for tensor in tensors]
    request, position = name_if_gradient(checked(request))
    if is_compiling():
        if overlaps:
            return StartedCollective(*start_compiled(request, tensors, advice))
        results = run_compiled(request, tensors, rows, advice)
        marker = results[0] if tensors else results
        return StartedCollective(marker, lambda: _with_shapes(request, tensors, results))
    on_gpu = not on_host and stay_on_gpu(tensors)
    start_op, wait_op, placed = _ON_DEVICE if on_gpu else _ON_HOST
    if tf.executing_eagerly():
        encoded = _encode_eagerly(request)
        op_handle, buffers = start_op(with_position(encoded, position), tensors)
        return StartedCollective(op_handle, lambda: wait_op(encoded, op_handle, buffers))

    by_node = in_v1_graph()
    graph = tf.compat.v1.get_default_graph()
    independent &= not by_node and op_orderer(graph) is not None
    node, scope = "Roundel" + request.kind.capitalize(), contextlib.nullcontext()
    if by_node and request.name:
        node = re.sub(r"^[^A-Za-z0-9.]|[^A-Za-z0-9_./-]|/$", ".", request.name.lstrip("/")) or node
        scope = graph.name_scope(None) if request.name.startswith("/") else scope
    yields = by_node or independent or position is not None
    if yields and not on_gpu:
        wait_op = ops.roundel_wait
    encoded = _encode(
        request, by_node=by_node, takes_turns=not by_node, yields=yields, advice=advice
    )
    with placed(), scope:
        op_handle, buffers = start_op(with_position(encoded, position), tensors, name=node)
    for buffer, tensor in zip(buffers, tensors, strict=True):
        buffer.set_shape(tensor.shape)

    def wait() -> Any:
        with placed():
            results = wait_op(encoded, op_handle, buffers)
        if independent and tensors:
            run_out_of_order(results[0])
        return _with_shapes(request, tensors, results)

    return StartedCollective(op_handle, wait)


def _with_shapes(request: Request, tensors: Sequence[Tensor], results: Any) -> Any:
    keeps_rows = request.kind in ("allreduce", "broadcast", "join")
    for tensor, result in zip(tensors, results if tensors else [], strict=True):
        shape = tensor.shape
        result.set_shape(shape if keeps_rows or shape.rank is None else [None, *shape[1:]])
    return results


def run(
    request: Request,
    tensors: Sequence[Tensor],
    rows: Sequence[Tensor] | None = None,
    on_host: bool = False,
) -> list[Tensor]:
    if not tensors:
        return []
    results: list[Tensor] = start(request, tensors, True, rows=rows, on_host=on_host).wait()
    return results
