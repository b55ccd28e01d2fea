"""A gradient tape whose gradients are those of all ranks."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

import tensorflow as tf

from roundel.common._compression import Compressor
from roundel.common._ops import Average
from roundel.common._policy import Policy
from roundel.common._process_sets import ProcessSet, global_process_set, ranks_of
from roundel.tensorflow._compression import Compression
from roundel.tensorflow._optim.guard_hooks import guarding, watch_optimizers
from roundel.tensorflow._optim.reduce_once import reduce_early
from roundel.tensorflow._types import Gradient, Tensor, Variable

if TYPE_CHECKING:
    import keras

Nested: TypeAlias = Tensor | Variable | Iterable["Nested"] | None
_Pairs: TypeAlias = list[tuple[Variable, Gradient | None]]


class _Distributed(tf.GradientTape):
    """The methods of a distributed tape.

    It shares the wrapped tape's state, so either may record.
    """

    __slots__ = ("_original", "_policy")

    def __init__(self, original: tf.GradientTape, policy: Policy) -> None:
        if isinstance(original, _Distributed):
            raise ValueError("this tape has been wrapped by DistributedGradientTape already")
        if not isinstance(original, tf.GradientTape):
            raise TypeError(f"gradtape must be a tf.GradientTape, not {original!r}")
        self.__dict__ = original.__dict__  # type: ignore[misc]  # The base has one.
        self._original = original
        self._policy = policy
        watch_optimizers()

    def register_local_source(self, source: Variable) -> None:
        """Leaves a gradient unreduced, here and in a DistributedOptimizer.

        Args:
            source: The variable that each rank trains by itself.
        """
        self._policy.keep_local(source)

    def gradient(
        self,
        target: Nested,
        sources: Nested,
        output_gradients: Nested = None,
        unconnected_gradients: tf.UnconnectedGradients | str = tf.UnconnectedGradients.NONE,
        use_generic_names: bool = False,
    ) -> Nested:
        """Computes gradients, and reduces them over the ranks.

        Args:
            target: What to differentiate.
            sources: The variables or tensors, in any nested structure.
            output_gradients: As for `tf.GradientTape`.
            unconnected_gradients: As for `tf.GradientTape`.
            use_generic_names: Has no effect.

        Returns:
            The gradients, in the structure of `sources`.

        Raises:
            tf.errors.FailedPreconditionError: The ranks disagree, or their variables have drifted.
        """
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
        self, target: Nested, sources: Nested, *args: Any, **kwargs: Any
    ) -> tuple[_Pairs, _Pairs]:
        """Calls `gradient`, and sorts its results by whether they were reduced.

        Args:
            target: What to differentiate.
            sources: The variables.
            *args: Passed on to `gradient`.
            **kwargs: The same.

        Returns:
            Two lists of (source, gradient): one for the local sources, and one for the others.

        Raises:
            tf.errors.FailedPreconditionError: The ranks disagree, or their variables have drifted.
        """
        gradients = tf.nest.flatten(self.gradient(target, sources, *args, **kwargs))
        pairs = list(zip(tf.nest.flatten(sources), gradients, strict=True))
        return (
            [pair for pair in pairs if self._policy.is_local(pair[0])],
            [pair for pair in pairs if not self._policy.is_local(pair[0])],
        )

    def jacobian(self, *args: object, **kwargs: object) -> Nested:
        """Computes a Jacobian, which has rows for this rank's examples and so is not reduced.

        Args:
            *args: As for `tf.GradientTape`.
            **kwargs: The same.

        Returns:
            This rank's Jacobian.
        """
        return self._original.jacobian(*args, **kwargs)

    def batch_jacobian(self, *args: object, **kwargs: object) -> Nested:
        """Computes a Jacobian for each of this rank's examples. They are not reduced.

        Args:
            *args: As for `tf.GradientTape`.
            **kwargs: The same.

        Returns:
            This rank's Jacobians.
        """
        return self._original.batch_jacobian(*args, **kwargs)

    def __getattr__(self, name: str) -> object:
        return getattr(self._original, name)


def DistributedGradientTape(
    gradtape: tf.GradientTape,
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
) -> tf.GradientTape:
    """Makes a tape whose `gradient` reduces over the ranks.

    Args:
        gradtape: TensorFlow's tape.
        device_dense: Has no effect.
        device_sparse: Has no effect.
        compression: How to compress the data in transit, such as `Compression.fp16`.
        sparse_as_dense: Whether to convert sparse gradients to dense ones first.
        op: Average (the default), Sum, Adasum, Min, Max or Product.
        gradient_predivide_factor: Gradients are divided by it before the sum and multiplied by it
            after, which can avoid overflow. It needs `op=Average`.
        num_groups: Has no effect.
        groups: Has no effect.
        process_set: The ranks that take part.
        scale_local_gradients: Whether to divide the gradients of local variables by the number of
            ranks.

    Returns:
        A tape that shares all state with `gradtape`, so either may record.

    Raises:
        TypeError: `gradtape` is no `tf.GradientTape`.
        ValueError: An argument is invalid, or the tape is distributed already.
    """
    policy = Policy(
        ranks_of(process_set), op, gradient_predivide_factor, compression, sparse_as_dense,
        scale_local_gradients,
    )  # fmt: skip
    return _Distributed(gradtape, policy)


def PartialDistributedGradientTape(
    gradtape: tf.GradientTape,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: object = None,
    process_set: ProcessSet = global_process_set,
    local_layers: "keras.Layer | Iterable[keras.Layer] | None" = None,
    scale_local_gradients: bool = True,
) -> tf.GradientTape:
    """Makes a `DistributedGradientTape` that leaves the gradients of some layers unreduced.

    Args:
        gradtape: TensorFlow's tape.
        device_dense: Has no effect.
        device_sparse: Has no effect.
        compression: How to compress the data in transit, such as `Compression.fp16`.
        sparse_as_dense: Whether to convert sparse gradients to dense ones first.
        op: Average (the default), Sum, Adasum, Min, Max or Product.
        gradient_predivide_factor: Gradients are divided by it before the sum and multiplied by it
            after, which can avoid overflow. It needs `op=Average`.
        num_groups: Has no effect.
        groups: Has no effect.
        process_set: The ranks that take part.
        local_layers: The layers that each rank trains by itself. They must be built.
        scale_local_gradients: Whether to divide the gradients of local variables by the number of
            ranks.

    Returns:
        A tape that shares all state with `gradtape`, so either may record.

    Raises:
        TypeError: `gradtape` is no `tf.GradientTape`.
        ValueError: An argument is invalid, or the tape is distributed already.
    """
    tape = DistributedGradientTape(
        gradtape, device_dense, device_sparse, compression, sparse_as_dense, op,
        gradient_predivide_factor, num_groups, groups, process_set, scale_local_gradients,
    )  # fmt: skip
    tape._policy.keep_layers_local(local_layers)
    return tape
