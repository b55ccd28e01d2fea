"""Turns any optimizer into one that steps on the gradients of all ranks."""

from typing import Any

from roundel.common._compression import Compressor
from roundel.common._keras.fit.hook import hook_fit
from roundel.common._keras.optimizer import distribute
from roundel.common._ops import Average
from roundel.common._policy import Policy
from roundel.common._process_sets import ProcessSet, global_process_set, ranks_of
from roundel.tensorflow._compression import Compression
from roundel.tensorflow._optim.fit import BACKEND
from roundel.tensorflow._optim.step_backend import StepBackend


def DistributedOptimizer(
    optimizer: Any,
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
) -> Any:
    """Makes a Keras or v1 optimizer reduce the gradients that it is given, and returns it.

    Gradients that a distributed tape has reduced are not reduced again. `name`, `use_locking`, the
    devices and the groups have no effect.
    """
    policy = Policy(
        ranks_of(process_set), op, gradient_predivide_factor, compression, sparse_as_dense,
        scale_local_gradients, backward_passes_per_step, average_aggregated_gradients,
    )  # fmt: skip
    hook_fit("tensorflow", BACKEND)
    return distribute(optimizer, StepBackend(policy))
