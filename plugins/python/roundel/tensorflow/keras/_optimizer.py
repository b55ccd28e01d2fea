"""DistributedOptimizer, as `horovod.tensorflow.keras` orders its arguments."""

from roundel import keras
from roundel.common._compression import Compressor, Unchanged
from roundel.common._ops import Average
from roundel.common._process_sets import ProcessSet, global_process_set
from roundel.tensorflow._types import Optimizer


def DistributedOptimizer(
    optimizer: Optimizer,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Unchanged,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: object = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Optimizer:
    """Makes the optimizer reduce the gradients that it is given, and returns it."""
    return keras.PartialDistributedOptimizer(
        optimizer, name, device_dense, device_sparse, compression, sparse_as_dense,
        gradient_predivide_factor, op, backward_passes_per_step, average_aggregated_gradients,
        groups, process_set, None, scale_local_gradients,
    )  # fmt: skip
