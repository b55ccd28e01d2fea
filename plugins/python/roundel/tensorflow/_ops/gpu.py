"""Decides whether the native ops work on a GPU's tensors where they lie, or on host copies."""

import functools
import logging
import os
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from roundel import _native
from roundel.common._build import cuda_built
from roundel.common._lifecycle import at_init
from roundel.common._ops import Request, Sum
from roundel.common._plugins.encoding import encode
from roundel.common._plugins.nccl import load_packaged_nccl
from roundel.tensorflow._compat import has_started_devices, in_save_context
from roundel.tensorflow._ops.loader import ops
from roundel.tensorflow._types import Tensor


def _ask_for_memory_growth() -> None:
    """By default TensorFlow takes nearly all of a GPU's memory, and leaves too little for NCCL."""
    # The API for this would start CUDA, and programs set CUDA_VISIBLE_DEVICES after init().
    if not has_started_devices():
        os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")


at_init.append(_ask_for_memory_growth)


def _ranks_share_a_gpu() -> bool:
    # CUDA_VISIBLE_DEVICES may give each rank its own GPU. NCCL_HOSTID lets ranks share one.
    if "CUDA_VISIBLE_DEVICES" in os.environ or "NCCL_HOSTID" in os.environ:
        return False
    return _native.local_size() > len(tf.config.list_physical_devices("GPU"))


def _try_gpu() -> str:
    """Runs an allreduce of this rank alone, which needs all that a real one does."""
    request = Request("allreduce", "roundel.gpu", (_native.rank(),), Sum, prescale=2.0)
    encoded = np.frombuffer(encode(request, takes_turns=True).encode(), np.uint8)
    try:
        with tf.init_scope(), tf.device("/device:GPU:0"):
            started = ops.roundel_start_on_device(encoded, [tf.constant([1.0, 2.0])])
            [result] = ops.roundel_wait_on_device(encoded, *started)
    except tf.errors.ResourceExhaustedError:
        raise  # The program can free GPU memory, so do not fall back to host copies.
    except tf.errors.OpError as error:
        return str(error.message)
    if "GPU" not in result.device:
        return f"TensorFlow {tf.__version__} gives ops no access to its CUDA stream"
    return "" if result.numpy().tolist() == [2, 4] else f"a trial has given {result.numpy()}"


def _reason_for_staging(in_v1_graph: bool) -> str:
    """Returns why this installation or this host cannot use NCCL, or "" if it can."""
    if not (cuda_built() and tf.test.is_built_with_cuda()):
        return "Roundel or TensorFlow was built without CUDA"
    if _ranks_share_a_gpu():
        return "this host has more ranks than GPUs"
    load_packaged_nccl()
    # A trial would choose the rank's GPU, which here a Session or a device scope does later.
    if in_v1_graph or len(tf.config.list_logical_devices("GPU")) > 1:
        return ""
    return _try_gpu()


@functools.cache
def _can_use_gpu(in_v1_graph: bool) -> bool:
    """Whether collectives can run on the GPU. If something prevents it, warns with the cause."""
    if not tf.config.get_visible_devices("GPU") or _native.tensorflow_staging():
        return False
    if reason := _reason_for_staging(in_v1_graph):
        logging.getLogger("roundel").warning(
            "roundel: TensorFlow's GPU tensors are reduced through host memory and not by NCCL, "
            "except under jit_compile=True. All ranks must do the same; "
            "ROUNDEL_TENSORFLOW_STAGING=1 makes them. The cause: %s",
            reason,
        )
    return not reason


def uses_gpu() -> bool:
    """Whether collectives that are made now may run on the GPU."""
    in_v1_graph = not tf.compat.v1.executing_eagerly_outside_functions()
    return _native.is_initialized() and _can_use_gpu(in_v1_graph) and not in_save_context()


def stay_on_gpu(tensors: Sequence[Tensor]) -> bool:
    """Whether to run this collective on the GPU.

    It depends on dtypes and not on devices, so that all ranks decide alike. A call with only
    integers uses the host, since those are mostly counts and shapes.
    """
    return uses_gpu() and any(t.dtype.is_floating or t.dtype.is_complex for t in tensors)
