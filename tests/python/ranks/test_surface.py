"""Horovod's names, with its arguments in its order."""

import pytest

import roundel.torch as hvd
from horovod_arguments import assert_starts_with

SCALES = "prescale_factor postscale_factor"
ALLREDUCE = f"average name op {SCALES} process_set"
ARGUMENTS = {
    "init": "comm process_sets",
    "start_timeline": "file_path mark_cycles",
    "join": "device",
    "barrier": "process_set",
    "poll synchronize": "handle",
    "allreduce": f"tensor average name compression op {SCALES} process_set",
    "grouped_allreduce": f"tensors average name compression op {SCALES} process_set",
    "allreduce_ allreduce_async allreduce_async_": f"tensor {ALLREDUCE}",
    "grouped_allreduce_ grouped_allreduce_async grouped_allreduce_async_": f"tensors {ALLREDUCE}",
    "allgather allgather_async": "tensor name process_set",
    "grouped_allgather grouped_allgather_async": "tensors name process_set",
    "broadcast broadcast_ broadcast_async broadcast_async_": "tensor root_rank name process_set",
    "alltoall alltoall_async": "tensor splits name process_set",
    "reducescatter": f"tensor name compression op process_set {SCALES}",
    "grouped_reducescatter": f"tensors name compression op process_set {SCALES}",
    "reducescatter_async": f"tensor name op process_set {SCALES}",
    "grouped_reducescatter_async": f"tensors name op process_set {SCALES}",
    "sparse_allreduce_async": "tensor name op process_set",
    "broadcast_parameters": "params root_rank",
    "broadcast_optimizer_state": "optimizer root_rank model",
    "broadcast_object": "obj root_rank name process_set",
    "allgather_object": "obj name",
    "DistributedOptimizer": "optimizer named_parameters compression backward_passes_per_step op "
    "gradient_predivide_factor num_groups groups sparse_as_dense process_set",
    "SyncBatchNorm": "num_features eps momentum affine track_running_stats",
}


@pytest.mark.parametrize(("names", "arguments"), ARGUMENTS.items())
def test_arguments(names, arguments):
    for name in names.split():
        assert name in hvd.__all__
        assert_starts_with(getattr(hvd, name), arguments)


def test_constants_and_queries():
    assert [hvd.Average, hvd.Sum, hvd.Adasum, hvd.Min, hvd.Max, hvd.Product] == list(range(6))
    assert [hvd.mpi_built(), hvd.mpi_enabled(), hvd.mpi_threads_supported()] == [True] * 3
    assert not any(getattr(hvd, f"{name}_built")() for name in ["gloo", "rocm", "ccl", "ddl"])
    assert not hvd.gloo_enabled()
    assert hvd.is_homogeneous() == (len(set(hvd.allgather_object(hvd.local_size()))) == 1)
