"""Distributed Keras optimizers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from roundel.common._compression import Compressor, Unchanged
from roundel.common._keras.local import policy_of
from roundel.common._keras.optimizer import distribute
from roundel.common._keras.variables import optimizers_of
from roundel.common._ops import Average
from roundel.common._policy import Policy
from roundel.common._process_sets import ProcessSet, global_process_set, ranks_of
from roundel.common._types import StrPath
from roundel.keras._backends.active import backend, hook_keras, keras

if TYPE_CHECKING:
    from keras import Layer, Model, Optimizer


def DistributedOptimizer(
    optimizer: Optimizer,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Unchanged,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    num_groups: int = 0,
    groups: object = None,
    *,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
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
        num_groups: Has no effect.
        groups: Has no effect.
        backward_passes_per_step: How many calls to accumulate before each reduction and update.
        average_aggregated_gradients: Whether to divide the accumulated gradients by that number.
        process_set: The ranks that take part.
        scale_local_gradients: Whether to divide the gradients of local variables by the number of
            ranks.

    Returns:
        The same optimizer, patched in place.

    Raises:
        ValueError: An argument is invalid, or the optimizer is distributed already.
    """
    return PartialDistributedOptimizer(
        optimizer, name, device_dense, device_sparse, compression, sparse_as_dense,
        gradient_predivide_factor, op, backward_passes_per_step, average_aggregated_gradients,
        groups, process_set, None, scale_local_gradients,
    )  # fmt: skip


def PartialDistributedOptimizer(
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
    groups: object = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Layer | Iterable[Layer] | None = None,
    scale_local_gradients: bool = True,
) -> Optimizer:
    """Like `DistributedOptimizer`, but does not reduce the gradients of some layers.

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
        groups: Has no effect.
        process_set: The ranks that take part.
        local_layers: The layers that each rank trains for itself. They must be built.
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
    policy.keep_layers_local(local_layers)
    hook_keras()
    return distribute(optimizer, backend.StepBackend(policy))


def load_model(
    filepath: StrPath,
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: Mapping[str, object] | None = None,
    compression: Compressor = Unchanged,
    legacy_opts: bool = False,
) -> Model:
    """Loads a model, and distributes its optimizers, which keep their saved state.

    Args:
        filepath: What Keras's own loader takes.
        custom_optimizers: Optimizer classes that Keras does not know.
        custom_objects: Other such classes and functions, by name.
        compression: For the gradients. The optimizers' other arguments are the defaults.
        legacy_opts: Has no effect: an optimizer is of the class that was saved.

    Returns:
        The model.

    Raises:
        TypeError: `compression` is not a compressor.
    """
    objects = {kind.__name__: kind for kind in custom_optimizers or ()}
    model = keras.models.load_model(filepath, custom_objects={**objects, **(custom_objects or {})})
    for optimizer in optimizers_of(model):
        if policy_of(optimizer) is None:  # The model's own code may have wrapped it.
            DistributedOptimizer(optimizer, compression=compression)
    return model
