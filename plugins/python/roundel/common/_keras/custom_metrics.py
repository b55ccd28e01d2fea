"""Finds out how to combine the variables of a program's own metrics across ranks.

Keras treats them all as sums, but many hold a maximum or the latest value. To tell which, we update
the metric with a made-up batch twice, from a high and from a low state, and compare the results.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from roundel.common._keras._types import Tensor
from roundel.common._keras.arrays import to_numpy
from roundel.common._keras.layers import PACKAGES, is_keras_2, package_of
from roundel.common._types import Function

if TYPE_CHECKING:
    from keras import Metric, Model, Variable

_BATCH, _HOW = "_roundel_batch", "_roundel_combination"
_START = 1000


def combination_of(variable: Variable) -> str:
    """Returns 'sum', 'max', 'min' or 'mean'."""
    return str(vars(variable).get(_HOW, "sum"))


def _custom_variables(metrics: Sequence[Metric]) -> Iterator[Variable]:
    for metric in metrics:
        if package_of(type(metric).update_state) not in PACKAGES:
            yield from metric.variables
        elif getattr(metric, "built", False):
            inner = [each for each in getattr(metric, "metrics", ()) if each is not metric]
            yield from _custom_variables(inner)


def _map(function: Function, tree: object) -> Any:
    if isinstance(tree, dict):
        return {key: _map(function, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple) and not isinstance(tree, _Form):
        return [_map(function, value) for value in tree]
    return None if tree is None else function(tree)


class _Form(NamedTuple):
    shape: list[int]
    dtype: str


def _form_of(tensor: Tensor) -> _Form:
    shape = [2 if axis == 0 else int(length or 2) for axis, length in enumerate(tensor.shape)]
    return _Form(shape, str(getattr(tensor.dtype, "name", tensor.dtype)).rpartition(".")[2])


def noting_batches(compute_metrics: Function) -> Function:
    """Wraps `Model.compute_metrics`, to record the shapes and dtypes of a batch."""

    @functools.wraps(compute_metrics)
    def compute(
        model: Model, x: object, y: object, y_pred: object, sample_weight: object = None
    ) -> object:
        if _BATCH not in vars(model):
            vars(model)[_BATCH] = None
            # The shape may be unknown.
            with contextlib.suppress(AttributeError, TypeError, ValueError):
                vars(model)[_BATCH] = _map(_form_of, [y, y_pred, sample_weight])
        return compute_metrics(model, x, y, y_pred, sample_weight)

    return compute


def _after_a_batch(model: Model, variables: Sequence[Variable], start: int) -> list[np.ndarray]:
    keras = sys.modules[next(p for k in type(model).__mro__ if (p := package_of(k)) in PACKAGES)]
    convert = keras.backend.constant if is_keras_2(keras) else keras.ops.convert_to_tensor
    batch = _map(lambda form: convert(np.full(form.shape, 0.75), form.dtype), vars(model)[_BATCH])
    for variable in variables:
        variable.assign(np.full_like(to_numpy(variable), start))
    model.compute_metrics(None, *batch)
    return [to_numpy(variable).astype(np.float64) for variable in variables]


def _combination(from_high: np.ndarray, from_low: np.ndarray) -> str:
    gap = from_high - from_low
    if np.allclose(gap[np.isfinite(gap)], 2 * _START, rtol=1e-3):
        return "sum"
    if (from_high == _START).all():
        return "max"
    return "min" if (from_low == -_START).all() else "mean"


def classify(model: Model) -> None:
    """Decides how each custom variable combines, once, and leaves the metrics as they were."""
    variables = [v for v in _custom_variables(model.metrics) if _HOW not in vars(v)]
    if not variables or not vars(model).get(_BATCH):
        return
    before = [(v, to_numpy(v)) for metric in model.metrics for v in metric.variables]
    found = ["sum"] * len(variables)
    # If a metric rejects the made-up data, treat it as a sum, as Keras does.
    with contextlib.suppress(Exception):
        high, low = (_after_a_batch(model, variables, start) for start in (_START, -_START))
        found = list(map(_combination, high, low))
    for variable, value in before:
        variable.assign(value)
    for variable, how in zip(variables, found, strict=True):
        vars(variable)[_HOW] = how
