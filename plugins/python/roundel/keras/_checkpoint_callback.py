"""Keeps the best model."""

from roundel import _native
from roundel.common._keras.fit.forwarding import Logs
from roundel.common._types import StrPath
from roundel.keras._backends.active import keras


def _saves() -> bool:
    """Whether this rank writes the file. Concurrent writes from several ranks would corrupt it."""
    return not _native.is_initialized() or _native.rank() == 0


class BestModelCheckpoint(keras.callbacks.ModelCheckpoint):
    """A ModelCheckpoint that keeps only the best model, and writes on rank 0.

    Args:
        monitor: The metric to compare.
        verbose: 1 to print a message at each save.
        mode: "min", "max" or "auto": which direction is better.
        save_freq: "epoch", or a number of batches.
        save_weights_only: Whether to save only the weights.
        filepath: Where to save. It may be set later, but before `fit`.

    Raises:
        ValueError: When `fit` starts, if there is no `filepath`.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        mode: str = "auto",
        save_freq: str | int = "epoch",
        *,
        save_weights_only: bool = False,
        filepath: StrPath | None = None,
    ) -> None:
        acceptable = "unset.weights.h5" if save_weights_only else "unset.keras"
        super().__init__(
            filepath or acceptable, monitor=monitor, verbose=verbose, save_best_only=True,
            save_weights_only=save_weights_only, mode=mode, save_freq=save_freq,
        )  # fmt: skip
        if filepath is None:
            self.filepath = None

    def on_train_begin(self, logs: Logs | None = None) -> None:
        if self.filepath is None:
            raise ValueError("BestModelCheckpoint needs a filepath")
        super().on_train_begin(logs)

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        if _saves():
            super().on_train_batch_end(batch, logs)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if _saves():
            super().on_epoch_end(epoch, logs)
