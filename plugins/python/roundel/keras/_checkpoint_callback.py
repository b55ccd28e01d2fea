"""Keeps the best model."""

from typing import Any

from roundel.keras._backend import keras


class BestModelCheckpoint(keras.callbacks.ModelCheckpoint):
    """A ModelCheckpoint with `save_best_only`, whose `filepath` may be set after it is made."""

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        mode: str = "auto",
        save_freq: str | int = "epoch",
        *,
        save_weights_only: bool = False,
        filepath: Any = None,
    ) -> None:
        acceptable = "unset.weights.h5" if save_weights_only else "unset.keras"
        super().__init__(
            filepath or acceptable, monitor=monitor, verbose=verbose, save_best_only=True,
            save_weights_only=save_weights_only, mode=mode, save_freq=save_freq,
        )  # fmt: skip
        if filepath is None:
            self.filepath = None

    def on_train_begin(self, logs: Any = None) -> None:
        if self.filepath is None:
            raise ValueError("BestModelCheckpoint needs a filepath")
        super().on_train_begin(logs)
