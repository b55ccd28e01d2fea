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
    """Makes an optimizer reduce gradients over the ranks before it applies them.

    Args:
        optimizer: A Keras optimizer.
        name: Has no effect.
        device_dense: Has no effect.
        device_sparse: Has no effect.
        compression: How to compress the data in transit, such as `Compression.fp16`.
        sparse_as_dense: Whether to convert sparse gradients to dense ones first.
        gradient_predivide_factor: Gradients are divided by it before the sum and multiplied by it
            after, which can avoid overflow. It needs `op=Average`.
        op: Average (the default), Sum, Adasum, Min, Max or Product.
        backward_passes_per_step: How many calls to accumulate before each reduction and update.
        average_aggregated_gradients: Whether to divide the accumulated gradients by that number.
        num_groups: Has no effect.
        groups: Has no effect.
        process_set: The ranks that take part.
        scale_local_gradients: Whether to divide the gradients of local variables by the number of
            ranks.

    Returns:
        The same optimizer, patched in place.

    Raises:
        ValueError: An argument is invalid, or the optimizer is distributed already.
    """
    return keras.PartialDistributedOptimizer(
        optimizer, name, device_dense, device_sparse, compression, sparse_as_dense,
        gradient_predivide_factor, op, backward_passes_per_step, average_aggregated_gradients,
        groups, process_set, None, scale_local_gradients,
    )  # fmt: skip
