"""The base of the callbacks that sit between `fit` and the program's own."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from roundel.common._keras._compat import as_callback, has_test_batch_hooks, has_train_batch_hooks
from roundel.common._keras.mirror import Overwrite
from roundel.common._process_sets import ProcessSet
from roundel.common._types import Function

if TYPE_CHECKING:
    import tensorflow as tf
    from keras import Model, Optimizer
    from keras.callbacks import Callback

Logs = dict[str, Any]
Batches: TypeAlias = Iterator[object]


class FitBackend(NamedTuple):
    """What `fit` needs of an adapter."""

    overwrite: Overwrite
    join: Callable[[], object]
    errors: Callable[[], contextlib.AbstractContextManager[None]]
    distribute: Callable[[Optimizer, ProcessSet], object]
    build: Callable[[Model, Batches], Batches] | None = None
    """Builds the model from the first batch, and returns an iterator that still has that batch.

    Only a back end on which `fit` leaves the build to the first step has it.
    """
    watch: Callable[[Model, list[Optimizer], Function], Function] | None = None
    """Takes a model, its distributed optimizers and its `train_function`, and wraps the last."""
    pair_guards: Callable[[list[Optimizer]], None] = lambda _optimizers: None
    """All ranks call it after these optimizers have been mirrored."""
    session: Callable[[], tf.compat.v1.Session | None] = lambda: None
    """In a v1 graph, returns the Session that must run the result of `overwrite`."""
    end_epoch: Callable[[], None] = lambda: None
    """Tells seeded ops and shuffles that an epoch of an elastic `fit` has ended."""
    expect_unread_iterator: Callable[[], None] = lambda: None
    """Tells the shuffles that Keras will drop its next iterator unread."""


@contextlib.contextmanager
def overriding(owner: object, **attributes: object) -> Iterator[None]:
    """Sets attributes temporarily, bypassing `__setattr__`, where Keras would track them."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


def replace_steps(model: Model, count: int, substitute: Function) -> None:
    """Replaces the next `count` steps. That works because `fit` looks the function up each time."""
    step, left = model.train_function, iter(range(count - 1))

    def replacement(*arguments: object) -> object:
        if next(left, None) is None:
            vars(model)["train_function"] = step
        return substitute(*arguments)

    vars(replacement)["__wrapped__"] = step
    vars(model)["train_function"] = replacement


def before_next_step(model: Model, action: Callable[[Batches], Batches]) -> None:
    """Calls `action` before the next step, to map the iterator of batches to the one to use."""

    def act_and_step(iterator: Batches) -> object:
        rest = action(iterator)  # `action` may replace `model.train_function`.
        return model.train_function(rest)

    replace_steps(model, 1, act_and_step)


def _forwarded(hook: str) -> Callable[..., None]:
    def forward(self: ForwardingCallback, *args: object, logs: Logs | None = None) -> None:
        self.forward(hook, *args, *([] if logs is None else [logs]))

    return forward


@as_callback
class ForwardingCallback:
    """A callback that passes each call on to others. It works with Keras 2 and 3."""

    def __init__(self, model: Model, callbacks: Sequence[Callback]) -> None:
        self.model, self.callbacks = model, list(callbacks)
        self.params: Logs = {}

    def forward(self, hook: str, *args: object) -> None:
        for callback in self.callbacks:
            self.call(callback, hook, *args)

    def call(self, callback: Callback, hook: str, *args: object) -> None:
        getattr(callback, hook)(*args)

    def set_params(self, params: Logs) -> None:
        self.params = params
        self.forward("set_params", params)

    set_model = _forwarded("set_model")
    on_train_begin = _forwarded("on_train_begin")
    on_train_end = _forwarded("on_train_end")
    on_epoch_begin = _forwarded("on_epoch_begin")
    on_epoch_end = _forwarded("on_epoch_end")
    on_batch_end = _forwarded("on_batch_end")
    on_train_batch_begin = _forwarded("on_train_batch_begin")
    on_train_batch_end = _forwarded("on_train_batch_end")
    on_test_begin = _forwarded("on_test_begin")
    on_test_end = _forwarded("on_test_end")
    on_test_batch_begin = _forwarded("on_test_batch_begin")
    on_test_batch_end = _forwarded("on_test_batch_end")
    on_predict_batch_end = _forwarded("on_predict_batch_end")

    # Keras 2 calls these, and skips the per-batch hooks if all callbacks return False.
    def _wants_train_batches(self) -> bool:
        return any(map(has_train_batch_hooks, self.callbacks))

    def _wants_test_batches(self) -> bool:
        return any(map(has_test_batch_hooks, self.callbacks))

    def _wants_predict_batches(self) -> bool:
        return False
