"""Callbacks for `fit`."""

from roundel.keras._broadcast_callback import BroadcastGlobalVariablesCallback
from roundel.keras._checkpoint_callback import BestModelCheckpoint
from roundel.keras._metric_callbacks import CombineMetricsCallback, MetricAverageCallback
from roundel.keras._schedule_callbacks import (
    LearningRateScheduleCallback,
    LearningRateWarmupCallback,
)
from roundel.keras._sharded_checkpoint import ShardedCheckpoint

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "CombineMetricsCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
    "ShardedCheckpoint",
]
