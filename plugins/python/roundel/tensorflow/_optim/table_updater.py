"""Steps the tables among one optimizer's variables."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from roundel import _native, sparse
from roundel.common._keras._compat import call_counter, decays, stored_learning_rate
from roundel.common._keras.optimizer import Update, hooks_of
from roundel.common._keras.variables import innermost
from roundel.common._ops import Average
from roundel.common._policy import Policy
from roundel.sparse._optimizers import FusedOptimizer, are_alike
from roundel.tensorflow._graph.control_flow import branch
from roundel.tensorflow._graph.origins import FOREIGN, LOCAL, Origin, decide, is_total, origin_of
from roundel.tensorflow._graph.run_hooks import at_each_run
from roundel.tensorflow._graph.table_gradients import scaled, squared_norm
from roundel.tensorflow._graph.table_parts import note_step
from roundel.tensorflow._ops.table_ops import act, ids_of, number
from roundel.tensorflow._optim.clipping import is_clipped_locally
from roundel.tensorflow._optim.rates import current_rates
from roundel.tensorflow._optim.reduce_once import local_to_tape
from roundel.tensorflow._tables.edits import refuse_edits_after_join
from roundel.tensorflow._tables.shard import TensorFlowShard, shard_of, updating_all
from roundel.tensorflow._types import Gradient, Gradients, Optimizer, Tensor, Variable

WRAPPER_OF = "_roundel_wrapper_of"
"""An attribute of OptimizerWrapper's results. Wrappers of one optimizer have the same value."""


def _fused_like(optimizer: Optimizer, shard: TensorFlowShard) -> FusedOptimizer:
    kind = type(optimizer).__name__
    with tf.init_scope():
        settings = optimizer.get_config() if hasattr(optimizer, "get_config") else {}
    decay = settings.get("weight_decay") if decays(optimizer, shard.variable) else None
    is_adam, eps = kind in ("Adam", "AdamW"), settings.get("epsilon", 0.0)
    if not (settings.get("amsgrad") or settings.get("decay") or (decay and not is_adam)):
        if is_adam or kind == "Adamax":
            betas = float(settings["beta_1"]), float(settings["beta_2"])
            if decay:
                return sparse.AdamW(betas=betas, eps=eps, weight_decay=decay)
            return (sparse.Adam if is_adam else sparse.Adamax)(betas=betas, eps=eps)
        if kind == "SGD":
            return sparse.SGD(momentum=float(settings["momentum"]), nesterov=settings["nesterov"])
        if kind == "Adadelta":
            return sparse.Adadelta(rho=float(settings["rho"]), eps=eps)
        if kind == "Adagrad":
            initial = settings["initial_accumulator_value"]
            # Only the legacy Adagrad adds epsilon after taking the square root.
            if hasattr(optimizer, "get_slot"):
                return sparse.Adagrad(initial_accumulator_value=initial, eps=eps)
            return sparse.Adagrad(initial_accumulator_value=initial + eps, eps=0)
        if kind == "Ftrl" and settings["learning_rate_power"] == -0.5:
            penalties = ("l1", "l2", "l2_shrinkage")
            return sparse.Ftrl(
                initial_accumulator_value=settings["initial_accumulator_value"],
                beta=float(settings["beta"]),
                **{name: float(settings[f"{name}_regularization_strength"]) for name in penalties},
            )
    raise ValueError(
        f"the dynamic table {shard.name!r} can follow only SGD, Adagrad, Adadelta, Adam, AdamW, "
        "Adamax and Ftrl, without amsgrad, another learning_rate_power, or any decay but Adam's "
        f"weight_decay, and not this {kind}: give the table an optimizer= of its own"
    )


def ensure_fused_optimizer(shard: TensorFlowShard, optimizer: Optimizer) -> None:
    """Gives a dynamic table that has no fused optimizer one with this optimizer's settings."""
    inner = innermost(optimizer)
    if not shard.follows or (shard.followed and shard.followed() is inner):
        return
    fused = _fused_like(inner, shard)
    is_of_another = shard.followed and shard.native.state_names()
    if is_of_another or (shard.optimizer and not are_alike(shard.optimizer, fused)):
        raise ValueError(
            f"the dynamic table {shard.name!r} has the state of another optimizer, and cannot "
            "start anew. Keep that one, whose learning_rate you may change; or give the table an "
            "optimizer= of its own, which stays with it"
        )
    shard.follow(fused)
    shard.followed = weakref.ref(inner)


def _rate_of(shard: TensorFlowShard, inner: Optimizer) -> Tensor:
    own = None if shard.optimizer is None else shard.optimizer.lr
    if isinstance(own, Callable) and not tf.is_tensor(own):  # type: ignore[arg-type]
        [steps] = act("count_steps", [], [tf.float64], tables=ids_of([shard]))
        return number(own(tf.cast(tf.reshape(steps, []), tf.int64)))  # type: ignore[misc, operator]
    if own is not None:
        return number(own)
    rate = stored_learning_rate(inner)
    rate = inner.learning_rate if rate is None else rate
    if hasattr(rate, "get_config"):  # A schedule.
        rate = rate(inner.iterations)
    return number(tf.convert_to_tensor(rate() if callable(rate) else rate))


def _require_support(optimizer: Optimizer, shard: TensorFlowShard) -> None:
    inner = innermost(optimizer)
    shard.require_support(inner)
    if inner is not optimizer and _accumulation(inner) > 1 and not shard.is_external:
        raise ValueError(
            f"table {shard.name!r} cannot have both loss scaling and gradient_accumulation_steps: "
            "use backward_passes_per_step"
        )


def _accumulation(inner: Optimizer) -> int:
    return getattr(inner, "gradient_accumulation_steps", None) or 1


def _loss_scales(optimizer: Optimizer) -> tuple[Tensor, Tensor]:
    """What the loss was multiplied by, and what the gradients have been divided by since."""
    if hasattr(optimizer, "scale_loss"):
        return number(tf.convert_to_tensor(optimizer.scale_loss(tf.constant(1.0)))), number(1)
    scale = number(getattr(optimizer, "loss_scale", 1))  # Keras 2 has the program divide.
    return scale, scale


def _is_from_tape(gradient: Gradient | None, shard: TensorFlowShard) -> Tensor:
    """Whether the gradient came from a distributed tape.

    If plain tapes also compute this table's gradients, the gradient's origin tag decides.
    """

    def rule(origins: list[Origin]) -> bool:
        [origin], is_taped = origins, local_to_tape(shard.variable, ()) is not None
        if LOCAL in origin and () not in origin:
            return False
        if not (is_taped and shard.plain_gradients) or _native.size() == 1:
            return is_taped
        if () not in origin or origin & {LOCAL, FOREIGN}:
            raise ValueError(
                f"Roundel cannot tell whether this gradient of table {shard.name!r} is the sum "
                "over the ranks, as from a plain tape, or their mean: it mixes both, or has come "
                "through NumPy. Take all of the table's gradients from one kind of tape"
            )
        return True

    origin = origin_of(gradient)
    if origin <= {FOREIGN}:  # The program may use the other kind of tape after this trace.
        at_each_run("before", functools.partial(rule, [origin]))
    return tf.convert_to_tensor(decide([origin], rule))


def _require_one_wrapper(optimizer: Optimizer, shard: TensorFlowShard) -> None:
    original = vars(optimizer).get(WRAPPER_OF)
    if original and shard.wrappers.setdefault(original, id(optimizer)) != id(optimizer):
        raise ValueError(
            f"another wrapper of this optimizer has the state of table {shard.name!r}: call "
            "OptimizerWrapper once, and keep what it returns"
        )


class _PendingTableStep(NamedTuple):
    position: int
    shard: TensorFlowShard
    divisor: Tensor
    """What the sum over the ranks is divided by."""


class TableUpdater:
    """Steps one optimizer's tables. It gives the engine sums, as a joined rank does too."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def intercept(
        self,
        gradients: Sequence[Gradient | None],
        variables: Sequence[Variable],
        update: Update,
        optimizer: Optimizer,
    ) -> tuple[Gradients, Update]:
        """Gives the gradients and the update that the optimizer is to have instead."""
        gradients = list(gradients)
        tables = {i: shard for i, v in enumerate(variables) if (shard := shard_of(v)) is not None}
        tables = {i: shard for i, shard in tables.items() if gradients[i] is not None}
        if not tables:
            return gradients, update
        note_step(shard.name for shard in tables.values())
        loss_scale, unscaled_by = _loss_scales(optimizer)
        # Each table's scale factor depends on `size`, so no table is updated before this check.
        checks = refuse_edits_after_join({shard: gradients[i] for i, shard in tables.items()})
        with tf.control_dependencies(checks):
            size, due, sums = tf.identity(number(_native.size())), [], []
        for i, shard in tables.items():
            self._prepare(shard, optimizer)
            is_taped = _is_from_tape(gradients[i], shard)
            by_tape = tf.where(is_taped & shard.tape_averages, size, 1.0)
            divisor = tf.where(is_taped, by_tape, size if self._policy.op == Average else 1.0)
            due.append(_PendingTableStep(i, shard, divisor))
            self._require_unchanged(shard, gradients[i], is_taped)
            if shard.is_external:
                gradients[i] = scaled(gradients[i], by_tape / divisor)
                continue
            rows: tf.IndexedSlices = gradients[i]
            sums += [rows.indices, rows.values, by_tape * unscaled_by]
            gradients[i] = tf.zeros(variables[i].shape)
        if held := [table.shard for table in due if not table.shard.is_external]:
            act("add_gradients", sums, tables=ids_of(held))
        return gradients, functools.partial(self._update, due, update, optimizer, loss_scale)

    def _require_unchanged(
        self, shard: TensorFlowShard, gradient: Gradient, is_taped: Tensor
    ) -> None:
        """Refuses a gradient that is no longer what the lookups gave, times a factor."""
        policy = self._policy
        if not shard.is_external:
            shard.require_slices(gradient)
        elif policy.reduces and not is_total(gradient, ()):
            shard.require_sum_of_lookups(gradient, is_taped)
        is_sum = policy.op == Average and _native.size() > 1
        if is_sum and is_clipped_locally(gradient, shard.variable, policy):
            raise ValueError(
                f"the gradient of table {shard.name!r} was clipped while it was the sum over the "
                "ranks, and not yet their mean: take it from a DistributedGradientTape"
            )

    def _prepare(self, shard: TensorFlowShard, optimizer: Optimizer) -> None:
        self._policy.require_fit_for_tables(shard.name)
        _require_support(optimizer, shard)
        _require_one_wrapper(optimizer, shard)
        ensure_fused_optimizer(shard, optimizer)
        shard.start_alone = functools.partial(_start_alone, weakref.ref(optimizer), shard.variable)

    def _update(
        self,
        due: list[_PendingTableStep],
        update: Update,
        optimizer: Optimizer,
        loss_scale: Tensor,
        totals: Gradients,
    ) -> object:
        inner, is_skipped = innermost(optimizer), tf.constant(False)
        if inner is not optimizer and getattr(optimizer, "dynamic", True):
            is_skipped = _share_overflow(due, totals)
        accumulated = self._policy.accumulation_divisor

        def step(tables: list[_PendingTableStep], passes: int) -> None:
            if not tables:
                return
            shards, inputs = [table.shard for table in tables], [number(is_skipped)]
            traced = [_rate_of(shard, inner) for shard in shards]
            rates = current_rates([shard.optimizer for shard in shards], traced)
            for table, rate in zip(tables, rates, strict=True):
                inputs += [rate, 1 / (table.divisor * loss_scale * accumulated * passes)]
            act("step", inputs, tables=ids_of(shards))

        if (passes := _accumulation(inner)) == 1:
            step(due, 1)
        else:
            # Keras adds up an external table's gradients itself, on a rank that has joined too.
            step([table for table in due if table.shard.is_external], 1)
            held = [table for table in due if not table.shard.is_external]
            is_last = tf.equal((call_counter(inner) + 1) % passes, 0)
            branch(is_last, lambda: step(held, passes), lambda: None)
        with updating_all(table.shard for table in due):
            return update(totals)


def _share_overflow(due: list[_PendingTableStep], totals: Gradients) -> Tensor:
    """Whether any rank's gradient is not finite. If so, the loss scaler on each will see a NaN."""
    own = [squared_norm(totals[table.position]) for table in due if table.shard.is_external]
    sums = act("measure", own, [tf.float64] * len(due), tables=ids_of([t.shard for t in due]))
    sums += [squared_norm(total) for total in totals if total is not None]
    is_finite = tf.reshape(tf.math.is_finite(tf.add_n(sums)), [])
    sizes = {i: t.shape.num_elements() for i, t in enumerate(totals) if isinstance(t, tf.Tensor)}
    dense = [(size, i) for i, size in sizes.items() if size]
    filled = [table for table in due if table.shard.variable.shape[0]]
    if dense:
        smallest = min(dense)[1]
        totals[smallest] = scaled(totals[smallest], tf.where(is_finite, 1.0, float("nan")))
    elif filled and (rows := totals[filled[0].position]) is not None:
        count = tf.where(is_finite, 0, 1)
        totals[filled[0].position] = tf.IndexedSlices(
            tf.pad(rows.values, [[0, count], [0, 0]], constant_values=float("nan")),
            tf.pad(rows.indices, [[0, count]]),
            rows.dense_shape,
        )
    return ~is_finite


def _start_alone(
    reference: weakref.ref[Optimizer], variable: Variable
) -> Callable[[Gradient, float], None] | None:
    hooks = hooks_of(reference())
    return None if hooks is None else hooks.stepping_alone(variable)
