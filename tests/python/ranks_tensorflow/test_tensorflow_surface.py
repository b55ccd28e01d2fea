"""Horovod's names, with its arguments in its order."""

import importlib
import operator

import pytest

from horovod_arguments import assert_starts_with

DEVICES = "device_dense device_sparse"
SCALES = "prescale_factor postscale_factor"
REDUCE = f"average {DEVICES} compression op {SCALES}"
TAPE = (
    f"gradtape {DEVICES} compression sparse_as_dense op gradient_predivide_factor num_groups "
    "groups process_set"
)
KERAS = f"optimizer name {DEVICES} compression sparse_as_dense gradient_predivide_factor op"
PASSES = "backward_passes_per_step average_aggregated_gradients"
SHARED = {
    "init": "comm process_sets",
    "rank size local_rank local_size is_homogeneous shutdown join barrier": "",
    "mirror": "model optimizer root_rank",
    "verify_mirrored": "model",
    "broadcast_global_variables": "root_rank",
}
BOTH_KERAS = {
    **SHARED,
    "load_model": "filepath custom_optimizers custom_objects compression legacy_opts",
    "allreduce": f"value name average {SCALES} op compression",
    "allgather": "value name",
    "broadcast": "value root_rank name",
    "reducescatter": "value name op",
    "callbacks.BroadcastGlobalVariablesCallback": "root_rank device local_variables",
    "callbacks.MetricAverageCallback": "device",
    "callbacks.LearningRateWarmupCallback": "initial_lr warmup_epochs momentum_correction "
    "steps_per_epoch verbose",
    "callbacks.LearningRateScheduleCallback": "initial_lr multiplier start_epoch end_epoch "
    "staircase momentum_correction steps_per_epoch",
}
ARGUMENTS = {
    "tensorflow": {
        **SHARED,
        "allreduce": f"tensor {REDUCE} name process_set ignore_name_scope",
        "grouped_allreduce": f"tensors {REDUCE} process_set ignore_name_scope name",
        "allgather": "tensor name ignore_name_scope process_set",
        "grouped_allgather": "tensors name ignore_name_scope process_set",
        "broadcast": "tensor root_rank name ignore_name_scope process_set",
        "alltoall": "tensor splits name ignore_name_scope process_set",
        "reducescatter": "tensor device_dense compression op name process_set ignore_name_scope "
        + SCALES,
        "grouped_reducescatter": f"tensors device_dense compression op process_set {SCALES}",
        "broadcast_": "variables root_rank name process_set",
        "rank_op local_rank_op local_size_op": "name",
        "size_op process_set_included_op": "process_set_id name",
        "SyncBatchNormalization.__init__": "self fused",
        "broadcast_variables": "variables root_rank process_set inplace",
        "broadcast_object": "obj root_rank session name process_set",
        "broadcast_object_fn": "root_rank session name process_set",
        "allgather_object": "obj session name process_set",
        "DistributedGradientTape": f"{TAPE} scale_local_gradients",
        "PartialDistributedGradientTape": f"{TAPE} local_layers scale_local_gradients",
        "DistributedOptimizer": f"optimizer name use_locking {DEVICES} compression sparse_as_dense "
        "backward_passes_per_step op gradient_predivide_factor average_aggregated_gradients "
        "num_groups groups process_set scale_local_gradients",
        "BroadcastGlobalVariablesHook": "root_rank device",
    },
    "tensorflow.keras": {
        **BOTH_KERAS,
        "DistributedOptimizer": f"{KERAS} {PASSES} num_groups groups process_set "
        "scale_local_gradients",
        "callbacks.BestModelCheckpoint": "monitor verbose save_weights_only mode save_freq",
    },
    "keras": {
        **BOTH_KERAS,
        "DistributedOptimizer": f"{KERAS} num_groups groups",
        "PartialDistributedOptimizer": f"{KERAS} {PASSES} groups process_set local_layers "
        "scale_local_gradients",
        "callbacks.BestModelCheckpoint": "monitor verbose mode save_freq",
    },
}


@pytest.mark.parametrize("package", ARGUMENTS)
def test_arguments(package):
    hvd = importlib.import_module(f"roundel.{package}")
    for names, arguments in ARGUMENTS[package].items():
        for name in names.split():
            assert name.partition(".")[0] in hvd.__all__
            assert_starts_with(operator.attrgetter(name)(hvd), arguments)
