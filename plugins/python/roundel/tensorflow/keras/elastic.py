"""`roundel.keras.elastic`, under its other name."""

from roundel.keras import elastic as _elastic
from roundel.keras.elastic import *  # noqa: F403

__all__ = _elastic.__all__
