"""The part of a lookup whose tables are on a GPU."""

from collections.abc import Sequence

import tensorflow as tf

from roundel.common._lists import at, put
from roundel.tensorflow._graph.custom_gradients import proxy_for, with_gradient
from roundel.tensorflow._ops.table_ops import act, ids_of, number
from roundel.tensorflow._tables.gpu_exchange import exchange_headers, groups_of
from roundel.tensorflow._tables.shard import plain_of
from roundel.tensorflow._types import Gradient, Gradients, Tensor
from roundel.tensorflow.sparse._feature import Feature
from roundel.tensorflow.sparse._gpu_order import hook_backward_graphs
from roundel.tensorflow.sparse._gpu_pooling import pool
from roundel.tensorflow.sparse._gpu_routes import Routes, is_invalid

_NO_SECOND_DERIVATIVE = "a lookup in a sharded table has no second derivative"


def _input_for_engine(features: Sequence[Feature]) -> list[Tensor]:
    """Returns the ids and offsets to give the engine, which are empty if all are valid.

    If any is invalid, the engine gets them all, so that it raises the error on all ranks.
    """
    has_error = tf.cast(tf.reduce_any(list(map(is_invalid, features))), tf.int32)
    inputs = []
    for feature in features:
        inputs.append(tf.reshape(feature.ids, [-1])[: has_error * tf.size(feature.ids)])
        if feature.offsets is not None:
            inputs.append(feature.offsets[: 1 + has_error * tf.size(feature.offsets)])
    return inputs


class GpuLookup:
    """A lookup in tables on a GPU. The constructor fetches the rows."""

    def __init__(self, features: Sequence[Feature], compression: int) -> None:
        hook_backward_graphs()
        self._features, self._compression = features, compression
        self._shards = list(dict.fromkeys(feature.shard for feature in features))
        self._device = plain_of(self._shards[0].variable).device
        self._routes: list[tuple[Routes, list[int]]] = []
        """Each group's routes, with the indices of its features."""
        self._rows: list[Tensor] = [None] * len(features)
        with tf.device(self._device):
            self._begin()
            for group in groups_of(self._shards):
                chosen = [i for i, feature in enumerate(features) if feature.shard in group.shards]
                self._routes.append((Routes(group, at(chosen, features)), chosen))
            exchange_headers([compression, *ids_of(self._shards)])
            for routes, chosen in self._routes:
                put(self._rows, chosen, routes.fetch_rows(compression))
        self._finish()

    def _begin(self) -> None:
        inputs = _input_for_engine(self._features)
        with tf.device("/device:CPU:0"):
            self._op_handle, *_ = act(
                "route",
                [number(False), *inputs],
                [tf.int64] * (1 + len(self._shards)),
                tables=ids_of([feature.shard for feature in self._features]),
                poolings=[feature.pooling.value for feature in self._features],
                weighted=[False] * len(self._features),
                compression=self._compression,
            )

    def _finish(self) -> None:
        """Ends the engine's lookup, as a rank that has joined does after the exchange."""
        with tf.device("/device:CPU:0"):
            no_rows = [tf.zeros([0, shard.width]) for shard in self._shards]
            act("finish", [self._op_handle, *no_rows], [tf.float32] * len(self._features))

    def _announce_gradients(self) -> None:
        """Has the engine check that all ranks run backward through this lookup."""
        count = len(self._features)
        with tf.device("/device:CPU:0"):
            types = [tf.int64, *[tf.float32] * count]
            sent, *_ = act("send_gradients", [self._op_handle], types, given=[False] * count)
            act("receive_gradients", [sent], [tf.int64, tf.float32] * len(self._shards))
        exchange_headers([self._compression, *ids_of(self._shards)])

    def _send_gradients(self, gradients: Sequence[Gradient]) -> list[tf.IndexedSlices]:
        """Takes the gradients of the features' rows, and returns the gradients of the shards."""
        self._announce_gradients()
        results = {}
        with tf.device(self._device):
            for routes, chosen in self._routes:
                arrived = routes.send_gradients(
                    [tf.convert_to_tensor(gradients[i]) for i in chosen]
                )
                for shard, (positions, sums) in zip(routes.group.shards, arrived, strict=True):
                    sums = tf.raw_ops.PreventGradient(input=sums, message=_NO_SECOND_DERIVATIVE)
                    positions.set_shape([None])
                    sums.set_shape([None, shard.width])
                    shape = tf.constant(list(shard.variable.shape), tf.int64)
                    results[shard] = tf.IndexedSlices(sums, positions, shape)
        return [results[shard] for shard in self._shards]

    def outputs(self, from_host: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the features' outputs, and copies of those of the call's other tables.

        All pass through one op, so that ranks whose losses use different ones send alike.
        """
        count, end = len(self._features), len(self._features) + len(from_host)

        def backward(*gradients: Gradient) -> Gradients:
            of_tables = self._send_gradients(gradients[:count])
            return [*[None] * count, *gradients[count:end], *of_tables]

        with tf.device(self._device):
            proxies = [proxy_for(plain_of(shard.variable)) for shard in self._shards]
            results = with_gradient([*self._rows, *from_host, *proxies], backward)
            return list(map(pool, self._features, results[:count])), results[count:end]
