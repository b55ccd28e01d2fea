"""`roundel.keras.callbacks`, with the order of arguments that `horovod.tensorflow.keras` has."""

from roundel.common._types import StrPath
from roundel.keras import callbacks as _callbacks
from roundel.keras.callbacks import *  # noqa: F403

__all__ = _callbacks.__all__


class BestModelCheckpoint(_callbacks.BestModelCheckpoint):  # type: ignore[no-redef]
    """A ModelCheckpoint that keeps only the best model, and writes on rank 0.

    Args:
        monitor: The metric to compare.
        verbose: 1 to print a message at each save.
        save_weights_only: Whether to save only the weights.
        mode: "min", "max" or "auto": which direction is better.
        save_freq: "epoch", or a number of batches.
        filepath: Where to save. It may be set later, but before `fit`.

    Raises:
        ValueError: When `fit` starts, if there is no `filepath`.
    """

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
