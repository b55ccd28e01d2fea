"""Lets a traced step use the `lr` that a fused optimizer has at each call."""

import math
import numbers
from collections.abc import Sequence

import tensorflow as tf

from roundel.sparse._optimizers import FusedOptimizer, Rate
from roundel.tensorflow._graph.control_flow import hidden_variable
from roundel.tensorflow._graph.run_hooks import at_each_run
from roundel.tensorflow._types import Tensor


def _settings(optimizers: Sequence[FusedOptimizer | None]) -> list[Rate]:
    return [None if each is None else each.lr for each in optimizers]


def _replacement(now: Rate, traced: Rate) -> float | None:
    if now is traced:
        return None
    if isinstance(now, numbers.Real):
        return float(now)
    raise ValueError(
        f"a tf.function was traced with lr={traced!r}, and can follow a change only to a number, "
        f"not to {now!r}: set lr before the first call, or make a new tf.function"
    )


def current_rates(optimizers: Sequence[FusedOptimizer | None], rates: list[Tensor]) -> list[Tensor]:
    """Returns the float64 `rates`, replacing any whose optimizer's `lr` changes after tracing."""
    if tf.executing_eagerly() or not any(optimizers):
        return rates
    traced = _settings(optimizers)
    held: list[float | None] = [None] * len(rates)
    changes = hidden_variable(lambda: tf.constant([math.nan] * len(held), tf.float64))

    def refresh() -> None:
        now = list(map(_replacement, _settings(optimizers), traced))
        if now != held:
            changes.assign([math.nan if rate is None else rate for rate in now])
            held[:] = now

    at_each_run("before", refresh)
    changed, stacked = changes.read_value(), tf.reshape(tf.stack(rates), [len(rates)])
    return list(tf.unstack(tf.where(tf.math.is_nan(changed), stacked, changed)))
