"""Combines metrics from their state."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import tensorflow as tf

from roundel.common._keras._types import Metrics
from roundel.common._keras.metrics import aggregation_of, combine_now, metrics_in, shaped_like
from roundel.common._ops import Request, Sum
from roundel.common._process_sets import ProcessSet, Ranks, global_process_set, ranks_of
from roundel.tensorflow._errors import as_op_errors
from roundel.tensorflow._graph.control_flow import after, copy_of
from roundel.tensorflow._ops.dispatch import run
from roundel.tensorflow._ops.rank_ops import member_count, rank_op
from roundel.tensorflow._types import Tensor, Variable

if TYPE_CHECKING:
    from keras import Metric


def _share_of(variable: Variable, value: Tensor, ranks: Ranks) -> Tensor:
    aggregation = aggregation_of(variable)
    if aggregation == "only_first_replica":
        return value * tf.cast(tf.equal(rank_op(), ranks[0] if ranks else 0), value.dtype)
    return value / member_count(ranks, value.dtype) if aggregation == "mean" else value


def _combine_in_graph(metrics: list[Metric], ranks: Ranks) -> list[Tensor]:
    variables = list({id(v): v for metric in metrics for v in metric.variables}.values())
    own = list(map(copy_of, variables))
    shares = [_share_of(v, value, ranks) for v, value in zip(variables, own, strict=True)]
    totals = run(Request("allreduce", "roundel.metrics", ranks, Sum), shares)
    with after([v.assign(total) for v, total in zip(variables, totals, strict=True)]):
        results = tf.nest.map_structure(tf.identity, [metric.result() for metric in metrics])
    with after(results):
        restored = [v.assign(value) for v, value in zip(variables, own, strict=True)]
    with after(restored):
        return list(tf.nest.map_structure(tf.identity, results))


def combine_metrics(metrics: Metrics, process_set: ProcessSet = global_process_set) -> Any:
    """Computes metrics as one process would after all ranks' updates. No state changes.

    All ranks must call it, including those that have updated nothing.

    Args:
        metrics: A metric, a list or dict of metrics, or a model.
        process_set: The ranks that take part.

    Returns:
        The result of a metric, a list or dict of results, or for a model a dict like its logs.

    Raises:
        ValueError: An argument is not a metric.
        tf.errors.FailedPreconditionError: The ranks have different metrics.
    """
    if tf.executing_eagerly():
        with as_op_errors():
            return combine_now(metrics, process_set)
    each = metrics_in(metrics)
    results = _combine_in_graph(each, ranks_of(process_set))
    return shaped_like(metrics, [(m.name, r) for m, r in zip(each, results, strict=True)])
