"""Patches `fit`, `evaluate` and `predict` of the Keras models that have tables."""

from __future__ import annotations

import contextlib
import functools
import inspect
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from roundel import _native
from roundel.common._keras.elastic import state_holding
from roundel.common._keras.fit.forwarding import overriding
from roundel.common._keras.fit.hook import flattened
from roundel.common._keras.fit.writers import SavesTables
from roundel.common._keras.layers import PACKAGES, is_a, layers_in, package_of
from roundel.common._keras.variables import innermost
from roundel.common._objects import allgather_object
from roundel.common._process_sets import global_process_set
from roundel.common._types import Function
from roundel.sparse._shard import join_and_serve
from roundel.tensorflow._errors import as_op_errors
from roundel.tensorflow._tables.shard import TensorFlowShard, shard_of

if TYPE_CHECKING:
    from keras import Layer, Model
    from keras.callbacks import Callback

_WRITERS = ("ModelCheckpoint", "BackupAndRestore", "OrbaxCheckpoint")


def tables_in(model: Layer) -> list[TensorFlowShard]:
    """Returns the model's tables in the order of their creation."""
    shards: set[TensorFlowShard | None] = set()
    for layer in layers_in(model):
        with contextlib.suppress(ValueError):  # Keras 2 raises for a model that is not built.
            shards.update(map(shard_of, layer.weights))
            if layer is model:
                break
    return sorted(filter(None, shards), key=lambda shard: shard.serial)


def gathered(value: object) -> list[Any]:
    """Returns the value of each rank that has not joined."""
    with as_op_errors():
        return list(allgather_object(value, "roundel.tables", global_process_set))


def _require_whole_saves(callback: Callback, shards: list[TensorFlowShard]) -> None:
    is_stock = package_of(callback.on_epoch_end) in (*PACKAGES, "roundel")
    if not (is_stock and any(is_a(callback, kind) for kind in _WRITERS)):
        return
    for shard in shards:
        is_whole = shard.is_mirrored or (shard.is_external and _native.size() == 1)
        if not (is_whole and getattr(callback, "save_weights_only", True)):
            raise ValueError(
                f"{type(callback).__name__} would not save all rows of the sharded table "
                f"{shard.name!r}: give all ranks roundel.keras.callbacks.ShardedCheckpoint instead"
            )


def _require_fit_for_commits(callback: Callback, shards: list[TensorFlowShard]) -> None:
    """Refuses a callback that conflicts with an elastic state's commits of the tables."""
    if getattr(callback, "restore_best_weights", False) and not all(s.is_mirrored for s in shards):
        raise ValueError(
            "an elastic state cannot commit the rows of sharded tables that restore_best_weights "
            "keeps: use roundel.keras.callbacks.ShardedCheckpoint with save_best_only"
        )
    if isinstance(callback, SavesTables) and callback.resume:
        raise ValueError("an elastic state resumes by itself: give ShardedCheckpoint no resume=")


def _validates(arguments: dict[str, Any]) -> bool:
    return arguments.get("validation_data") is not None or bool(arguments.get("validation_split"))


def _require_same_arguments(arguments: dict[str, Any], callbacks: list[Callback]) -> None:
    own = {
        "validation data and validation_freq": (
            _validates(arguments) and arguments.get("validation_freq", 1)
        ),
        "EarlyStopping with restore_best_weights": sum(
            bool(getattr(each, "restore_best_weights", False)) for each in callbacks
        ),
        "ShardedCheckpoint": sum(isinstance(each, SavesTables) for each in callbacks),
    }
    for theirs in gathered(own):
        if what := next((key for key in own if theirs[key] != own[key]), None):
            raise ValueError(
                f"each rank has its own rows of the model's sharded tables, so give {what} to "
                "all ranks alike"
            )


def checking_fit(fit: Function) -> Function:
    signature = inspect.signature(fit)

    @functools.wraps(fit)
    def checking(model: Model, /, *args: object, **kwargs: object) -> object:
        bound = signature.bind(model, *args, **kwargs)
        callbacks = flattened(bound.arguments.get("callbacks"))
        if shards := tables_in(model):
            for callback in callbacks:
                _require_whole_saves(callback, shards)
                if state_holding(model) is not None:
                    _require_fit_for_commits(callback, shards)
            for shard in shards:
                if shard.variable.trainable:
                    shard.require_average(innermost(getattr(model, "optimizer", None)))
            _require_same_arguments(bound.arguments, callbacks)
        for saver in (each for each in callbacks if isinstance(each, SavesTables)):
            if epoch := saver._begin_fit(model, _validates(bound.arguments)):
                bound.arguments["initial_epoch"] = epoch
        return fit(*bound.args, **bound.kwargs)

    return checking


class _RowServer:
    """Keeps a rank that has run out of batches serving its rows, until all ranks have."""

    def __init__(self) -> None:
        self._joins = False

    def begin(self, _logs: object = None) -> None:
        # Join only if no rank has joined yet, since our join would end that rank's wait too early.
        self._joins = len(gathered(None)) == _native.size()

    def end(self, _logs: object = None) -> None:
        if self._joins:
            with as_op_errors():
                join_and_serve()


def _in_turn(*hooks: Function) -> Function:
    def both(logs: object = None) -> None:
        for hook in hooks:
            hook(logs)

    return both


def serving_to_the_end(method: Function, phase: str) -> Function:
    """Wraps `evaluate`, whose phase is "test", or `predict`."""
    signature, begin, end = inspect.signature(method), f"on_{phase}_begin", f"on_{phase}_end"

    @functools.wraps(method)
    def serving(model: Model, /, *args: object, **kwargs: object) -> object:
        if not tables_in(model) or _native.size() == 1:
            return method(model, *args, **kwargs)
        bound, server = signature.bind(model, *args, **kwargs), _RowServer()
        given: Any = bound.arguments.get("callbacks")
        if not is_a(given, "CallbackList"):
            given = tf.keras.callbacks.Callback()
            bound.arguments["callbacks"] = [given, *flattened(bound.arguments.get("callbacks"))]
        # In `fit`, the first hook waits for the ranks that are still training.
        hooks = {
            begin: _in_turn(getattr(given, begin), server.begin),
            end: _in_turn(server.end, getattr(given, end)),
        }
        with overriding(given, **hooks):
            return method(*bound.args, **bound.kwargs)

    return serving
