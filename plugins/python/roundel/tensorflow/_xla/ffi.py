"""Calls the handlers of plugins/xla from a function with jit_compile=True.

TensorFlow has no public way to do so. Its XLA exports the FFI, and the op XlaCallModule takes any
StableHLO.
"""

import concurrent.futures
import contextlib
import contextvars
import ctypes
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NoReturn

import tensorflow as tf

from roundel.common._plugins import xla_handlers
from roundel.common._plugins.nccl import load_packaged_nccl
from roundel.tensorflow._compat import (
    GET_XLA_FFI_API,
    XLA_LIBRARIES,
    ResourceVariable,
    capture,
    enclosing_xla_context,
    xla_call_module,
)
from roundel.tensorflow._types import Tensor
from roundel.tensorflow._xla.stablehlo import TensorType, custom_call

_CALLING_CONVENTION = 9

_forward_token = contextvars.ContextVar[Tensor | None]("forward_token", default=None)


def is_compiling() -> bool:
    if tf.executing_eagerly():
        return False
    is_gradient = _forward_token.get() is not None
    return is_gradient or enclosing_xla_context() is not None


@contextlib.contextmanager
def gradient_of(handle: Tensor) -> Iterator[None]:
    """Marks the code inside as the gradient of a compiled collective.

    TensorFlow gives no sign that such a gradient will be compiled. And the gradient of a cond or a
    loop can reach the token's variable only through the forward graph's `handle`.
    """
    previous = _forward_token.set(handle)
    try:
        yield
    finally:
        _forward_token.reset(previous)


def refuse_compilation(what: str, reason: str) -> NoReturn:
    raise NotImplementedError(
        f"Roundel's {what} cannot run under jit_compile=True: {reason}. With Keras, pass "
        "jit_compile=False to compile(). In your own loop, compile the functions before and after "
        "it, and call it between them"
    )


def _emit(
    target: str, attributes: Mapping[str, str], inputs: Sequence[Tensor], shapes: Sequence[Tensor]
) -> list[Tensor]:
    """Emits one custom call. Its results have the dtypes of the last inputs."""
    dtypes = [tensor.dtype for tensor in inputs[-len(shapes) :]]
    templates = [tf.zeros(tf.concat([[0], shape], 0), tf.bool) for shape in shapes]
    results = [TensorType(d.name, shape.shape[0]) for d, shape in zip(dtypes, shapes, strict=True)]
    given = [TensorType(tensor.dtype.name, tensor.shape.rank) for tensor in inputs]
    outputs: list[Tensor] = xla_call_module(
        [*inputs, *templates],
        version=_CALLING_CONVENTION,
        module=custom_call(target, attributes, given, results),
        Tout=dtypes,
        Sout=[[None] * result.dimensions for result in results],
        platforms=["CPU"],
        disabled_checks=["platform"],
    )
    return outputs


def _register() -> str:
    for name in XLA_LIBRARIES:
        with contextlib.suppress(OSError, AttributeError):
            get_api = ctypes.CDLL(name, os.RTLD_NOLOAD | os.RTLD_LAZY)[GET_XLA_FFI_API]
            get_api.restype = ctypes.c_void_p
            problem: bytes = xla_handlers.library().roundel_xla_register(ctypes.c_void_p(get_api()))
            return problem.decode()
    return "it does not export XLA's FFI"


def _try_handlers() -> str:
    @tf.function(jit_compile=True, autograph=False)
    def probe(wrong: Tensor) -> Tensor:
        attributes = xla_handlers.refusal("", ["probe"])
        return _emit(xla_handlers.REFUSAL, attributes, [wrong, wrong], [tf.shape(wrong)])

    try:
        return f"a handler that fails gives {probe(tf.constant([True]))[0].numpy()}"
    except Exception as error:
        return "" if xla_handlers.MARK in str(error) else str(error).strip().splitlines()[0]


@functools.cache
def problem() -> str:
    """Returns why this TensorFlow cannot call the handlers, or "" if it can."""
    if tf.config.get_visible_devices("GPU"):
        load_packaged_nccl()
    try:
        # In a thread, to be outside the function that is being traced.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            found = _register() or pool.submit(_try_handlers).result()
    except ImportError as error:
        return str(error)
    return found and f"TensorFlow {tf.__version__} does not take Roundel's handlers ({found})"


def overlapping_buckets(sizes: Sequence[int]) -> list[range]:
    """Returns no buckets if gradients of these sizes are to travel in one call."""
    is_for_gpu = tf.config.get_visible_devices("GPU") and not problem()
    return xla_handlers.overlapping_buckets(sizes) if is_for_gpu else []


@functools.cache
def counter(_key: object = None) -> tf.Variable:
    """Returns the int64 variable for this key, which all compiled functions share."""
    with tf.init_scope(), tf.name_scope("/"):
        return ResourceVariable(0, dtype=tf.int64, trainable=False, name="roundel_collectives")


def token_handle() -> Tensor:
    """The handle of the variable that keeps collectives in order.

    XLA orders calls only by their data. So each call reads a token from this variable and writes
    the next one. TensorFlow threads the variable through nested functions, conds and loops.
    """
    forward = _forward_token.get()
    handle = counter().handle if forward is None else forward
    return capture(tf.compat.v1.get_default_graph(), handle)


def call(
    what: str,
    target: str,
    attributes: Mapping[str, str],
    inputs: Sequence[Tensor],
    shapes: Sequence[Tensor],
) -> tuple[list[Tensor], tf.Operation]:
    """Calls a handler, and returns its results and the op that ends the call.

    The results have the dtypes of `inputs`, and the given `shapes`.
    """
    if not tf.compat.v1.executing_eagerly_outside_functions():
        refuse_compilation(what, "this is a v1 graph")
    if problem():
        refuse_compilation(what, problem())
    if any(tensor.shape.rank is None for tensor in inputs):
        refuse_compilation(what, "a tensor's number of dimensions is unknown; see tf.ensure_shape")
    # The graph of a gradient may have no automatic order.
    graph = tf.compat.v1.get_default_graph()
    with tf.control_dependencies(getattr(graph, "_roundel_last", [])):
        token = tf.raw_ops.ReadVariableOp(resource=token_handle(), dtype=tf.int64)
    *results, token = _emit(
        target, attributes, [*inputs, token], [*shapes, tf.zeros([0], tf.int32)]
    )
    graph._roundel_last = [tf.raw_ops.AssignVariableOp(resource=token_handle(), value=token)]
    return results, graph._roundel_last[0]


def refuse_if(wrong: Tensor, message: str, labels: Sequence[str] = ()) -> tf.Operation:
    """Fails if any of `wrong` is true, and lists those labels. XLA drops ordinary assertions."""
    flags = tf.reshape(wrong, [-1])

    def refuse() -> tf.Operation:
        return call(
            "check", xla_handlers.REFUSAL, xla_handlers.refusal(message, labels), [flags], []
        )[1]

    return tf.cond(tf.reduce_any(flags), refuse, tf.no_op)
