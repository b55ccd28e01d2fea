"""Keeps the ranks' `fit` in step: one start, one set of logs, and one decision to stop."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from roundel import _native
from roundel.common._keras._compat import (
    INITIAL_EPOCH,
    LOAD_INITIAL_COUNTERS,
    as_callback,
    has_keras_2_training_state,
    is_default_hook,
)
from roundel.common._keras.arrays import to_numpy
from roundel.common._keras.custom_metrics import classify
from roundel.common._keras.fit.forwarding import (
    Batches,
    ForwardingCallback,
    Logs,
    before_next_step,
    overriding,
)
from roundel.common._keras.fit.logs import combined, means_of_differing
from roundel.common._keras.fit.replicas import Replicas
from roundel.common._keras.fit.writers import Target, saves_by_batch, silenced, target_of, writer_of
from roundel.common._keras.layers import PACKAGES, attach_variables, is_a, layers_in, package_of
from roundel.common._keras.metrics import State, snapshot
from roundel.common._keras.variables import build_optimizer, counter_of, is_of_table
from roundel.common._mirroring.verification import DRIFTED
from roundel.common._objects import allgather_object
from roundel.common._process_sets import members_of, ranks_of

if TYPE_CHECKING:
    from keras.callbacks import Callback

T = TypeVar("T")

_NAME = "roundel.fit"
_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
_OWN_SCHEDULE = (
    "The ranks have drifted apart after an epoch in which they had different numbers of batches. "
    "Probably a callback sets the learning rate from its own count of batches. Compute it from "
    "optimizer.iterations, or use a LearningRateSchedule, or give all ranks equally many batches"
)


def _has_own_hook(callback: Callback, hooks: Sequence[str]) -> bool:
    """Whether the program overrides one of the hooks, and so may do anything in it."""
    return any(package_of(getattr(callback, h)) not in (*PACKAGES, "roundel") for h in hooks)


def _reads_batches(callback: Callback) -> bool:
    frequency = getattr(callback, "save_freq", getattr(callback, "update_freq", "epoch"))
    is_stock_reader = frequency != "epoch" or is_a(callback, "TerminateOnNaN")
    return is_stock_reader or _has_own_hook(callback, _BATCH_HOOKS)


def _may_load(callback: Callback) -> bool:
    return (
        is_a(callback, "BackupAndRestore")
        or getattr(callback, "load_weights_on_restart", False)
        or _has_own_hook(callback, ["on_train_begin"])
    )


def _own_epoch_ends(callbacks: Sequence[Callback]) -> list[tuple[str, Callback]]:
    """Returns the callbacks with a custom `on_epoch_end`, and names that match across ranks.

    Such a callback may add to the logs, or call collectives.
    """
    own = [each for each in callbacks if package_of(each.on_epoch_end) not in PACKAGES]
    codes = [getattr(each.on_epoch_end, "__code__", None) for each in own]
    return [
        (f"{type(each).__name__} {code and code.co_firstlineno} {codes.count(code)}", each)
        for each, code in zip(own, codes, strict=True)
    ]


class _FitArguments(NamedTuple):
    """One rank's arguments of `fit`, as far as they concern the others."""

    epochs: range
    targets: list[Target]
    batch_targets: list[Target]
    reads_batches: bool
    may_load: bool
    restores_best: bool

    @property
    def has_backup(self) -> bool:
        return any(kind == "BackupAndRestore" for kind, _ in self.targets)


@as_callback
class FitSynchronizer(ForwardingCallback):
    """Runs the program's callbacks, which may differ between ranks, as may the amounts of data."""

    def __init__(self, replicas: Replicas, callbacks: Sequence[Callback], epochs: range) -> None:
        super().__init__(replicas.model, callbacks)
        self._replicas, self._backend = replicas, replicas.backend
        self._exits = contextlib.ExitStack()
        own = _FitArguments(
            epochs,
            list(filter(None, map(target_of, callbacks))),
            list(filter(None, map(target_of, filter(saves_by_batch, callbacks)))),
            any(map(_reads_batches, callbacks)),
            any(map(_may_load, callbacks)),
            any(getattr(callback, "restore_best_weights", False) for callback in callbacks),
        )
        self._arguments = self._gather(own)
        self._root = self._choose_root()
        if len({arguments.epochs.stop for arguments in self._arguments.values()}) == 1:
            # Only the root may have found the checkpoint that says where to resume.
            epochs = self._arguments[self._root].epochs
            self._arguments = {
                rank: p._replace(epochs=epochs) for rank, p in self._arguments.items()
            }
        self.first_epoch = epochs.start
        self._reads_batches = any(arguments.reads_batches for arguments in self._arguments.values())
        self._epochs_done, self._has_equal_steps = 0, True
        self._training: list[State] | None = None
        """The metrics after the epoch's last batch."""
        self._validation: Logs | None = None
        self._last_logs: Logs = {}
        self._adding: list[Callback] = []
        """The callbacks after which the ranks combine an epoch's logs again."""
        self._has_caught_up = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Wraps the call of Keras's `fit`."""
        with self._exits:
            self._replicas.adopt_local_variables()
            start = self._replicas.start
            if start and ranks_of(start._process_set) == self._replicas.policy.ranks:
                self._exits.enter_context(overriding(start, _is_done_by_fit=True))
            self.callbacks = [kept for each in self.callbacks for kept in self._for_this_rank(each)]
            try:
                yield
            except Exception as error:
                may_count = any(_has_own_hook(each, _BATCH_HOOKS) for each in self.callbacks)
                is_drift = DRIFTED in str(error) or "Mismatched hyperparameters" in str(error)
                if is_drift and may_count and self._has_caught_up:
                    raise RuntimeError(_OWN_SCHEDULE) from error
                raise

    @property
    def async_safe(self) -> bool:
        """If true, Keras 3 calls the batch hooks in a thread, without waiting for the device."""
        hooks = ("on_batch_end", "on_train_batch_end", "on_test_batch_end")
        return not self._reads_batches and all(
            is_default_hook(getattr(callback, hook))
            for callback in self.callbacks
            for hook in hooks
        )

    def _wants_train_batches(self) -> bool:
        return self._reads_batches or super()._wants_train_batches()

    def on_train_begin(self, logs: Logs | None = None) -> None:
        own_steps: Any = self.params.get("steps")
        by_rank = self._gather((self._is_built(), own_steps))
        is_built = all(built for built, _ in by_rank.values())
        if is_built:
            self._build_optimizer()
            self._replicas.mirror(self._root)
        steps = {steps for _, steps in by_rank.values()}
        if None not in steps:  # Schedules must count alike on all ranks.
            self._has_equal_steps, self.params["steps"] = len(steps) == 1, max(steps)
        self._choose_batch_writers({rank: steps or 0 for rank, (_, steps) in by_rank.items()})
        self._pair_callbacks()
        self.forward("on_train_begin", logs)
        backups = [rank for rank, arguments in self._arguments.items() if arguments.has_backup]
        root = self._root if self._root in backups else min(backups, default=self._root)
        if backups:
            self._resume_like(root, own_steps)
        if not is_built:
            before_next_step(self.model, lambda iterator: self._build_and_mirror(iterator, root))
        elif any(arguments.may_load for arguments in self._arguments.values()):
            self._replicas.mirror(root)

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._training = self._validation = None
        self.forward("on_epoch_begin", epoch, logs)
        self._agree_to_stop()

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        logs = {} if logs is None else logs
        if self._reads_batches:
            attach_variables(self.model)
            logs.update(self._combined(logs, snapshot(self.model.metrics)))
        self.forward("on_train_batch_end", batch, logs)
        if self._reads_batches:
            self._agree_to_stop()

    def on_test_begin(self, logs: Logs | None = None) -> None:
        self._end_batches()
        self.forward("on_test_begin", logs)

    def on_test_end(self, logs: Logs | None = None) -> None:
        logs = {} if logs is None else logs
        self._validation = self._combined(logs, snapshot(self.model.metrics))
        logs.update(self._validation)
        self.forward("on_test_end", logs)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        logs = {} if logs is None else logs
        training = self._end_batches()
        if self._validation is None:  # Other ranks may have data to validate on.
            self._validation = self._combined({}, [])
        validation = {f"val_{name}": value for name, value in self._validation.items()}
        own = {name: value for name, value in logs.items() if name not in validation}
        self._last_logs = self._combined(own, training) | validation
        logs.update(self._last_logs)
        for callback in self.callbacks:
            self.call(callback, "on_epoch_end", epoch, logs)
            if any(callback is each for each in self._adding) and self._can_communicate():
                with self._backend.errors():
                    logs.update(means_of_differing(logs, self._replicas.process_set))
        self._agree_to_stop()
        self._epochs_done += 1

    def on_train_end(self, logs: Logs | None = None) -> None:
        self.forward("on_train_end", (logs or {}) | self._last_logs)
        if (
            len({len(arguments.epochs) for arguments in self._arguments.values()}) > 1
            or not self._can_communicate()
        ):
            return
        restoring = [rank for rank, arguments in self._arguments.items() if arguments.restores_best]
        if restoring and len(set(self._gather(self._restored_epochs()).values())) > 1:
            self._replicas.mirror(restoring[0])
        self._gather(None)  # A barrier, so that every rank finds the files complete.

    def _restored_epochs(self) -> tuple[object, ...]:
        return tuple(
            (getattr(callback, "best_epoch", None), getattr(callback, "stopped_epoch", None))
            for callback in self.callbacks
            if getattr(callback, "restore_best_weights", False)
        )

    def _pair_callbacks(self) -> None:
        """Chooses the callbacks after which logs are combined again.

        It stops at the first that differs between ranks, since a callback may wait in a collective.
        """
        own = _own_epoch_ends(self.callbacks)
        by_rank = self._gather([name for name, _ in own])
        for (_, callback), *names in zip(own, *by_rank.values(), strict=False):
            if len(set(names)) > 1:
                break
            self._adding.append(callback)

    def _gather(self, value: T) -> dict[int, T]:
        """Allgathers the value. Ranks that have joined are left out."""
        with self._backend.errors():
            return dict(
                allgather_object((_native.rank(), value), _NAME, self._replicas.process_set)
            )

    def _choose_root(self) -> int:
        wanted = self._replicas.start.root_rank if self._replicas.start else 0
        if not 0 <= wanted < _native.size():
            raise ValueError(f"root_rank {wanted} is not among ranks 0 to {_native.size() - 1}")
        return wanted if wanted in self._arguments else min(self._arguments)

    def _for_this_rank(self, callback: Callback) -> list[Callback]:
        """Returns the callback as this rank should run it: silenced, unless this rank writes."""
        target, targets = target_of(callback), {r: p.targets for r, p in self._arguments.items()}
        if target is None or self._is_saved_by_batch(callback):
            return [callback]
        if writer_of(target, targets, self._root) == _native.rank():
            return [callback]
        return self._exits.enter_context(silenced(callback, self.model))

    def _is_saved_by_batch(self, callback: Callback) -> bool:
        return any(
            target_of(callback) in arguments.batch_targets for arguments in self._arguments.values()
        )

    def _choose_batch_writers(self, steps: dict[int, int]) -> None:
        """Lets the rank with the most batches write, since the others would miss checkpoints."""
        for callback in self.callbacks:
            if (target := target_of(callback)) and self._is_saved_by_batch(callback):
                holders = [rank for rank in steps if target in self._arguments[rank].targets]
                writer = max(holders, key=lambda rank: (steps[rank], rank == self._root))
                if writer != _native.rank():
                    self._exits.enter_context(silenced(callback, self.model))

    def _is_built(self) -> bool:
        if self._backend.build is None or (self.model.built and self._replicas.has_stepped):
            return True
        return all(layer.built for layer in layers_in(self.model))

    def _build_optimizer(self) -> None:
        """Builds a Keras 2 optimizer, which otherwise would not load a checkpoint's state."""
        model = self.model
        is_stock_keras_2 = has_keras_2_training_state(model) and not _has_own_hook(
            model, ["train_step"]
        )
        if is_stock_keras_2 and not any(map(is_of_table, model.trainable_variables)):
            build_optimizer(model.optimizer, model.trainable_variables)

    def _build_and_mirror(self, iterator: Batches, root: int) -> Batches:
        assert self._backend.build is not None
        rest = self._backend.build(self.model, iterator)
        self._replicas.mirror(root)
        return rest

    def _resume_like(self, root: int, steps: int | None) -> None:
        """Resumes from the same epoch as the root's BackupAndRestore."""
        model, name = self.model, LOAD_INITIAL_COUNTERS
        if hasattr(model, name):  # Keras 2
            counters = self._gather(getattr(model, name)(steps, self.first_epoch))[root]
            self._exits.enter_context(overriding(model, **{name: lambda *_: counters}))
        else:
            setattr(model, INITIAL_EPOCH, self._gather(getattr(model, INITIAL_EPOCH))[root])

    def _can_join(self) -> bool:
        """Whether all ranks of the job are still in `fit`. A join would release one that is not."""
        by_rank = self._arguments.values()
        return len(by_rank) == _native.size() and all(
            self._epochs_done < len(p.epochs) for p in by_rank
        )

    def _can_communicate(self) -> bool:
        """Whether all ranks will reach the same collectives.

        Without a join, a rank with fewer batches would wait for one that is waiting for its
        gradients.
        """
        is_even = len({len(arguments.epochs) for arguments in self._arguments.values()}) == 1
        is_whole = len(self._arguments) == _native.size()
        return self._has_equal_steps or self._can_join() or (is_even and is_whole)

    def _end_batches(self) -> list[State]:
        """Waits for the ranks that have more batches, and takes the weights that they end with."""
        if self._training is None:
            self._training = snapshot(self.model.metrics)
            if self._can_join():
                counters = map(counter_of, self._replicas.optimizers)
                own = sum(int(to_numpy(counter)) for counter in counters if counter is not None)
                self._backend.join()
                steps = self._gather(own)
                if len(set(steps.values())) > 1:
                    self._replicas.mirror(max(steps, key=steps.__getitem__))
                    self._has_caught_up = True
        return self._training

    def _combined(self, logs: Logs, states: list[State]) -> Logs:
        if not self._can_communicate():
            return {}
        classify(self.model)
        with self._backend.errors():
            return combined(logs, self.model.metrics, states, self._replicas.process_set)

    def _agree_to_stop(self) -> None:
        if not self._can_communicate():
            return
        own, members = bool(self.model.stop_training), members_of(self._replicas.policy.ranks)
        with self._backend.errors():
            if _native.maxima([int(own)], f"{_NAME}.stop", members)[0]:
                self.model.stop_training = True
