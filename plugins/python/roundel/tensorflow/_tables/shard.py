"""A table's variable, and the optimizers' slots that go with it.

The variable of an external table holds this rank's rows. Any other table keeps its rows in the
engine, and its variable is a placeholder. That one's gradient is indexed by the table's keys, and a
TableUpdater hands it to the engine.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from roundel import _native
from roundel.common._keras._compat import STORED_VALUE
from roundel.common._types import Capsule
from roundel.common._variables import anchor_of
from roundel.sparse._optimizers import FusedOptimizer, native_optimizer
from roundel.sparse._shard import Shard, all_shards
from roundel.tensorflow._dlpack import from_capsule, to_capsule
from roundel.tensorflow._graph.control_flow import require
from roundel.tensorflow._graph.table_gradients import dense_gradient_message, squared_norm
from roundel.tensorflow._tables.gpu_exchange import Group, exchange_headers, groups_of
from roundel.tensorflow._types import Gradient, Optimizer, Tensor, Variable


def shard_of(variable: Variable) -> "TensorFlowShard | None":
    reference = getattr(anchor_of(variable), "_roundel_shard", None)
    shard: TensorFlowShard | None = None if reference is None else reference()
    return shard


def require_all_rows(variables: Iterable[Variable]) -> None:
    for shard in filter(None, map(shard_of, variables)):
        if message := shard.missing_rows():
            raise ValueError(message)


def state_behind(slot: Variable) -> "tuple[TensorFlowShard, str] | None":
    """Returns the table behind a legacy optimizer's slot, and its array's name in the engine."""
    reference, position = getattr(anchor_of(slot), "_roundel_slot", (lambda: None, 0))
    if (shard := reference()) is None or position >= len(names := shard.native.state_names()):
        return None
    return shard, names[position]  # Keras makes its slots in the order of the engine's arrays.


def plain_of(variable: Variable) -> tf.Variable:
    """Returns TensorFlow's own variable, which in Keras 3 lies inside another."""
    return variable if isinstance(variable, tf.Variable) else getattr(variable, STORED_VALUE)


def rows_at(variable: Variable, positions: Tensor) -> Tensor:
    """Gathers rows in place, since reading the variable could copy all of it."""
    rows = tf.raw_ops.ResourceGather(resource=variable.handle, indices=positions, dtype=tf.float32)
    return tf.stop_gradient(rows)


def read_rows(variable: Variable, positions: Capsule) -> Capsule:
    """Like `rows_at`, but takes and returns DLPack capsules."""
    return to_capsule(rows_at(variable, from_capsule(positions)))


def write_rows(variable: Variable, positions: Tensor, rows: Tensor) -> None:
    tf.raw_ops.ResourceScatterUpdate(resource=variable.handle, indices=positions, updates=rows)


@contextlib.contextmanager
def updating_all(shards: Iterable["TensorFlowShard"]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for shard in shards:
            stack.enter_context(shard.updating())
        yield


class TensorFlowShard(Shard):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.variable: Variable = None
        self.slots: weakref.WeakKeyDictionary[Optimizer, dict[str, Variable]] = (
            weakref.WeakKeyDictionary()
        )
        """By optimizer, and then by name."""
        self.follows = not self.is_external and self.optimizer is None
        """Whether its fused optimizer is chosen to match the Keras optimizer that steps it."""
        self.followed: weakref.ref[Optimizer] | None = None
        """The optimizer whose state it holds."""
        self.wrappers: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        """For each optimizer whose wrappers have stepped it, the id of the first that has."""
        self.drops_keys = bool(kwargs.get("capacity") or kwargs.get("expire_after"))
        self.plain_gradients = 0
        """How many of its gradients have come from tapes that were not distributed."""
        self.unapplied_gradients: tf.Variable | None = None
        """How many of its gradients have been computed since its last step."""
        self.tape_averages = False
        """Whether the last distributed tape that computed its gradient uses op=Average."""
        self.start_alone: Callable[[], Callable[[tf.IndexedSlices, float], None] | None] = lambda: (
            None
        )
        """Returns the function that applies a gradient at a rate once this rank has joined."""
        self._apply_alone: Callable[[tf.IndexedSlices, float], None] | None = None
        self._received: list[tuple[Tensor, Tensor]] = []
        self._has_been_stepped = False
        self.is_on_gpu = False
        """Whether lookups use TensorFlow's ops and NCCL, and not the engine's code for the host."""
        self._is_served = False
        """Whether this rank, having joined, has already done its part of the current command."""
        self.key_type = tf.int64
        self.is_updating = False
        """Whether Roundel, or an optimizer that it has wrapped, is using the variable."""

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        before, self.is_updating = self.is_updating, True
        try:
            yield
        finally:
            self.is_updating = before

    def missing_rows(self) -> str | None:
        """Returns an error message if the variable does not hold the whole table, or else None."""
        if self.is_external and self.variable.shape[0] == self.rows:
            return None
        return (
            f"this rank's variable does not hold all rows of the sharded table {self.name!r}: use "
            "dump and load of roundel.tensorflow.sparse, or for serving roundel.keras.to_local"
        )

    @property
    def is_partial(self) -> bool:
        """Whether other ranks have rows that this one lacks, or the other way round."""
        return self.native.placement != "replicated" and _native.size() > 1

    def require_rows_in_variable(self) -> None:
        if not (self.is_external or self.is_updating):
            raise ValueError(
                f"the engine holds the rows of table {self.name!r}, and not this variable: read "
                "them with gather or export of roundel.tensorflow.sparse, and leave the table out "
                "of any penalty over variables"
            )

    def require_writable(self) -> None:
        if not (self.is_external or self.is_updating):
            raise ValueError(
                f"the engine holds the rows of table {self.name!r}, and not this variable: set "
                "them with assign of roundel.tensorflow.sparse, and step them with the optimizer "
                "that OptimizerWrapper or DistributedOptimizer returns"
            )

    def require_average(self, optimizer: Optimizer) -> None:
        if getattr(optimizer, "use_ema", False):
            self.require_averageable()

    def require_averageable(self) -> None:
        if not self.is_external:
            raise ValueError(
                f"a moving average would miss the rows of table {self.name!r}, which the engine "
                "holds: use a static table without optimizer=, or keep the best rows with "
                "EarlyStopping or roundel.keras.callbacks.ShardedCheckpoint"
            )

    def require_slices(self, gradient: Gradient) -> None:
        if not isinstance(gradient, tf.IndexedSlices):
            raise ValueError(dense_gradient_message(self.name))

    def follow(self, fused: FusedOptimizer) -> None:
        self.native.set_optimizer(native_optimizer(fused))
        self.optimizer = fused

    def require_support(self, optimizer: Optimizer) -> None:
        self.require_elementwise(optimizer)
        self.require_average(optimizer)
        for option in ("clipnorm", "global_clipnorm", *(() if self.is_external else ["clipvalue"])):
            if getattr(optimizer, option, None) is not None:
                raise ValueError(
                    f"an optimizer with {option} cannot clip the sharded table {self.name!r}: use "
                    "sparse.clip_by_global_norm, or give the tables to another optimizer"
                )

    def require_sum_of_lookups(
        self, gradient: Gradient, is_averaged: bool | Tensor = False
    ) -> None:
        """Refuses a dense gradient: only the gradients of lookups are already summed over ranks."""
        if not isinstance(gradient, tf.IndexedSlices):
            message = (
                f"the gradient of table {self.name!r} is dense, so the loss may use its shard "
                "directly, and that part cannot be averaged: use the optimizer's weight_decay, or "
                "penalise the rows that lookups give"
            )
            require(is_averaged, message)

    def adopt(self, variable: Variable) -> None:
        self.variable = variable
        anchor_of(variable)._roundel_shard = weakref.ref(self)
        self._mark_part(variable)

    def adopt_slot(self, optimizer: Optimizer, name: str, slot: Variable) -> None:
        self.slots.setdefault(optimizer, {})[name] = slot
        self._mark_part(slot)
        if self.follows and hasattr(optimizer, "get_slot"):
            position = list(self.slots[optimizer]).index(name)
            anchor_of(slot)._roundel_slot = weakref.ref(self), position

    def _mark_part(self, variable: Variable) -> None:
        anchor_of(variable)._roundel_mirrored = self.is_mirrored

    def begin_serving(self) -> None:
        self._apply_alone, self._received, self._has_been_stepped = self.start_alone(), [], False
        self._is_served = False

    def rows_at(self, positions: Tensor) -> Tensor:
        return rows_at(self.variable, positions)

    def _follow_exchange(self, serve: Callable[["Group[TensorFlowShard]", int], None]) -> None:
        """Serves all tables of a command, when the engine calls back for the first on a GPU."""
        was_served, self._is_served = self._is_served, False
        if was_served or not self.is_on_gpu:
            return
        compression, *ids = exchange_headers([]).numpy().view("uint64").tolist()
        known = {s.native.id: s for s in all_shards() if isinstance(s, TensorFlowShard)}
        shards = [known[table] for table in ids]
        for later in shards[shards.index(self) + 1 :]:
            later._is_served = True
        with tf.device(plain_of(self.variable).device):
            for group in groups_of(shards):
                serve(group, compression)

    def read(self, positions: Capsule) -> Capsule:
        def serve(group: Group[TensorFlowShard], compression: int) -> None:
            keys, splits, _ = group.nothing_to_send()
            group.exchange_rows(keys, splits, compression)

        self._follow_exchange(serve)
        return read_rows(self.variable, positions)

    def add_gradient(self, more: _native.sparse.Rows, carry: float) -> None:
        def serve(group: Group[TensorFlowShard], _compression: int) -> None:
            arrived = group.exchange_gradients(*group.nothing_to_send())
            for shard, part in zip(group.shards, arrived, strict=True):
                shard._received.append(part)

        self._follow_exchange(serve)
        self._received.append((from_capsule(more.keys), from_capsule(more.values)))

    def squared_norm(self) -> float:
        return sum(float(squared_norm(values)) for _, values in self._received)

    def step_alone(self, step: _native.sparse.Step) -> None:
        received, self._received, self._has_been_stepped = self._received, [], True
        if step.skipped or not received:
            return
        if self._apply_alone is None:
            raise RuntimeError(
                f"this rank has joined before its first step, so it knows no optimizer for table "
                f"{self.name!r}: give it one batch, which may be empty"
            )
        positions, values = (tf.concat(parts, 0) for parts in zip(*received, strict=True))
        shape = tf.constant(list(self.variable.shape), tf.int64)
        with self.updating():
            self._apply_alone(tf.IndexedSlices(values * step.scale, positions, shape), step.rate)

    def end_serving(self) -> None:
        # A frozen table gets gradients too, if it shares a lookup with one that trains.
        is_unstepped = not self._has_been_stepped and self._apply_alone is None
        if self._received and is_unstepped and self.variable.trainable:
            raise RuntimeError(
                f"table {self.name!r} has missed updates while this rank had joined: wrap its "
                "optimizer in DistributedOptimizer or OptimizerWrapper"
            )
