"""What Keras 2 and 3 need beyond the strategy's interface: they count on seeing all replicas."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import tensorflow as tf

from roundel.common._keras._compat import build_from_specs, wrap_gradient_sum, wrap_step_reduction
from roundel.common._keras.fit.forwarding import FitBackend, Logs
from roundel.common._keras.fit.hook import hook_fit
from roundel.common._keras.fit.replicas import Replicas
from roundel.common._keras.fit.synchronizer import FitSynchronizer
from roundel.common._keras.fit.writers import target_of
from roundel.common._keras.layers import is_keras_2, layers_in, loaded_packages
from roundel.common._keras.local import batch_statistics
from roundel.common._keras.metrics import State
from roundel.common._keras.variables import optimizers_of
from roundel.common._policy import Policy
from roundel.common._process_sets import global_process_set
from roundel.common._types import Function
from roundel.tensorflow._compat import is_function_call
from roundel.tensorflow._optim.fit import BACKEND
from roundel.tensorflow._optim.guard_hooks import is_roundels, watch_optimizers
from roundel.tensorflow._strategy import collectives
from roundel.tensorflow._strategy.context import alone, is_merged
from roundel.tensorflow._strategy.keras_layers import hook_layers
from roundel.tensorflow._strategy.packing import Nest
from roundel.tensorflow._strategy.saving import argument, saved_once, variables_in
from roundel.tensorflow._strategy.variables import read_totals
from roundel.tensorflow._types import Gradient, Tensor, Variable

if TYPE_CHECKING:
    from keras import Model
    from keras.callbacks import Callback


class _Replicas(Replicas):
    def __init__(self, model: Model, backend: FitBackend) -> None:
        self.model, self.start, self.backend = model, None, backend
        self.optimizers, self._optimizer_hooks = optimizers_of(model), []
        self.policy, self.process_set = Policy(), global_process_set
        self.keeps_statistics, self.has_stepped = False, True

    def mirror(self, root_rank: int) -> None:
        # An unbuilt model's variables get rank 0's values when they are created.
        if self.model.built:
            super().mirror(root_rank)


class StrategySynchronizer(FitSynchronizer):
    """Leaves the logs and the batches alone, since the strategy keeps those in step."""

    def __init__(self, model: Model, callbacks: Sequence[Callback], epochs: range) -> None:
        super().__init__(_Replicas(model, BACKEND._replace(build=None)), callbacks, epochs)

    def call(self, callback: Callback, hook: str, *args: object) -> None:
        with alone(target_of(callback) is not None):
            super().call(callback, hook, *args)

    def on_train_begin(self, logs: Logs | None = None) -> None:
        read_totals(variables_in(self.model))
        super().on_train_begin(logs)

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        if self._reads_batches and any(each.targets for each in self._arguments.values()):
            read_totals(variables_in(self.model))
        super().on_train_batch_end(batch, logs)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        read_totals(variables_in(self.model))
        super().on_epoch_end(epoch, logs)

    def on_train_end(self, logs: Logs | None = None) -> None:
        super().on_train_end(logs)
        # Keras 3 keeps these for each replica, and outside the replicas they are the first one's.
        if batch_statistics(layers_in(self.model)):
            self._replicas.mirror(0)

    def _build_optimizer(self) -> None:
        if self.model.built:
            super()._build_optimizer()

    def _end_batches(self) -> list[State]:
        return []

    def _combined(self, logs: Logs, states: list[State]) -> Logs:
        return dict(logs)


def _reducing_steps(reduce_per_replica: Function, is_summed: bool) -> Function:
    """Wraps the function that combines a step's results, so that it covers all ranks.

    Keras 2 sums what a step returns, apart from its metrics' results. Keras 3 takes the mean.
    """

    def reduction_of(value: Tensor, asked: str) -> str | None:
        if not tf.is_tensor(value) or is_merged(value) or asked == "first":
            return None
        # A metric's result is no longer marked once it has left a compiled function.
        is_compiled = tf.is_symbolic_tensor(value) and is_function_call(value.op)
        return "SUM" if (is_summed and not is_compiled) or asked == "sum" else "MEAN"

    @functools.wraps(reduce_per_replica)
    def reduce(values: Nest, strategy: tf.distribute.Strategy, reduction: str) -> Nest:
        if not is_roundels(strategy):
            return reduce_per_replica(values, strategy, reduction)
        if reduction == "concat":
            rows = tf.nest.map_structure(lambda v: v[None] if v.shape.rank == 0 else v, values)
            return collectives.gather(rows, 0)
        flat = tf.nest.flatten(values)
        ops = [reduction_of(value, reduction) for value in flat]
        for op in ("SUM", "MEAN"):
            chosen = [index for index, own in enumerate(ops) if own == op]
            totals = tf.nest.flatten(collectives.reduce(op, [flat[index] for index in chosen]))
            for index, total in zip(chosen, totals, strict=True):
                flat[index] = total
        return tf.nest.pack_sequence_as(values, flat)

    return reduce


def _summing_by_variable(all_reduce: Function) -> Function:
    """Wraps Keras 3's sum of gradients, so that the strategy gets their variables too.

    The buckets, the guard and tables need those.
    """

    @functools.wraps(all_reduce)
    def summing(optimizer: object, pairs: Sequence[tuple[Gradient, Variable]]) -> object:
        replica = tf.distribute.get_replica_context()
        if replica is None or not is_roundels(replica.strategy):
            return all_reduce(optimizer, pairs)
        totals = replica.merge_call(lambda own: own.extended.batch_reduce_to("SUM", pairs))
        return [(total, variable) for total, (_, variable) in zip(totals, pairs, strict=True)]

    return summing


def _finite_everywhere(check_finite: Function) -> Function:
    """Wraps `check_finite`, so that all ranks skip a step if any of them overflows.

    Keras 3 checks the gradients before they are summed.
    """

    @functools.wraps(check_finite)
    def checking(*args: object) -> Tensor:
        is_finite: Tensor = check_finite(*args)
        if not is_roundels(tf.distribute.get_strategy()):
            return is_finite
        return tf.logical_not(collectives.reduce("SUM", tf.logical_not(is_finite)))

    return checking


def _on_whole_batch(predict_on_batch: Function) -> Function:
    """Makes `predict_on_batch` call `predict`, which splits the batch among the ranks.

    Keras 3 would give each replica the whole batch, so gathering would repeat the rows.
    """

    @functools.wraps(predict_on_batch)
    def predicting(model: Model, x: Nest) -> object:
        if not is_roundels(model.distribute_strategy):
            return predict_on_batch(model, x)
        return model.predict(x, batch_size=len(tf.nest.flatten(x)[0]), verbose=0)

    return predicting


@functools.cache
def _hook(keras: ModuleType) -> None:
    if keras.backend.backend() != "tensorflow":
        return
    watch_optimizers()
    hook_fit("tensorflow", BACKEND)
    hook_layers(keras)
    model = keras.Model
    wrap_step_reduction(model, functools.partial(_reducing_steps, is_summed=is_keras_2(keras)))
    for owner, name in [
        *((model, name) for name in ("save", "save_weights", "export")),
        (keras.models, "save_model"),
        (keras.saving, "save_model"),
    ]:
        setattr(owner, name, saved_once(getattr(owner, name), argument("filepath")))
    if not is_keras_2(keras):
        wrap_gradient_sum(keras.optimizers.Optimizer, _summing_by_variable)
        build_from_specs(model, lambda each: is_roundels(each.distribute_strategy))
        scaler = keras.optimizers.LossScaleOptimizer
        scaler.check_finite = _finite_everywhere(scaler.check_finite)
        model.predict_on_batch = _on_whole_batch(model.predict_on_batch)


def hook_keras() -> None:
    for keras in loaded_packages():
        _hook(keras)
