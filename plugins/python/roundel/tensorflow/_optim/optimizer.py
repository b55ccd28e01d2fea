"""Turns any optimizer into one that steps on the gradients of all ranks."""

from roundel.common._compression import Compressor
from roundel.common._keras.fit.hook import hook_fit
from roundel.common._keras.optimizer import distribute
from roundel.common._ops import Average
from roundel.common._policy import Policy
from roundel.common._process_sets import ProcessSet, global_process_set, ranks_of
from roundel.tensorflow._compression import Compression
from roundel.tensorflow._optim.fit import BACKEND
from roundel.tensorflow._optim.step_backend import StepBackend
from roundel.tensorflow._types import Optimizer


def DistributedOptimizer(
    optimizer: Optimizer,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: object = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Optimizer:
    """Makes an optimizer reduce the gradients that it is given, unless a tape has reduced them.

    Args:
        optimizer: A Keras or v1 optimizer.
        name: Has no effect.
        use_locking: Has no effect.
        device_dense: Has no effect.
        device_sparse: Has no effect.
        compression: How to compress the data in transit, such as `Compression.fp16`.
        sparse_as_dense: Whether to convert sparse gradients to dense ones first.
        backward_passes_per_step: How many calls to accumulate before each reduction and update.
        op: Average (the default), Sum, Adasum, Min, Max or Product.
        gradient_predivide_factor: Gradients are divided by it before the sum and multiplied by it
            after, which can avoid overflow. It needs `op=Average`.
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
    policy = Policy(
        ranks_of(process_set), op, gradient_predivide_factor, compression, sparse_as_dense,
        scale_local_gradients, backward_passes_per_step, average_aggregated_gradients,
    )  # fmt: skip
    hook_fit("tensorflow", BACKEND)
    return distribute(optimizer, StepBackend(policy))
