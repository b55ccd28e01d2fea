"""`roundel.keras.callbacks`, with the order of arguments that `horovod.tensorflow.keras` has."""

from roundel.common._types import StrPath
from roundel.keras import callbacks as _callbacks
from roundel.keras.callbacks import *  # noqa: F403

__all__ = _callbacks.__all__


class BestModelCheckpoint(_callbacks.BestModelCheckpoint):  # type: ignore[no-redef]
    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
        *,
        filepath: StrPath | None = None,
    ) -> None:
        super().__init__(
            monitor,
            verbose,
            mode,
            save_freq,
            save_weights_only=save_weights_only,
            filepath=filepath,
        )
