"""Reduces one step's gradients."""

import itertools
import re
from collections.abc import Sequence

import tensorflow as tf

from roundel import _native
from roundel.common._gradients.buckets import buckets_of, gpu_buckets
from roundel.common._lists import at, put
from roundel.common._mirroring.key_agreement import tag_shape
from roundel.common._ops import Request
from roundel.common._policy import Policy
from roundel.common._process_sets import members_of
from roundel.common._variables import anchor_of
from roundel.tensorflow._compat import v1_control_flow_of_op
from roundel.tensorflow._drift.guard import VariableGuard
from roundel.tensorflow._drift.registry import guard_of
from roundel.tensorflow._errors import as_op_errors
from roundel.tensorflow._graph.control_flow import in_v1_graph
from roundel.tensorflow._graph.nesting import runs
from roundel.tensorflow._ops.gpu import uses_gpu
from roundel.tensorflow._ops.rank_ops import member_count
from roundel.tensorflow._ops.reduction import DenseReduction, reduce_sparse, stays_sparse
from roundel.tensorflow._types import Gradient, Gradients, Tensor, Variable
from roundel.tensorflow._xla.ffi import is_compiling, overlapping_buckets

_ABSENT, _SPARSE, _DENSE = range(3)
_MAY_FAIL = re.compile(
    "(MultiDevice)?IteratorGetNext|OptionalGetValue|QueueDequeue|Reader|Unstage|CheckNumerics"
)
_ADVICE = (
    "\nTensor 0 stands for which variables have gradients, and which of those are sparse. In a "
    "graph the ranks must agree on that: pass unconnected_gradients='zero' to the tape, or "
    "sparse_as_dense=True."
)


def scale_local(gradient: Gradient | None, policy: Policy) -> Gradient | None:
    if gradient is None or not policy.scales_local:
        return gradient
    if isinstance(gradient, tf.IndexedSlices):
        values = scale_local(gradient.values, policy)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    gradient = tf.convert_to_tensor(gradient)
    return gradient / member_count(policy.ranks, gradient.dtype)


def is_sent_sparse(gradient: Gradient | None, policy: Policy) -> bool:
    return stays_sparse(gradient, policy.op) and not policy.sparse_as_dense


def _form_of(gradient: Gradient | None, policy: Policy) -> int:
    if gradient is None:
        return _ABSENT
    return _SPARSE if is_sent_sparse(gradient, policy) else _DENSE


def _zeros(source: Variable, form: int) -> Gradient:
    if form == _DENSE:
        return tf.zeros_like(source)
    rows = tf.zeros([0, *source.shape[1:]], source.dtype)
    return tf.IndexedSlices(rows, tf.zeros([0], tf.int32), tf.constant(list(source.shape)))


def _sizes(sources: Sequence[Variable]) -> list[int]:
    return [
        (tf.TensorShape(source.shape).num_elements() or 0) * tf.as_dtype(source.dtype).size
        if hasattr(source, "assign")
        else 0
        for source in sources
    ]


def _mostly_on_host(sources: Sequence[Variable]) -> bool:
    """Whether most bytes are those of CPU variables, for whose gradients a GPU may have no room."""
    if is_compiling() or not uses_gpu():
        return False
    sizes = _sizes(sources)
    on_host = [n for n, v in zip(sizes, sources, strict=True) if n and "CPU" in anchor_of(v).device]
    return 2 * sum(on_host) > sum(sizes)


def _buckets(sizes: Sequence[int]) -> list[range]:
    """Cuts the gradients into buckets, using only what all ranks agree on.

    If ranks disagree about a gradient, every bucket then fails, and none is left waiting.
    """
    if not is_compiling():
        return gpu_buckets(sizes) if uses_gpu() else buckets_of(sizes)
    # XLA cannot abandon a bucket that other ranks lack. So an empty one compares the sizes first.
    buckets = overlapping_buckets(sizes)
    return [range(0), *buckets] if buckets else [range(len(sizes))]


def _fallible_sources(gradients: Sequence[Gradient | None]) -> list[Tensor]:
    """Returns the gradients' inputs from ops whose errors programs catch, such as iterators."""
    graph = tf.compat.v1.get_default_graph()
    tensors = tf.nest.flatten([g for g in gradients if g is not None], expand_composites=True)
    seen = {t.op: t for t in tensors if tf.is_symbolic_tensor(t) and t.graph is graph}
    unseen = list(seen)
    while unseen:
        sources = {tensor.op: tensor for tensor in unseen.pop().inputs if tensor.op not in seen}
        seen.update(sources)
        unseen += sources
    # In a v1 graph a cond counts as done before its outputs exist.
    return [
        tf.identity(tensor)
        for op, tensor in seen.items()
        if runs(op, _MAY_FAIL) and v1_control_flow_of_op(op) is None
    ]


def _reduce_in_graph(
    gradients: Gradients, sources: Sequence[Variable], forms: list[int], policy: Policy
) -> list[Tensor]:
    """Replaces the dense gradients. Gives tensors that exist only if the ranks agreed.

    Each bucket starts when its gradients exist, and the waits come after the last start.
    """
    # Ranks trace at different times, so they cannot compare forms then.
    request, guard = policy.request(), guard_of(sources, policy.ranks)
    sizes = _sizes(sources)
    buckets = [[i for i in reversed(bucket) if forms[i] == _DENSE] for bucket in _buckets(sizes)]
    key, advice = bytes(forms), _ADVICE
    if is_compiling() and len(buckets) > 1:
        key, advice = key + repr(sizes).encode(), advice + " It stands for their sizes too."
    extra = [tf.zeros(tag_shape(key)), *([] if guard is None else guard.tag())]
    # Wait for the input data. If it has run out, a bucket that does not depend on it would
    # otherwise start on only some ranks.
    with tf.control_dependencies(_fallible_sources(gradients)):
        reductions = [
            DenseReduction(
                request._replace(name=f"{request.name}.{number}"),
                at(bucket, gradients),
                policy.compression,
                extra,
                advice=advice,
                overlaps=number > 0,
                on_host=_mostly_on_host(at(bucket, sources)),
            )
            for number, bucket in enumerate(buckets)
        ]
    tags = []
    with tf.control_dependencies([reduction.started.marker for reduction in reductions]):
        for bucket, reduction in zip(buckets, reductions, strict=True):
            results = reduction.finish()
            put(gradients, bucket, results[len(extra) :])
            tags.append(results[0])
    if in_v1_graph():
        # A Session runs only what its fetches need, and would start buckets that it never awaits.
        with tf.control_dependencies(tags):
            for index in itertools.chain(*buckets):
                gradients[index] = tf.identity(gradients[index])
    return tags


def _agree_on(forms: list[int], guard: VariableGuard | None, request: Request) -> list[int]:
    """Returns the form of each gradient over all ranks.

    The message also compares hyperparameters.
    """
    digest = 0 if guard is None else guard.digest.value
    with as_op_errors():
        highest, negated_lowest, *forms = _native.maxima(
            [digest, -digest, *forms], f"{request.name}.forms", members_of(request.ranks)
        )
    if guard is not None and highest != -negated_lowest:
        guard.compare_hyperparameters()
    return forms


def reduce_gradients(
    gradients: Sequence[Gradient | None], sources: Sequence[Variable], policy: Policy
) -> Gradients:
    """Returns the totals. A gradient that is None on all ranks stays None."""
    totals = list(gradients)
    if not totals:
        return totals
    forms = [_form_of(gradient, policy) for gradient in totals]
    request = policy.request()
    if tf.executing_eagerly():
        forms = _agree_on(forms, guard_of(sources, policy.ranks), request)
        for index, form in enumerate(forms):
            if totals[index] is None and form != _ABSENT:
                totals[index] = _zeros(sources[index], form)
        if dense := [index for index, form in enumerate(forms) if form == _DENSE]:
            on_host = _mostly_on_host(at(dense, sources))
            pending = DenseReduction(
                request, at(dense, totals), policy.compression, on_host=on_host
            )
            put(totals, dense, pending.finish())
        checked = []
    else:
        checked = _reduce_in_graph(totals, sources, forms, policy)
    if sparse := [index for index, form in enumerate(forms) if form == _SPARSE]:
        with tf.control_dependencies(checked):
            rows = reduce_sparse(request, at(sparse, totals), policy.compression)
        put(totals, sparse, rows)
    return totals
