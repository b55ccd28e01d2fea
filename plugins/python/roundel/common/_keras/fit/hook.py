"""Patches the methods of Keras's models. A model that does not use Roundel trains as before."""

from __future__ import annotations

import contextlib
import functools
import inspect
from types import ModuleType
from typing import TYPE_CHECKING, Any

from roundel.common._keras._compat import v1_model_class
from roundel.common._keras.custom_metrics import noting_batches
from roundel.common._keras.fit.forwarding import FitBackend
from roundel.common._keras.fit.progress import progress_of
from roundel.common._keras.fit.replicas import BroadcastSettings, Replicas
from roundel.common._keras.fit.synchronizer import FitSynchronizer
from roundel.common._keras.layers import is_a, is_keras_2, loaded_packages
from roundel.common._keras.local import policy_of
from roundel.common._keras.optimizer import hooks_of
from roundel.common._keras.saving import atomic
from roundel.common._keras.variables import optimizers_of
from roundel.common._types import Function

if TYPE_CHECKING:
    from keras import Model
    from keras.callbacks import Callback


def flattened(callbacks: Any) -> list[Callback]:
    if type(callbacks).__name__ == "CallbackList":  # A subclass counts as one callback.
        return list(callbacks.callbacks)
    if isinstance(callbacks, dict):
        return flattened([callbacks[key] for key in sorted(callbacks)])
    if isinstance(callbacks, list | tuple):
        return [callback for item in callbacks for callback in flattened(item)]
    return [] if callbacks is None else [callbacks]


def _replicas_of(model: Model, callbacks: list[Callback], backend: FitBackend) -> Replicas | None:
    start = next(
        (callback for callback in callbacks if isinstance(callback, BroadcastSettings)), None
    )
    optimizers = optimizers_of(model)
    if start is not None and not any(map(policy_of, optimizers)):
        for optimizer in optimizers:
            backend.distribute(optimizer, start._process_set)
    policies = list(filter(None, map(policy_of, optimizers)))
    if not policies or not all(policy.includes_this_rank() for policy in policies):
        return None
    return Replicas(model, start, backend)


def _wrapped_fit(original: Function, backend: FitBackend) -> Function:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def fit(model: Model, /, *args: object, **kwargs: object) -> object:
        _, *bound = signature.bind(model, *args, **kwargs).arguments.items()
        arguments = dict(bound)
        given = flattened(arguments.get("callbacks"))
        # Keras looks for these two in its own list, so they stay there, last like its defaults.
        last = [each for each in given if is_a(each, "History") or is_a(each, "ProgbarLogger")]
        callbacks = [each for each in given if each not in last]
        # Roundel's MirroredStrategy brings a subclass of its own.
        of_strategy = getattr(
            getattr(model, "distribute_strategy", None), "_roundel_synchronizer", None
        )
        replicas = None if of_strategy else _replicas_of(model, callbacks, backend)
        progress = progress_of(model, callbacks, arguments, backend)
        if not (of_strategy or replicas or progress):
            return original(model, *args, **kwargs)
        with contextlib.ExitStack() as stack:
            if progress is not None:
                stack.enter_context(progress.running())
                arguments |= {
                    "initial_epoch": progress.epochs.start,
                    "epochs": progress.epochs.stop,
                }
                callbacks = progress.callbacks
            if replicas is not None:
                replicas.keeps_statistics = progress is not None and progress.continues
            if replicas or of_strategy:
                epochs = range(arguments.get("initial_epoch", 0), arguments.get("epochs", 1))
                synchronizer = (of_strategy or FitSynchronizer)(
                    replicas or model, callbacks, epochs
                )
                stack.enter_context(synchronizer.running())
                callbacks, arguments["initial_epoch"] = [synchronizer], synchronizer.first_epoch
            if progress is not None:
                progress.callbacks, callbacks = callbacks, [progress]
            return original(model, **arguments | {"callbacks": callbacks + last})

    vars(fit)["_roundel"] = True
    return fit


def _wrapped_v1_fit(original: Function, keras: ModuleType, backend: FitBackend) -> Function:
    """Wraps the `fit` of a v1 graph to mirror at the start, unless a broadcast callback does."""
    signature = inspect.signature(original)

    @functools.wraps(original)
    def fit(model: Model, /, *args: object, **kwargs: object) -> object:
        bound = signature.bind(model, *args, **kwargs)
        callbacks = flattened(bound.arguments.get("callbacks"))
        has_start = any(isinstance(callback, BroadcastSettings) for callback in callbacks)
        if not has_start and (replicas := _replicas_of(model, [], backend)) is not None:
            root = min(replicas.policy.ranks, default=0)
            mirror = keras.callbacks.LambdaCallback(on_train_begin=lambda _: replicas.mirror(root))
            bound.arguments["callbacks"] = [*callbacks, mirror]
        return original(*bound.args, **bound.kwargs)

    return fit


def _wrapped_maker(original: Function, backend: FitBackend) -> Function:
    @functools.wraps(original)
    def make_train_function(model: Model, force: bool = False) -> object:
        optimizers, before = list(filter(policy_of, optimizers_of(model))), model.train_function
        if not optimizers:
            return original(model, force)
        # A step that was compiled before its optimizer was wrapped would reduce nothing.
        is_stale = not any(a.has_been_called for a in map(hooks_of, optimizers) if a)
        made = original(model, force or is_stale)
        if backend.watch is not None and model.train_function is not before:
            model.train_function = backend.watch(model, optimizers, model.train_function)
        return made

    return make_train_function


def hook_fit(backend_name: str, backend: FitBackend) -> None:
    """Patches each version of Keras that the program has loaded and that runs on this back end."""
    for keras in loaded_packages():
        if keras.backend.backend() == backend_name and not hasattr(keras.Model.fit, "_roundel"):
            kind = keras.Model
            kind.fit = _wrapped_fit(kind.fit, backend)
            kind.save, kind.save_weights = atomic(kind.save), atomic(kind.save_weights)
            kind.compute_metrics = noting_batches(kind.compute_metrics)
            kind.make_train_function = _wrapped_maker(kind.make_train_function, backend)
            if is_keras_2(keras):
                v1 = v1_model_class(keras)
                v1.fit = _wrapped_v1_fit(v1.fit, keras, backend)
