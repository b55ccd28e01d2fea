"""The strategy, its replica context, and the `extended` object that TensorFlow calls."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

import tensorflow as tf

from roundel import _native
from roundel.common._keras.variables import is_of_table
from roundel.common._lifecycle import init
from roundel.common._ops import Sum
from roundel.common._policy import Policy
from roundel.common._types import Function
from roundel.tensorflow._compat import (
    MERGE_CALL,
    SCOPE,
    UpdateContext,
    as_replica_context,
    as_strategy_extended,
    record_summaries,
    strategy_of,
)
from roundel.tensorflow._optim.guard_hooks import guarding, is_in_optimizer
from roundel.tensorflow._optim.reduce_once import reduce_early
from roundel.tensorflow._strategy import collectives, datasets
from roundel.tensorflow._strategy.context import mark_as_merged, runs
from roundel.tensorflow._strategy.keras_hooks import StrategySynchronizer, hook_keras
from roundel.tensorflow._strategy.packing import Nest
from roundel.tensorflow._strategy.saving import hook_saving
from roundel.tensorflow._strategy.seeds import hook_seeds
from roundel.tensorflow._strategy.variables import create_variable, hook_variables, on_read_variable
from roundel.tensorflow._types import TensorLike, Variable

ReduceOp: TypeAlias = tf.distribute.ReduceOp


def _show_one_gpu(devices: Sequence[str] | None) -> None:
    """Hides the other ranks' GPUs."""
    if devices is not None and len(devices) != _native.size():
        raise ValueError(
            f"devices lists {len(devices)}, but the job has {_native.size()} ranks, with one "
            f"replica each: start it with roundelrun -np {len(devices)}, or leave devices out"
        )
    visible = tf.config.get_visible_devices("GPU")
    if devices is None:
        if _native.size() == 1 and len(visible) > 1:
            warnings.warn(
                f"this job has one rank, so it uses one of {len(visible)} GPUs: start it with "
                f"roundelrun -np {len(visible)}",
                stacklevel=3,
            )
        chosen = visible if len(visible) < 2 else [visible[_native.local_rank() % len(visible)]]
    else:
        own = tf.DeviceSpec.from_string(devices[_native.rank()])
        chosen = [visible[own.device_index or 0]] if own.device_type == "GPU" else []
    try:
        if chosen != visible:
            tf.config.set_visible_devices(chosen, "GPU")
    except RuntimeError:
        raise RuntimeError(
            "TensorFlow has claimed all GPUs already: make the MirroredStrategy before any tensor "
            "or dataset"
        ) from None


@functools.cache
def _hook_tensorflow() -> None:
    hook_saving()
    hook_seeds()
    hook_variables()


@as_replica_context
class _Replica(tf.distribute.ReplicaContext):
    """A replica context that uses Roundel's collectives, which bring their own gradients."""

    def all_reduce(self, reduce_op: ReduceOp | str, value: Nest, options: object = None) -> Nest:
        return collectives.reduce(reduce_op, value)

    def all_gather(self, value: Nest, axis: int, options: object = None) -> Nest:
        return collectives.gather(value, axis)

    def _run_merged(self, *args: object) -> object:
        return mark_as_merged(getattr(super(), MERGE_CALL)(*args))


def _unsupported(name: str) -> Function:
    def refuse(*_args: object, **_kwargs: object) -> None:
        raise NotImplementedError(
            f"Roundel's MirroredStrategy does not support {name}: use "
            "experimental_distribute_dataset and run"
        )

    return refuse


@as_strategy_extended
class _Extended(tf.compat.v1.distribute.StrategyExtended):
    """Code outside the replicas runs on all ranks, and each holds its own replica's values."""

    experimental_between_graph = False
    experimental_should_init = should_checkpoint = should_save_summary = True
    is_batch_size_global = True
    experimental_enable_get_next_as_optional = True  # Keras 2 then allows for empty batches.
    # A function that was traced outside the scope does not reduce, so it must be traced again.
    retraces_in_scope = True

    def __init__(self, strategy: MirroredStrategy) -> None:
        super().__init__(strategy)
        self._policy = Policy(op=Sum)

    @property
    def replica_count(self) -> int:
        return _native.size()

    @property
    def worker_devices(self) -> tuple[str]:
        return (f"/device:{'GPU' if tf.config.get_visible_devices('GPU') else 'CPU'}:0",)

    parameter_devices = worker_devices

    def non_slot_devices(self, var_list: Iterable[Variable]) -> tuple[str]:
        return self.worker_devices

    def has_many_workers(self) -> bool:
        return False

    def uses_merge_call(self) -> bool:
        return True

    def local_replica_id(self, replica_id_in_sync_group: int) -> int:
        return 0

    def global_replica_id(self, replica_id: int) -> int:
        return _native.rank()

    # Variables

    def make_scope(self, strategy: MirroredStrategy) -> contextlib.AbstractContextManager[object]:
        hook_keras()  # The program may have imported Keras since it made the strategy.
        scope: contextlib.AbstractContextManager[object] = getattr(super(), SCOPE)(strategy)
        return scope

    def make_variable(self, next_creator: Function, **kwargs: object) -> tf.Variable:
        return create_variable(next_creator, **kwargs)

    def variable_created_in_scope(self, v: Variable) -> bool:
        return is_of_table(v) or bool(super().variable_created_in_scope(v))

    def value_container(self, value: Variable) -> Variable:
        return value

    def read_var(self, v: Variable) -> tf.Tensor:
        return tf.identity(v)

    def own_results(self, val: Nest) -> tuple[Nest]:
        def own(value: TensorLike) -> object:
            found = on_read_variable(value) if isinstance(value, tf.Variable) else None
            return value if found is None else found.local

        return (tf.nest.map_structure(own, val),)

    def update_variable(
        self,
        var: Variable,
        fn: Function,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        group: bool,
    ) -> object:
        def whole(value: TensorLike) -> object:
            is_on_read = hasattr(value, "assign") and on_read_variable(value) is not None
            return tf.convert_to_tensor(value) if is_on_read else value

        # A mirrored variable must stay alike on all ranks, so it gets an ON_READ one's aggregate.
        if on_read_variable(var) is None:
            args, kwargs = tf.nest.map_structure(whole, (args, kwargs))
        else:
            runs.note()
        return self.run_update(None, fn, (var, *args), kwargs, group)

    def run_update(
        self,
        _devices: object,
        fn: Function,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        group: bool,
    ) -> object:
        with UpdateContext(0):
            result = fn(*args, **kwargs)
        return result if group else tf.nest.map_structure(lambda each: (each,), result)

    # Running and reducing

    def run_replica(
        self, fn: Function, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        try:
            with _Replica(strategy_of(self), _native.rank()):
                return fn(*args, **kwargs)
        finally:
            runs.note()

    def reduce_value(self, reduce_op: ReduceOp, value: Nest, *_: object) -> Nest:
        return collectives.reduce(reduce_op, value)

    def reduce_values(
        self, reduce_op: ReduceOp, pairs: Iterable[tuple[Nest, Variable]], _options: object
    ) -> Nest:
        pairs = list(pairs)
        values, variables = [value for value, _ in pairs], [variable for _, variable in pairs]
        are_trained = all(hasattr(v, "assign") and on_read_variable(v) is None for v in variables)
        if not (reduce_op == ReduceOp.SUM and are_trained and is_in_optimizer()):
            return collectives.reduce(reduce_op, values)
        gradients = collectives.own_values(values)
        with guarding(gradients, variables, self._policy):
            return reduce_early(gradients, variables, self._policy)

    def gather_value(self, value: Nest, _to: object, axis: int, *_: object) -> Nest:
        return collectives.gather(value, axis)

    def broadcast_value(self, tensor: Nest, _destinations: object) -> Nest:
        return collectives.aggregate(tf.VariableAggregation.ONLY_FIRST_REPLICA, tensor)

    # Inputs

    def distribute_dataset(
        self, dataset: tf.data.Dataset, options: tf.distribute.InputOptions | None
    ) -> tf.distribute.DistributedDataset:
        if _is_per_replica(options):
            raise NotImplementedError(
                "InputReplicationMode.PER_REPLICA needs distribute_datasets_from_function"
            )
        return datasets.split_dataset(dataset)

    def dataset_from_function(
        self,
        dataset_fn: Callable[[tf.distribute.InputContext], tf.data.Dataset],
        options: tf.distribute.InputOptions | None,
    ) -> tf.distribute.DistributedDataset:
        context, size = tf.distribute.InputContext, _native.size()
        if _is_per_replica(options):
            return datasets.own_dataset(dataset_fn(context(size, _native.rank(), size)))
        return datasets.deal_dataset(dataset_fn(context(1, 0, size)))

    def value_from_function(self, value_fn: Function) -> object:
        return value_fn(tf.distribute.experimental.ValueContext(_native.rank(), _native.size()))

    v1_dataset_iterator = _unsupported("make_dataset_iterator")
    v1_input_fn_iterator = _unsupported("make_input_fn_iterator")
    v1_numpy_dataset = _unsupported("experimental_make_numpy_dataset")
    v1_run_steps = _unsupported("experimental_run_steps_on_iterator")


def _is_per_replica(options: tf.distribute.InputOptions | None) -> bool:
    mode = getattr(options, "experimental_replication_mode", None)
    return bool(mode == tf.distribute.InputReplicationMode.PER_REPLICA)


# Keras 2 scales losses only under TensorFlow's own classes, so this derives from one.
class MirroredStrategy(tf.distribute.MirroredStrategy):
    """Replaces `tf.distribute.MirroredStrategy`, with one replica in each rank of the job.

    It calls `init()`, and shows each rank one GPU. All ranks must run the same script.

    Args:
        devices: One for each rank. By default a rank takes the GPU of its local rank, or the CPU.
        cross_device_ops: Has no effect.

    Raises:
        ValueError: `devices` has another length than the job has ranks.
        RuntimeError: TensorFlow has claimed all GPUs already.
    """

    _roundel_synchronizer = StrategySynchronizer

    def __init__(
        self, devices: Sequence[str] | None = None, cross_device_ops: object = None
    ) -> None:
        init()
        _show_one_gpu(devices)
        tf.distribute.Strategy.__init__(self, _Extended(self))
        hook_keras()
        _hook_tensorflow()
        if _native.rank() > 0:
            record_summaries(False)
