"""Callbacks that set the learning rate during `fit`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from roundel.common._keras._compat import legacy_slots, momentum_slots, stored_learning_rate
from roundel.common._keras._types import Value
from roundel.common._keras.fit.forwarding import Logs
from roundel.common._keras.layers import is_keras_2
from roundel.common._keras.variables import innermost
from roundel.common._lifecycle import rank, size
from roundel.keras._backends.active import backend, keras
from roundel.keras._callback import Callback

if TYPE_CHECKING:
    from keras import Optimizer, Variable


def _velocities(optimizer: Optimizer) -> list[Variable]:
    """Returns the momentum variables of SGD and RMSprop, which include the learning rate."""
    optimizer = innermost(optimizer)
    if not hasattr(optimizer, "momentum"):
        return []
    if hasattr(optimizer, "get_slot_names"):
        return [
            slots["momentum"] for slots in legacy_slots(optimizer).values() if "momentum" in slots
        ]
    return [variable for variable in momentum_slots(optimizer) if hasattr(variable, "assign")]


class LearningRateScheduleCallback(Callback):
    """Sets the learning rate to `initial_lr * multiplier(epoch)`.

    Args:
        initial_lr: The rate to multiply.
        multiplier: A function of the epoch. A number m stands for `m ** (epoch - start_epoch)`.
        start_epoch: The first epoch in which it acts.
        end_epoch: The first epoch in which it no longer acts.
        staircase: If false, the epoch is a fraction that grows with each batch.
        momentum_correction: Whether to rescale the momentum when the rate changes.
        steps_per_epoch: The batches in an epoch, if `fit` cannot tell.

    Raises:
        ValueError: When `fit` begins, if the optimizer has a schedule, or `steps_per_epoch` is
            needed.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: int | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if initial_lr is None:
            raise ValueError("initial_lr is needed")
        self.initial_lr = initial_lr
        self.multiplier = (
            multiplier if callable(multiplier) else lambda at: multiplier ** (at - start_epoch)
        )
        self.start_epoch, self.end_epoch = start_epoch, end_epoch
        self.staircase, self.momentum_correction = staircase, momentum_correction
        self.steps_per_epoch = steps_per_epoch
        self._epoch, self._steps = 0, 1

    def on_train_begin(self, logs: Logs | None = None) -> None:
        optimizer = innermost(self.model.optimizer)
        rate = stored_learning_rate(optimizer)
        if callable(rate) or not hasattr(optimizer.learning_rate, "assign"):
            raise ValueError(f"{type(self).__name__} needs an optimizer with a plain learning rate")
        steps = self.steps_per_epoch or self.params.get("steps")
        if not (steps or self.staircase):
            raise ValueError(f"{type(self).__name__} needs steps_per_epoch, since fit cannot tell")
        self._steps = steps or 1

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        epoch = self._epoch
        if epoch < self.start_epoch or (self.end_epoch is not None and epoch >= self.end_epoch):
            return
        if not self.staircase:
            self._set_rate(self.initial_lr * self.multiplier(epoch + batch / self._steps))
        elif batch == 0:
            self._set_rate(self.initial_lr * self.multiplier(epoch))

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if logs is not None:
            logs["lr"] = self._rate()

    def _rate(self) -> float:
        rate = self.model.optimizer.learning_rate
        return float(keras.backend.get_value(rate) if is_keras_2(keras) else rate.numpy())

    def _set_rate(self, rate: float) -> None:
        optimizer, before = self.model.optimizer, self._rate()
        self._assign(optimizer.learning_rate, rate)
        if self.momentum_correction and before not in (0, self._rate()):
            for velocity in _velocities(optimizer):
                self._assign(velocity, backend.evaluate(velocity * (rate / before)))

    @staticmethod
    def _assign(variable: Variable, value: Value) -> None:
        if not is_keras_2(keras):
            variable.assign(value)
        else:
            keras.backend.set_value(variable, value)


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the learning rate linearly with each batch, from `initial_lr / size()`.

    Args:
        initial_lr: The rate at the end of the warm-up.
        warmup_epochs: How many epochs it takes.
        momentum_correction: Whether to rescale the momentum when the rate changes.
        steps_per_epoch: The batches in an epoch, if `fit` cannot tell.
        verbose: 1 to print a message when it ends.

    Raises:
        ValueError: When `fit` begins, if the optimizer has a schedule, or `steps_per_epoch` is
            needed.
    """

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: int = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            done = (epoch + 1 / self._steps) / warmup_epochs  # The last batch gets the full rate.
            return (1 + done * (size() - 1)) / size()

        super().__init__(
            initial_lr, multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        # With steps_per_execution, the last batch gets no on_train_batch_begin.
        if epoch + 1 == self.end_epoch:
            self._set_rate(self.initial_lr)
        super().on_epoch_end(epoch, logs)
        if self.verbose and epoch + 1 == self.end_epoch and rank() == 0:
            print(f"\nEpoch {epoch + 1}: the learning rate has warmed up to {self._rate():g}.")
