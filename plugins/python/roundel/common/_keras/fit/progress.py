"""Treats the `fit` calls of an elastic state's model as one training, across restarts."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from roundel import _native
from roundel.common._keras._compat import as_callback
from roundel.common._keras.arrays import to_numpy
from roundel.common._keras.elastic import VariableState, state_holding
from roundel.common._keras.fit import callback_state
from roundel.common._keras.fit.batches import Shuffles, skip_batches
from roundel.common._keras.fit.forwarding import (
    FitBackend,
    ForwardingCallback,
    Logs,
    before_next_step,
    overriding,
)
from roundel.common._keras.fit.position import (
    FitPosition,
    batches_to_skip,
    epochs_after,
    weight_copies,
)
from roundel.common._keras.layers import attach_variables, is_a
from roundel.common._keras.local import local_positions
from roundel.common._keras.metrics import snapshot, total_of
from roundel.common._keras.variables import counter_of, innermost, optimizers_of
from roundel.common._mirroring import per_rank

if TYPE_CHECKING:
    from keras import Model, Variable
    from keras.callbacks import Callback

_KEY = "fit"


class CommitsState:
    """Marks the callback that commits."""


class CountsEpochs:
    """Marks the callback that keeps `state.epoch`."""

    state: Any


class CountsBatches:
    """Marks the callback that keeps `state.batch`."""

    state: Any


def _rates(model: Model) -> list[Variable]:
    """Returns the variables that hold the learning rates. A schedule has none."""
    found = (getattr(innermost(each), "learning_rate", None) for each in optimizers_of(model))
    return [rate for rate in found if hasattr(rate, "assign")]


def _trained(model: Model) -> tuple[int, int]:
    counters = [c for c in map(counter_of, optimizers_of(model)) if c is not None]
    return len(model.trainable_weights), sum(int(to_numpy(counter)) for counter in counters)


def _set_generators(saved: per_rank.Saved) -> None:
    per_rank.apply(per_rank.global_generators(), saved)


def _generators() -> per_rank.Saved:
    return per_rank.capture(per_rank.global_generators())


@as_callback
class FitProgress(ForwardingCallback):
    """Records and resumes a `fit`. Callbacks see the epoch and batch numbers of an unbroken run."""

    def __init__(
        self,
        model: Model,
        state: VariableState,
        callbacks: Sequence[Callback],
        arguments: Mapping[str, int],
        backend: FitBackend,
    ) -> None:
        super().__init__(model, [each for each in callbacks if not isinstance(each, CommitsState)])
        self._committers = [each for each in callbacks if isinstance(each, CommitsState)]
        self._counters = [each for each in callbacks if isinstance(each, CountsEpochs)]
        self._counted = next((c.state.batch for c in callbacks if isinstance(c, CountsBatches)), 0)
        self._state, self._backend, self._keyed = state, backend, callback_state.keyed(callbacks)
        self._is_reset = not state._has_fit
        given = arguments.get("epochs", 1)
        asked = range(arguments.get("initial_epoch", 0), given)
        earlier, asked = self._earlier(arguments, asked)
        self.continues, self._before = earlier is not None, earlier or FitPosition()
        self._is_stopped = self._before.is_stopped
        self.epochs = range(asked.start, asked.start) if self._is_stopped else asked
        is_same_call = self._is_unfinished and self._before.epochs[1] == asked.stop
        self._now = FitPosition(
            epoch=asked.start,
            size=_native.size(),
            given_epochs=given,
            epochs=self._before.epochs if is_same_call else (asked.start, asked.stop),
            history=self._before.history if self._is_stopped or self._is_unfinished else (),
        )
        self._memory, self._shuffles = self._callback_state(), Shuffles()
        self._generators = _generators()
        self._epoch_generators: per_rank.Saved = {}
        self._offset = self._skips = 0
        self._resumes_epoch = self._has_cut_epoch = False

    @property
    def _is_unfinished(self) -> bool:
        return self.continues and not self._before.is_finished

    def _earlier(
        self, arguments: Mapping[str, int], asked: range
    ) -> tuple[FitPosition | None, range]:
        """Returns the record of the `fit` that this one continues, and the epochs to run."""
        if _KEY not in self._state._memory:
            return None, asked
        record = FitPosition(**self._state._memory[_KEY])
        epochs = epochs_after(record, arguments, _trained(self.model), self._is_reset)
        if epochs is None or (record.is_stopped and not self._stays_stopped(record, epochs)):
            return None, asked
        # After a restart these are rank 0's weights, so put this rank's local ones back.
        for key, copy in weight_copies(record).items():
            for index, value in self._state._own_fit.get("weights", {}).get(key, {}).items():
                copy[index] = value
        return record, epochs

    def _stays_stopped(self, record: FitPosition, epochs: range) -> bool:
        """Whether an early stop still holds. A script that has changed anything trains again."""
        first, end = record.epochs
        is_one_of_many = len(epochs) == 1 and end - first == 1
        # After a reset the record is rank 0's, which may have had more callbacks.
        before = self._state._own_fit.get("callbacks", record.callbacks.keys() & self._keyed)
        if set(before) != set(self._keyed):
            return False
        if self._is_reset:
            return is_one_of_many or epochs.stop == end
        rates = tuple(float(to_numpy(rate)) for rate in _rates(self.model))
        is_alike = rates == record.rates and all(map(callback_state.is_known, self._keyed.values()))
        return is_one_of_many and is_alike

    def _callback_state(self) -> callback_state.Memory:
        """Returns the state to give the callbacks.

        A callback that was present all along keeps its own, since the script may have changed it.
        """
        is_current = self._state._memory.get(_KEY) is self._state._last_fit
        known = {key for key, callback in self._keyed.items() if callback_state.is_known(callback)}
        own = callback_state.capture(self._keyed)
        if not self.continues:
            return {}
        return {**self._before.callbacks, **{key: own[key] for key in known if is_current}}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Wraps the call of Keras's `fit`."""
        state, earlier_history = self._state, self._now.history
        done = max(self.epochs.start - self._now.epochs[0], 0)
        with contextlib.ExitStack() as stack:
            stack.enter_context(overriding(state, _note_fit=self._note))
            stack.enter_context(self._shuffles.watching(self.model, done))
            for callback in self._keyed.values():
                if self.continues and is_a(callback, "CSVLogger"):
                    stack.enter_context(overriding(callback, append=True))
            state._has_fit = True
            try:
                yield
            except BaseException:
                state._memory.pop(_KEY, None)
                raise
        self._note()
        history = self.model.history
        for epoch, logs in reversed(earlier_history):
            history.epoch.insert(0, epoch)
            for name, value in logs.items():
                history.history.setdefault(name, []).insert(0, value)

    def _note(self) -> None:
        """Records the progress in the state, before a commit."""
        model, state, now = self.model, self._state, self._now
        attach_variables(model)
        record = now._replace(
            is_stopped=self._has_stopped(),
            trained=_trained(model),
            shuffles=self._shuffles.count(),
            rates=tuple(float(to_numpy(rate)) for rate in _rates(model)),
            callbacks=callback_state.capture(self._keyed),
        )
        state._memory[_KEY] = state._last_fit = record._asdict()
        metrics = [] if now.batch is None else [each.values for each in snapshot(model.metrics)]
        copies = {k: c for k, c in weight_copies(record).items() if len(c) == len(model.weights)}
        places = local_positions(model) if copies else []
        state._own_fit.update(
            callbacks=list(self._keyed),
            steps=now.steps,
            metrics=metrics,
            generators=self._epoch_generators,
            weights={key: {i: copy[i] for i in places} for key, copy in copies.items()},
        )

    def _has_stopped(self) -> bool:
        """Whether training has stopped. Within an epoch, `stop_training` only ends that epoch."""
        is_after_epoch = self._now.batch is None and not self._has_cut_epoch
        return self._is_stopped or (is_after_epoch and bool(self.model.stop_training))

    def forward(self, hook: str, *args: object) -> None:
        """Orders the calls so that a commit comes after all `_end` hooks, and before `_begin`."""
        others, committers = self.callbacks, self._committers
        for callback in others + committers if hook.endswith("_end") else committers + others:
            getattr(callback, hook)(*args)

    def _wants_train_batches(self) -> bool:
        return True

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._take_back_last_weights()
        self._find_batch()
        self._shuffles.resume_from(self._before.shuffles)
        self.forward("on_train_begin", logs)
        callback_state.apply(self._keyed, self._memory)
        # Building the model has drawn random numbers again, so undo that.
        if self._is_reset and self.continues:
            _set_generators(self._generators)
        if self._resumes_epoch and self._shuffles.drops_first_iterator():
            self._backend.expect_unread_iterator()

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._now = self._now._replace(epoch=epoch, batch=self._offset + self._skips)
        if self._resumes_epoch:
            self._resume_epoch(epoch, logs)
        else:
            self.forward("on_epoch_begin", epoch, logs)
            self._epoch_generators = _generators()

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        if batch < self._skips:
            return
        if self._resumes_epoch:
            self._resumes_epoch = False
            _set_generators(self._generators)
        self._now = self._now._replace(batch=batch + self._offset)
        self.forward("on_train_batch_begin", batch + self._offset, logs)

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        if not self._resumes_epoch:
            self._now = self._now._replace(batch=batch + self._offset + 1)
            self.forward("on_train_batch_end", batch + self._offset, logs)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        logs = {} if logs is None else logs
        self._backend.end_epoch()
        self._offset = self._skips = 0
        self._resumes_epoch, self._has_cut_epoch = False, bool(self.model.stop_training)
        history = (*self._now.history, (epoch, logs))
        self._now = self._now._replace(epoch=epoch + 1, batch=None, history=history)
        self.forward("on_epoch_end", epoch, logs)

    def on_train_end(self, logs: Logs | None = None) -> None:
        first, end = self._now.epochs
        if self._is_stopped:
            self.model.stop_training = True
        # Count the skipped epoch, so that the script's own loop over epochs ends.
        if self._is_stopped and end - first == 1:
            self._now = self._now._replace(epoch=end)
            for counter in self._counters:
                counter.state.epoch += 1
        may_go_on = end - first == 1 and not self._has_stopped() and self._best_weights()
        last_weights = self.model.get_weights() if may_go_on else None
        self._now = self._now._replace(is_finished=True, last_weights=last_weights)
        self.forward("on_train_end", logs)

    def _best_weights(self, saved: callback_state.Memory | None = None) -> Any:
        """Returns the weights that an EarlyStopping gives the model at the end of each `fit`."""
        for key, callback in self._keyed.items():
            if getattr(callback, "restore_best_weights", False):
                return (vars(callback) if saved is None else saved.get(key, {})).get("best_weights")
        return None

    def _take_back_last_weights(self) -> None:
        last, best = self._before.last_weights, self._best_weights(self._memory)
        if last is not None and best and all(map(np.array_equal, best, self.model.get_weights())):
            self.model.set_weights(last)

    def _find_batch(self) -> None:
        before, steps = self._before, self.params.get("steps")
        if self._counted and not self.continues:  # A commit of format 1 has only this count.
            before = before._replace(epoch=self.epochs.start, batch=self._counted)
        if self.continues and before.size == _native.size():  # The shards may be uneven.
            before = before._replace(steps=self._state._own_fit.get("steps", before.steps))
        if before.batch is not None and before.epoch == self.epochs.start:
            self._resumes_epoch = True
            first, end = self._now.epochs
            may_have_skipped = end - first == 1 and "batch" in self._state._names
            self._skips = batches_to_skip(before, steps, _native.size(), may_have_skipped)
            self._offset = 0 if self._skips else before.batch
        if steps:
            self.params["steps"] = steps + self._offset
        self._now = self._now._replace(steps=self.params.get("steps"))

    def _resume_epoch(self, epoch: int, logs: Logs | None) -> None:
        """Calls `on_epoch_begin`, and undoes its effects, since the commit holds them already."""
        model, own = self.model, self._state._own_fit
        rates = [(rate, to_numpy(rate)) for rate in _rates(model)]
        self.forward("on_epoch_begin", epoch, logs)
        for rate, value in rates:
            rate.assign(value)
        callback_state.apply(self._keyed, self._memory)
        self._epoch_generators = own.get("generators", {})
        _set_generators(self._epoch_generators)  # So that Keras shuffles as it did.
        results: Logs = {}
        resumed, self._state._resumed_metrics = self._state._resumed_metrics, None
        shares = [own.get("metrics", [])] if resumed is None else resumed

        def restore_metrics(iterator: Any = None) -> Any:
            rest = self._backend.build and self._backend.build(model, iterator)
            for index, metric in enumerate(model.metrics):
                parts = [share[index] for share in shares if index < len(share)]
                by_variable = zip(*parts, strict=False)
                for variable, values in zip(metric.variables, by_variable, strict=False):
                    variable.assign(total_of(variable, values))
            results.update(model.get_metrics_result())
            return rest

        if self._skips:
            skip_batches(model, self._skips, results)
        if self._backend.build is None:
            restore_metrics()
        else:
            before_next_step(model, restore_metrics)


def progress_of(
    model: Model, callbacks: Sequence[Callback], arguments: Mapping[str, int], backend: FitBackend
) -> FitProgress | None:
    """Returns the `FitProgress` for this `fit`, or None unless an elastic state holds the model."""
    state = state_holding(model)
    return None if state is None else FitProgress(model, state, callbacks, arguments, backend)
