"""The Optax transformation."""

from typing import Any

from roundel.common._compression import Compressor, Unchanged
from roundel.common._lifecycle import settings
from roundel.common._ops import Adasum, Average
from roundel.common._policy import WRAPPED_TWICE, Policy
from roundel.common._process_sets import ProcessSet, global_process_set, ranks_of
from roundel.jax._collectives import reduce_tree
from roundel.jax._mirror import verify_leaves
from roundel.jax._trees import labelled_leaves


def reduce_gradients(gradients: Any, policy: Policy) -> Any:
    return reduce_tree(policy.request(), gradients, policy.compression)


class _Update:
    def __init__(self, own: Any, policy: Policy) -> None:
        self._own, self._policy = own, policy

    def __call__(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        policy = self._policy
        if not policy.includes_this_rank():
            return self._own(updates, state, params, **extra)
        if "value_fn" in extra:
            raise ValueError(
                "a line search would see one rank's loss alone, so value_fn is refused"
            )
        # Optax has no count of steps that all optimizers keep.
        if settings.verify_every:
            verify_leaves(labelled_leaves(params), policy.ranks)
        # Optax's names for the loss and its gradient, by which some optimizers steer.
        steering = {key: extra[key] for key in ("value", "grad") if key in extra}
        if policy.op == Adasum:  # It weighs the ranks' steps, and not their gradients.
            steps, state = self._own(updates, state, params, **extra)
            return reduce_gradients(steps, policy), state
        totals, steering = reduce_gradients((updates, steering), policy)
        return self._own(totals, state, params, **{**extra, **steering})


def DistributedOptimizer(
    optimizer: Any,
    *,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    compression: Compressor = Unchanged,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns an Optax transformation that reduces the gradients, and gives them to `optimizer`.

    Its state is that of `optimizer`, so checkpoints load without Roundel.
    """
    import optax  # The rest of the adapter does without it.

    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise ValueError(f"optimizer must be an Optax transformation, not {optimizer!r}")
    if isinstance(optimizer.update, _Update):
        raise ValueError(WRAPPED_TWICE)
    policy = Policy(ranks_of(process_set), op, gradient_predivide_factor, compression)
    if isinstance(optimizer, optax.GradientTransformation):
        optimizer = optax.with_extra_args_support(optimizer)
    return optax.GradientTransformationExtraArgs(optimizer.init, _Update(optimizer.update, policy))
