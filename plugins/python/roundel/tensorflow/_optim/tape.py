"""A gradient tape whose gradients are those of all ranks."""

from typing import Any

import tensorflow as tf

from roundel.common._compression import Compressor
from roundel.common._ops import Average
from roundel.common._policy import Policy
from roundel.common._process_sets import ProcessSet, global_process_set, ranks_of
from roundel.tensorflow._compression import Compression
from roundel.tensorflow._optim.guard_hooks import guarding, watch_optimizers
from roundel.tensorflow._optim.reduce_once import reduce_early


class _Distributed(tf.GradientTape):
    """It shares all state with the tape that it wraps, so either may record."""

    __slots__ = ("_original", "_policy")

    def __init__(self, original: Any, policy: Policy) -> None:
        if isinstance(original, _Distributed):
            raise ValueError("this tape has been wrapped by DistributedGradientTape already")
        if not isinstance(original, tf.GradientTape):
            raise TypeError(f"gradtape must be a tf.GradientTape, not {original!r}")
        self.__dict__ = original.__dict__  # type: ignore[misc]  # The base has one.
        self._original = original
        self._policy = policy
        watch_optimizers()

    def register_local_source(self, source: Any) -> None:
        """Leaves this source's gradient unreduced, here and in a DistributedOptimizer."""
        self._policy.keep_local(source)

    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        unconnected_gradients: Any = tf.UnconnectedGradients.NONE,
        use_generic_names: bool = False,
    ) -> Any:
        """As tf.GradientTape's. `use_generic_names` has no effect."""
        if isinstance(unconnected_gradients, bool):  # Horovod has use_generic_names here.
            unconnected_gradients = tf.UnconnectedGradients.NONE
        own = self._original.gradient(target, sources, output_gradients, unconnected_gradients)
        flat, flat_sources = tf.nest.flatten(own), tf.nest.flatten(sources)
        values = [getattr(gradient, "flat_values", gradient) for gradient in flat]
        with guarding(values, flat_sources, self._policy, by_tape=True):
            totals = reduce_early(values, flat_sources, self._policy)
        shaped = [
            gradient.with_flat_values(total) if isinstance(gradient, tf.RaggedTensor) else total
            for gradient, total in zip(flat, totals, strict=True)
        ]
        return tf.nest.pack_sequence_as(own, shaped)

    def get_local_and_global_gradients(
        self, target: Any, sources: Any, *args: Any, **kwargs: Any
    ) -> tuple[list[tuple[Any, Any]], list[tuple[Any, Any]]]:
        """Two lists of (source, gradient): the local sources', and the others'."""
        gradients = tf.nest.flatten(self.gradient(target, sources, *args, **kwargs))
        pairs = list(zip(tf.nest.flatten(sources), gradients, strict=True))
        return (
            [pair for pair in pairs if self._policy.is_local(pair[0])],
            [pair for pair in pairs if not self._policy.is_local(pair[0])],
        )

    # A Jacobian has a row for each of this rank's examples, so it stays this rank's own.

    def jacobian(self, *args: Any, **kwargs: Any) -> Any:
        return self._original.jacobian(*args, **kwargs)

    def batch_jacobian(self, *args: Any, **kwargs: Any) -> Any:
        return self._original.batch_jacobian(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def DistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: object = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Returns a tape whose `gradient` reduces over the ranks.

    `num_groups` and `groups` have no effect, since fusion needs no hints.
    """
    policy = Policy(
        ranks_of(process_set), op, gradient_predivide_factor, compression, sparse_as_dense,
        scale_local_gradients,
    )  # fmt: skip
    return _Distributed(gradtape, policy)


def PartialDistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: object = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """`DistributedGradientTape`, which leaves the gradients of `local_layers` unreduced."""
    tape = DistributedGradientTape(
        gradtape, device_dense, device_sparse, compression, sparse_as_dense, op,
        gradient_predivide_factor, num_groups, groups, process_set, scale_local_gradients,
    )  # fmt: skip
    tape._policy.keep_layers_local(local_layers)
    return tape
