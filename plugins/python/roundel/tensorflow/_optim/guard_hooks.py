"""Tells the guard against drift of each reduction, and of each optimizer's update."""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from roundel.common._keras._compat import trained_variables
from roundel.common._keras.local import ids_of, policy_of
from roundel.common._policy import Policy
from roundel.common._types import Function
from roundel.common._variables import key_of
from roundel.tensorflow._drift.guard import VariableGuard, find_guards
from roundel.tensorflow._drift.registry import guard_for
from roundel.tensorflow._drift.variables import is_guardable
from roundel.tensorflow._graph.call_hooks import outside
from roundel.tensorflow._graph.origins import LOCAL, UNKNOWN, origin_of, reductions_in
from roundel.tensorflow._graph.reads import handles_behind, variable_arguments, variables_for
from roundel.tensorflow._graph.run_hooks import at_each_run, count_runs
from roundel.tensorflow._graph.writes import note_write
from roundel.tensorflow._optim.reduce_once import is_kept_local, local_to_tape
from roundel.tensorflow._types import Gradient, Optimizer, Tensor, Variable

_TRACED_UNWRAPPED = (
    "this function was traced before DistributedOptimizer wrapped its optimizer, so it would apply "
    "each rank's own gradients: wrap the optimizer first, or make the function anew. With Keras, "
    "call compile() again"
)

_thread = threading.local()


def is_roundels(strategy: tf.distribute.Strategy) -> bool:
    return hasattr(strategy, "_roundel_synchronizer")


def is_in_replica() -> bool:
    """Whether this is inside `run` of Roundel's MirroredStrategy."""
    return (
        is_roundels(tf.distribute.get_strategy()) and not tf.distribute.in_cross_replica_context()
    )


def is_in_optimizer() -> bool:
    """Whether this is inside the update of an optimizer that is not wrapped."""
    return getattr(_thread, "is_inside", False)


@contextlib.contextmanager
def guarding(
    gradients: Sequence[Gradient | None],
    variables: Sequence[Variable],
    policy: Policy,
    counts: bool = True,
    by_tape: bool = False,
) -> Iterator[tuple[VariableGuard | None, list[Variable]]]:
    """Tells the guard of the reduction inside. Yields the guard and the mirrored variables."""
    if is_in_replica():
        raise ValueError(
            "MirroredStrategy sums the gradients itself: inside strategy.run, use neither "
            "DistributedOptimizer nor DistributedGradientTape"
        )
    shared: list[Variable] = []
    local = list(policy._local.values())
    for variable in variables if policy.includes_this_rank() else ():
        is_local = policy.is_local(variable) if by_tape else is_kept_local(variable, policy)
        (local if is_local else shared).append(variable)
    arguments = variable_arguments() if counts else {}
    given = [arguments[key] for v in shared if arguments and (key := key_of(v)) in arguments]
    shared = list(filter(is_guardable, shared))
    if given:
        count_runs(functools.partial(_guard_arguments, gradients, given, ids_of(shared), policy))
    guard = guard_for(shared, policy.ranks)
    if guard is not None:
        guard.leave_out(list(filter(is_guardable, local)))
        if counts:
            guard.before_pass()
    yield guard, shared
    if guard is not None and counts:
        guard.after_pass(gradients, shared, policy.passes)


def _guard_arguments(
    gradients: Sequence[Gradient | None],
    given: list[Tensor],
    traced: set[int],
    policy: Policy,
    runs: int,
) -> None:
    """Guards the variables that a call passed as arguments, which the trace has not seen."""
    if not given:
        return
    # During the trace, captured variables look like arguments. The first call drops them.
    given[:] = [tensor for tensor in given if tf.is_symbolic_tensor(outside(tensor))]
    variables = variables_for([h for h in handles_behind(given) if id(h) not in traced])
    for _ in range(runs if variables else 0):
        with guarding(gradients, variables, policy):
            pass


def _require_unwrapped(optimizer: Optimizer, is_local: bool, variables: Sequence[Variable]) -> None:
    """Raises if the optimizer was wrapped after this update was traced.

    Gradients of unknown origin are accepted if a distributed tape may have reduced them.
    """
    if policy_of(optimizer) and (is_local or all(local_to_tape(v, ()) is None for v in variables)):
        raise RuntimeError(_TRACED_UNWRAPPED)


def _note_update(
    optimizer: Optimizer, gradients: Sequence[Gradient | None], variables: Sequence[Variable]
) -> None:
    guarded = [variable for variable in variables if hasattr(variable, "handle")]
    for variable in guarded:  # Older optimizers write through ops of their own.
        note_write(variable.handle)
    for guard in next(filter(None, map(find_guards, guarded)), {}).values():
        guard.after_update(optimizer, guarded)
    if tf.inside_function():
        origin = UNKNOWN.union(*(origin_of(g) for g in gradients if g is not None))
        if not reductions_in(origin):
            check = functools.partial(_require_unwrapped, optimizer, LOCAL in origin, guarded)
            at_each_run("before", check)


def _watched(apply: Function) -> Function:
    """Wraps an optimizer's `apply` or `apply_gradients`, to tell the guard of each update."""
    names = list(inspect.signature(apply).parameters)

    @functools.wraps(apply)
    def watched(optimizer: Optimizer, *args: object, **kwargs: Any) -> object:
        is_foreign = tf.distribute.has_strategy() and not is_roundels(tf.distribute.get_strategy())
        if is_in_optimizer() or policy_of(optimizer) or is_foreign:
            return apply(optimizer, *args, **kwargs)
        given = {**dict(zip(names[1:], args, strict=False)), **kwargs}
        if "grads_and_vars" in given:
            pairs = given["grads_and_vars"] = list(given["grads_and_vars"])
        _thread.is_inside = True
        try:
            result = apply(optimizer, **given)
        finally:
            _thread.is_inside = False
        if "grads_and_vars" in given:
            _note_update(optimizer, [pair[0] for pair in pairs], [pair[1] for pair in pairs])
        else:
            variables = given.get("trainable_variables") or trained_variables(optimizer)
            _note_update(optimizer, given["grads"], variables)
        return result

    return tf.autograph.experimental.do_not_convert(watched)  # type: ignore[no-any-return]


@functools.cache
def _watch(kind: type, name: str) -> None:
    setattr(kind, name, _watched(getattr(kind, name)))


def watch_optimizers() -> None:
    """Makes optimizers that are not wrapped report their updates, in each loaded Keras."""
    _watch(tf.compat.v1.train.Optimizer, "apply_gradients")
    for keras in filter(None, map(sys.modules.get, ("keras", "tf_keras"))):
        scaler, base = keras.mixed_precision.LossScaleOptimizer, keras.optimizers.Optimizer
        if not hasattr(base, "stateless_apply"):
            for kind in (base, keras.optimizers.legacy.Optimizer, *scaler.__subclasses__()):
                _watch(kind, "apply_gradients")
        elif keras.backend.backend() == "tensorflow":
            _watch(base, "apply")
            _watch(scaler, "apply")
