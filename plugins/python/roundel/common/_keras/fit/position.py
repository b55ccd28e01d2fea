"""Decides whether a call of `fit` continues an earlier one, and from where."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from roundel.common._keras.fit.callback_state import Memory


class FitPosition(NamedTuple):
    """How far a `fit` has come. A commit holds it as a dict."""

    epoch: int = 0
    """The number of finished epochs."""
    batch: int | None = None
    """The number of finished batches in the next epoch, if that has begun."""
    steps: int | None = None
    """The number of batches in an epoch, if Keras knows it."""
    shuffles: int | None = None
    size: int = 1
    given_epochs: int = 1
    """The argument `epochs`."""
    epochs: tuple[int, int] = (0, 1)
    """The first epoch of the call, and the one after its last."""
    is_finished: bool = False
    is_stopped: bool = False
    """Whether a callback stopped the training at the end of an epoch."""
    trained: tuple[int, int] = (0, 0)
    """The number of trainable weights, and of the optimizer's steps."""
    rates: tuple[float, ...] = ()
    history: tuple[tuple[int, dict[str, object]], ...] = ()
    callbacks: Memory = MappingProxyType({})
    last_weights: list[np.ndarray] | None = None
    """The final weights, if EarlyStopping replaced them by the best without having stopped."""


def weight_copies(record: FitPosition) -> dict[str, list[np.ndarray]]:
    """Returns the lists of weights in the record: the last, and each callback's best."""
    best = {key: saved.get("best_weights") for key, saved in record.callbacks.items()}
    copies = {"last": record.last_weights, **best}
    return {key: copy for key, copy in copies.items() if isinstance(copy, list)}


def epochs_after(
    record: FitPosition, arguments: Mapping[str, int], trained: tuple[int, int], is_reset: bool
) -> range | None:
    """Returns the epochs with which this call continues the record, or None if it starts anew.

    A call without `initial_epoch` is taken to mean the epochs that come next.
    """
    given, done = arguments.get("epochs", 1), record.epoch
    first, end = record.epochs
    is_same_training = trained[0] == record.trained[0] and trained[1] >= record.trained[1]
    if record.is_finished and not is_same_training:
        return None
    if "initial_epoch" in arguments:
        start = arguments["initial_epoch"]
        return range(start, given) if start == done or not record.is_finished else None
    if not record.is_finished:
        is_same_call = given == record.given_epochs > 1
        return range(done, end if is_same_call else done + given)
    is_one_of_many = given == 1 and end - first <= 1
    is_rest_of_stopped = is_reset and record.is_stopped and done + given == end
    return range(done, done + given) if is_one_of_many or is_rest_of_stopped else None


def batches_to_skip(
    record: FitPosition, steps: int | None, size: int, may_have_skipped: bool
) -> int:
    """Returns how many finished batches to skip, unless the script has left them out itself."""
    done = record.batch or 0
    if not (steps and record.steps):
        return 0 if may_have_skipped else done
    if size == record.size:
        return done if steps == record.steps else 0
    return 0 if may_have_skipped else done * steps // record.steps
