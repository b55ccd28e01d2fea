"""The Optax transformation."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING

from roundel.common._compression import Compressor, Unchanged, split_compressor
from roundel.common._lifecycle import at_init, size
from roundel.common._ops import Adasum, Average, Max, Product, Sum
from roundel.common._policy import WRAPPED_TWICE, Policy
from roundel.common._process_sets import ProcessSet, global_process_set, ranks_of
from roundel.common._totals import REMEDY
from roundel.common._types import Function
from roundel.jax._collectives import reduce_tree
from roundel.jax._compat import clips_without_privacy
from roundel.jax._guard import OptaxGuard, checking
from roundel.jax._history import OwnSums
from roundel.jax._types import PyTree

if TYPE_CHECKING:
    from optax import GradientTransformation as Transformation


def reduce_gradients(gradients: PyTree, policy: Policy) -> PyTree:
    return reduce_tree(policy.request(), gradients, policy.compression, overlaps=True)


def reduce_with_digest(
    gradients: PyTree, digest_bits: PyTree, policy: Policy
) -> tuple[PyTree, PyTree]:
    """The guard's digest travels with the gradients, unless compression or Adasum may alter it."""
    if split_compressor(policy.compression)[1] is Unchanged and policy.op != Adasum:
        totals, digest_bits = reduce_gradients((gradients, digest_bits), policy)
        return totals, digest_bits
    return reduce_gradients(gradients, policy), reduce_gradients(
        digest_bits, Policy(policy.ranks, Max)
    )


class _Update:
    def __init__(self, own: Transformation, policy: Policy) -> None:
        self.own, self.policy = own, policy
        self._guard = OptaxGuard(policy.ranks)
        sums = policy.op in (Sum, Product) and len(policy.ranks or range(size())) > 1
        self._own_sums = OwnSums(policy.ranks, self._guard.number) if sums else None

    def init(self, params: PyTree) -> PyTree:
        self._guard.note_initial(params)
        return self.own.init(params)

    def __call__(
        self, updates: PyTree, state: PyTree, params: PyTree = None, **extra: object
    ) -> PyTree:
        policy, own = self.policy, self.own.update
        if not policy.includes_this_rank():
            return own(updates, state, params, **extra)
        if "value_fn" in extra:
            raise ValueError(
                "a line search would see one rank's loss alone, so value_fn is refused"
            )

        if self._own_sums and self._own_sums.may_hold(updates):
            raise ValueError(
                "the program has summed or gathered arrays that may be gradients, so this op may "
                f"count them twice. {REMEDY}"
            )

        def on_gradients(digest_bits: PyTree) -> tuple[PyTree, PyTree, PyTree, PyTree]:
            # Optax's names for the loss and its gradient, which some optimizers use in an update.
            steering = {key: extra[key] for key in ("value", "grad") if key in extra}
            (totals, steering), digest_bits = reduce_with_digest(
                (updates, steering), digest_bits, policy
            )
            return *own(totals, state, params, **{**extra, **steering}), totals, digest_bits

        def on_steps(digest_bits: PyTree) -> tuple[PyTree, PyTree, PyTree, PyTree]:
            steps, new_state = own(updates, state, params, **extra)
            totals, digest_bits = reduce_with_digest(steps, digest_bits, policy)
            return totals, new_state, totals, digest_bits

        if policy.op == Adasum:
            # Adasum combines the ranks' updates, and each rank has its own optimizer state.
            return self._guard.step(on_steps, updates, None, params)
        return self._guard.step(on_gradients, updates, state, params)


def DistributedOptimizer(
    optimizer: Transformation,
    *,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    compression: Compressor = Unchanged,
    process_set: ProcessSet = global_process_set,
) -> Transformation:
    """Makes an Optax transformation that reduces the gradients, and gives them to `optimizer`.

    Args:
        optimizer: An Optax transformation.
        op: Average (the default), Sum, Adasum, Min, Max or Product.
        gradient_predivide_factor: Gradients are divided by it before the sum and multiplied by it
            after, which can avoid overflow. It needs `op=Average`.
        compression: How to compress the data in transit, such as `Compression.fp16`.
        process_set: The ranks that take part.

    Returns:
        A transformation whose state is that of `optimizer`, so checkpoints load without Roundel.

    Raises:
        ValueError: An argument is invalid, or the optimizer is distributed already.
    """
    import optax  # Imported here, since the rest of the adapter works without Optax.

    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise ValueError(f"optimizer must be an Optax transformation, not {optimizer!r}")
    if isinstance(optimizer.update, _Update):
        raise ValueError(WRAPPED_TWICE)
    policy = Policy(ranks_of(process_set), op, gradient_predivide_factor, compression)
    if isinstance(optimizer, optax.GradientTransformation):
        optimizer = optax.with_extra_args_support(optimizer)
    _hook_optax()
    return _distributed(optimizer, policy)


def _distributed(optimizer: Transformation, policy: Policy) -> Transformation:
    update = _Update(optimizer, policy)
    return sys.modules["optax"].GradientTransformationExtraArgs(update.init, update)


def _reducing_first(chain: Function) -> Function:
    """Distributes the whole of a chain that would clip each rank's own gradients."""

    @functools.wraps(chain)
    def chained(*parts: Transformation) -> Transformation:
        updates = [getattr(part, "update", None) for part in parts]
        places = [index for index, update in enumerate(updates) if isinstance(update, _Update)]
        if len(places) == 1:
            ours = parts[index := places[0]].update
            # Differential privacy needs each example's own gradient.
            if clips_without_privacy(updates[:index]) and ours.policy.op != Adasum:
                whole = chain(*parts[:index], ours.own, *parts[index + 1 :])
                return _distributed(whole, ours.policy)
        return chain(*parts)

    return chained


def _hook_optax() -> None:
    if (optax := sys.modules.get("optax")) is not None and not hasattr(optax, "_roundel"):
        vars(optax).update(
            _roundel=True,
            chain=_reducing_first(optax.chain),
            apply_updates=checking(optax.apply_updates),
        )


_hook_optax()
at_init.append(_hook_optax)
