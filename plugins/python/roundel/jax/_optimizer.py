"""The Optax transformation."""

from typing import Any

from roundel.common._compression import Compressor, Unchanged, split_compressor
from roundel.common._ops import Adasum, Average, Max
from roundel.common._policy import WRAPPED_TWICE, Policy
from roundel.common._process_sets import ProcessSet, global_process_set, ranks_of
from roundel.jax._collectives import reduce_tree
from roundel.jax._guard import OptaxGuard


def reduce_gradients(gradients: Any, policy: Policy) -> Any:
    return reduce_tree(policy.request(), gradients, policy.compression)


def reduce_with_votes(gradients: Any, votes: Any, policy: Policy) -> tuple[Any, Any]:
    """The guard's votes travel in the same group, unless that might lose them."""
    if split_compressor(policy.compression)[1] is Unchanged and policy.op != Adasum:
        totals, votes = reduce_gradients((gradients, votes), policy)
        return totals, votes
    return reduce_gradients(gradients, policy), reduce_gradients(votes, Policy(policy.ranks, Max))


class _Update:
    def __init__(self, own: Any, policy: Policy) -> None:
        self._own, self._policy = own, policy
        self._guard = OptaxGuard(policy.ranks)

    def init(self, params: Any) -> Any:
        self._guard.note_initial(params)
        return self._own.init(params)

    def __call__(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        policy, own = self._policy, self._own.update
        if not policy.includes_this_rank():
            return own(updates, state, params, **extra)
        if "value_fn" in extra:
            raise ValueError(
                "a line search would see one rank's loss alone, so value_fn is refused"
            )

        def on_gradients(votes: Any) -> tuple[Any, Any, Any, Any]:
            # Optax's names for the loss and its gradient, by which some optimizers steer.
            steering = {key: extra[key] for key in ("value", "grad") if key in extra}
            (totals, steering), votes = reduce_with_votes((updates, steering), votes, policy)
            return *own(totals, state, params, **{**extra, **steering}), totals, votes

        def on_steps(votes: Any) -> tuple[Any, Any, Any, Any]:
            steps, new_state = own(updates, state, params, **extra)
            totals, votes = reduce_with_votes(steps, votes, policy)
            return totals, new_state, totals, votes

        if policy.op == Adasum:  # It weighs the ranks' steps, and each rank has a state of its own.
            return self._guard.step(on_steps, updates, None, params)
        return self._guard.step(on_gradients, updates, state, params)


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
    update = _Update(optimizer, policy)
    return optax.GradientTransformationExtraArgs(update.init, update)
