"""Names the gradients of unnamed collectives.

Unnamed collectives pair across ranks by their order, but their gradients cannot. Ranks that use
different results compute different gradients, and the graph of a gradient may have no order.
"""

import contextlib
import contextvars
import itertools
from collections.abc import Iterator

import tensorflow as tf

from roundel.common._ops import Request
from roundel.tensorflow._compat import capture
from roundel.tensorflow._graph.call_hooks import function_graph, note_on
from roundel.tensorflow._graph.control_flow import in_v1_graph
from roundel.tensorflow._types import Tensor
from roundel.tensorflow._xla.ffi import counter

_PREFIX = "roundel.gradient"

# The forward call's op handle, and a count of the collectives that its gradient has started.
_forward = contextvars.ContextVar[tuple[Tensor, Iterator[int]] | None]("forward", default=None)


@contextlib.contextmanager
def gradient_of_started(forward: Request, op_handle: Tensor) -> Iterator[None]:
    """Marks the collectives inside as the gradient of this call, if the call is unnamed.

    In a v1 graph no call is, since every node has a name.
    """
    is_unnamed = (forward.name or f"{_PREFIX}.").startswith(f"{_PREFIX}.") and not in_v1_graph()
    token = _forward.set((op_handle, itertools.count()) if is_unnamed else None)
    try:
        yield
    finally:
        _forward.reset(token)


def name_if_gradient(request: Request) -> tuple[Request, Tensor | None]:
    """Names the request if it is part of an unnamed call's gradient.

    It also returns the forward call's position, or None. The op completes the name from that.
    """
    if (forward := _forward.get()) is None:
        return request, None
    op_handle, numbers = forward
    return request._replace(name=request.name or f"{_PREFIX}.{next(numbers)}"), op_handle[1]


def with_position(encoded: Tensor, position: Tensor | None) -> Tensor:
    """Appends the position, as read_request in plugins/tensorflow/ops.cpp expects it."""
    if position is None:
        return encoded
    with tf.device("/device:CPU:0"):
        suffix = tf.reshape(tf.bitcast(position, tf.uint8), [-1])
        return tf.concat([encoded, tf.zeros([1], tf.uint8), suffix], 0)


def without_position(encoded: Tensor) -> bytes:
    if tf.is_symbolic_tensor(encoded) and encoded.op.type == "ConcatV2":
        encoded = encoded.op.inputs[0]
    return bytes(tf.get_static_value(encoded)).partition(b"\0")[0]


class CallSite:
    """Identifies an unnamed call under XLA, which has no op handles."""

    def __init__(self, forward: Request) -> None:
        self._graph = function_graph()
        places = note_on(self._graph, "_roundel_places", {})
        places[forward.ranks] = places.get(forward.ranks, 0) + 1
        self.name = f"roundel.unnamed call {places[forward.ranks]}"
        """The name is unique within one call of one function."""
        self._handle = capture(tf.compat.v1.get_default_graph(), counter(forward.ranks).handle)
        self._position = self._count() + 1
        tf.raw_ops.AssignVariableOp(resource=self._handle, value=self._position)

    def _count(self) -> Tensor:
        return tf.raw_ops.ReadVariableOp(resource=self._handle, dtype=tf.int64)

    def calls_since(self) -> Tensor | None:
        """Returns how many unnamed calls have run since this one.

        Within the same function it returns None, since the name identifies the call there.
        """
        return None if function_graph() is self._graph else self._count() - self._position
