"""Saves a model that has sharded tables during `fit`, and resumes from that."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from roundel.common._keras.fit.forwarding import Logs
from roundel.common._keras.fit.writers import SavesTables
from roundel.common._keras.layers import layers_in
from roundel.common._types import StrPath
from roundel.keras._backends.active import backend, keras

if TYPE_CHECKING:
    from keras import Model

_RISING = ("acc", "auc", "precision", "recall", "f1", "fbeta", "iou", "r2")
_FALLING = ("loss", "error", "entropy", "mse", "mae", "mape")


def _sign(monitor: str, mode: str) -> int:
    """Returns 1 if lower values are better, and -1 if higher ones are."""
    if mode == "auto":
        for words, guess in (_FALLING, "min"), (_RISING, "max"):
            if any(word in monitor.lower() for word in words):
                return _sign(monitor, guess)
    if mode not in ("min", "max"):
        raise ValueError(f"mode must be 'min' or 'max' for {monitor!r}, not {mode!r}")
    return 1 if mode == "min" else -1


class ShardedCheckpoint(keras.callbacks.Callback, SavesTables):
    """Saves the model, its tables and its optimizer after each epoch. All ranks need it.

    It writes with `roundel.tensorflow.sparse.dump`, so `load` reads the result.

    Args:
        folder: A folder that all ranks share. `{epoch}` and the names of metrics are filled in.
        monitor: The metric that `save_best_only` compares.
        mode: "min", "max", or "auto" to tell from the metric's name which direction is better.
        save_best_only: Whether to save only after an epoch that improves the metric.
        resume: Whether `fit` loads the folder's checkpoint, if it has one, and goes on after the
            epoch that wrote it. The model must be built.

    Raises:
        ValueError: The direction is unknown, or `resume` is given with a folder that varies.
        NotImplementedError: Keras's back end is not TensorFlow.
    """

    def __init__(
        self,
        folder: StrPath,
        monitor: str = "val_loss",
        mode: str = "auto",
        *,
        save_best_only: bool = False,
        resume: bool = False,
    ) -> None:
        if keras.backend.backend() != "tensorflow":
            raise NotImplementedError("ShardedCheckpoint needs Keras's TensorFlow back end")
        if resume and "{" in str(folder):
            raise ValueError(f"resume=True needs one folder for all epochs, not {folder!r}")
        super().__init__()
        backend.hook_keras()
        self.folder, self.monitor = str(folder), monitor
        self.save_best_only, self.resume = save_best_only, resume
        self._sign = _sign(monitor, mode) if save_best_only else 1
        self._validates = False
        self.best: float | None = None

    def _begin_fit(self, model: Model, validates: bool) -> int:
        self._validates = validates
        if not self.resume:
            return 0
        if not all(layer.built for layer in layers_in(model)):
            raise ValueError("resume=True needs a model that is built: call it once before fit")
        progress = backend.resume(self.folder, model)
        self.best = progress.get("best", self.best)
        return int(progress.get("epochs", 0))

    def _improves(self, logs: Logs) -> bool:
        # Rank 0 decides, since all ranks must save together.
        value = backend.adapter.broadcast_object(logs.get(self.monitor), name="roundel.monitor")
        if value is None and self.monitor.startswith("val_") and self._skips_validation(logs):
            return False
        if value is None:
            raise ValueError(f"ShardedCheckpoint finds no {self.monitor!r} among {sorted(logs)}")
        to_beat = math.inf if self.best is None else self._sign * self.best
        if improves := bool(self._sign * float(value) < to_beat):
            self.best = float(value)
        return improves

    def _skips_validation(self, logs: Logs) -> bool:
        """Whether this may be one of the epochs that `validation_freq` leaves out."""
        return self._validates and not any(name.startswith("val_") for name in logs)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if not self.save_best_only or self._improves(logs or {}):
            folder = self.folder.format(epoch=epoch + 1, **(logs or {}))
            backend.save(folder, self.model, None, {"epochs": epoch + 1, "best": self.best})
