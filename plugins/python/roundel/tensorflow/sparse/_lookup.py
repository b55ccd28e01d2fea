"""Looks rows up in several tables at once, and gives the gradients of that."""

from collections.abc import Sequence
from typing import TypeAlias

import tensorflow as tf

from roundel.common._compression import Compressor, Unchanged, table_compression
from roundel.sparse._shard import pooling_of_bags
from roundel.tensorflow._compat import could_possibly_record, variable_accessed
from roundel.tensorflow._graph.control_flow import run_out_of_order
from roundel.tensorflow._graph.table_gradients import KeyedSlices
from roundel.tensorflow._ops.table_ops import act, explaining_devices, fields_of, ids_of, number
from roundel.tensorflow._tables.shard import plain_of, rows_at
from roundel.tensorflow._types import Gradient, Tensor, TensorLike, Variable
from roundel.tensorflow.sparse._feature import Feature
from roundel.tensorflow.sparse._gpu_lookup import GpuLookup
from roundel.tensorflow.sparse._keys import keys_for
from roundel.tensorflow.sparse._own_keys import read_own
from roundel.tensorflow.sparse._tables import table_of

Matrix: TypeAlias = Tensor | tf.RaggedTensor | tf.SparseTensor
"""Ids or weights, with one row for each bag."""


def _as_ragged(value: Matrix) -> tf.RaggedTensor:
    if isinstance(value, tf.SparseTensor):
        value = tf.sparse.reorder(value)
        return tf.RaggedTensor.from_value_rowids(
            value.values, value.indices[:, 0], value.dense_shape[0]
        )
    return value if isinstance(value, tf.RaggedTensor) else tf.RaggedTensor.from_tensor(value)


def bags(param: Variable, ids: Matrix, weights: Matrix | None, combiner: str) -> Feature:
    """Describes a lookup that pools each row of `ids`."""
    pooling = pooling_of_bags(combiner, "a combiner")
    ids = ids if isinstance(ids, tf.SparseTensor | tf.RaggedTensor) else tf.convert_to_tensor(ids)
    if ids.shape.rank not in (None, 2):
        raise ValueError(f"ids must have a row for each bag, not the shape {ids.shape}")
    count, ids = ids.shape[:1], _as_ragged(ids)
    if weights is not None:
        weights = _as_ragged(weights)
        tf.debugging.assert_equal(weights.row_splits, ids.row_splits, "weights must match the ids")
        weights = tf.cast(weights.flat_values, tf.float32)
    shard = table_of(param)
    return Feature(shard, keys_for(shard, ids.flat_values), pooling, ids.row_splits, weights, count)


def lookup(
    features: Sequence[Feature], training: bool | Tensor | None, compression: Compressor
) -> list[Tensor]:
    in_engine = table_compression(compression)
    on_gpu = [feature for feature in features if feature.shard.is_on_gpu]
    on_host = [feature for feature in features if not feature.shard.is_on_gpu]
    with explaining_devices():
        # This goes first, so that a dynamic table gets no keys if an id is out of range here.
        gpu = GpuLookup(on_gpu, in_engine) if on_gpu else None
        outputs = _look_up_on_host(on_host, training, in_engine) if on_host or not gpu else []
    if gpu is not None:
        from_gpu, from_host = map(iter, gpu.outputs(outputs))
        outputs = [next(from_gpu if f.shard.is_on_gpu else from_host) for f in features]
    for output, feature in zip(outputs, features, strict=True):
        output.set_shape(feature.shape.concatenate([feature.shard.width]))
    return outputs


def _look_up_on_host(
    features: Sequence[Feature], training: bool | Tensor | None, compression: int
) -> list[Tensor]:
    shards = list({id(feature.shard): feature.shard for feature in features}.values())
    external = [shard for shard in shards if shard.is_external]
    # `training` is None if the model's call() does not take it. Then guess from the tape.
    is_guessed, training = (
        training is None,
        could_possibly_record() if training is None else training,
    )
    weighted = [feature.weights is not None for feature in features]
    given = [t for f in features for t in (f.ids, f.offsets, f.weights) if t is not None]
    op_handle, *wanted = act(
        "route",
        [number(training), *given],
        [tf.int64] * (1 + len(external)),
        tables=ids_of([feature.shard for feature in features]),
        poolings=[feature.pooling.value for feature in features],
        weighted=weighted,
        compression=compression,
    )
    rows = [rows_at(shard.variable, at) for shard, at in zip(external, wanted, strict=True)]
    for shard in shards:
        variable_accessed(plain_of(shard.variable))
    weights = [feature.weights for feature in features if feature.weights is not None]
    outputs: list[Tensor] = act(
        "finish",
        [op_handle, *rows, *(shard.variable.handle for shard in shards), *weights],
        [tf.float32] * len(features),
        untrained=[s.name for s in shards if s.rows is None and is_guessed and not training],
        held=[None if shard.is_external else shard.name for shard in shards],
        shapes=[list(shard.variable.shape) for shard in shards],
        weighted=weighted,
    )
    return outputs


@tf.RegisterGradient("RoundelSparse")
def _gradient(op: tf.Operation, *gradients: Gradient | None) -> list[Gradient | None]:
    fields = fields_of(op)
    if fields["action"] == "route":
        return [None] * len(op.inputs)
    if fields["action"] == "read":
        rows = tf.convert_to_tensor(gradients[0])
        shape = tf.constant([1, fields["width"]], tf.int64)
        return [None, None, None, KeyedSlices(rows, op.inputs[2], shape, fields["table"])]
    if fields["action"] != "finish":
        raise NotImplementedError("a lookup in a sharded table has no second derivative")
    if fields["untrained"]:
        raise ValueError(
            f"the dynamic tables {fields['untrained']} need training=True to be trained"
        )
    shapes = fields["shapes"]
    sent, *of_weights = act(
        "send_gradients",
        [op.inputs[1], *(tf.convert_to_tensor(g) for g in gradients if g is not None)],
        [tf.int64, *[tf.float32] * len(gradients)],
        given=[gradient is not None for gradient in gradients],
    )
    parts = act("receive_gradients", [sent], [tf.int64, tf.float32] * len(shapes))
    run_out_of_order(parts[0])  # So that the dense gradients start meanwhile.
    results = []
    for keys, rows, shape, held in zip(
        parts[::2], parts[1::2], shapes, fields["held"], strict=True
    ):
        keys.set_shape([None])
        rows.set_shape([None, shape[1]])
        slices = rows, keys, tf.constant(shape, tf.int64)
        results.append(KeyedSlices(*slices, held) if held else tf.IndexedSlices(*slices))
    for gradient, is_weighted in zip(of_weights, fields["weighted"], strict=True):
        gradient.set_shape([None])
        results += [gradient] if is_weighted else []
    return [*[None] * (len(op.inputs) - len(results)), *results]


def all2all_dense_embedding(
    param: Variable,
    indices: TensorLike | tf.RaggedTensor,
    *,
    training: bool | Tensor | None = True,
    compression: Compressor = Unchanged,
) -> Tensor:
    """Looks up a row for each id. All ranks must call it.

    Args:
        param: The table.
        indices: The ids, dense or ragged. A dynamic table also takes strings.
        training: If false, a dynamic table inserts no keys, and gives zeros for unknown ones.
        compression: How to compress the data in transit, such as `Compression.fp16`.

    Returns:
        A tensor with the shape of `indices`, and the table's width as one more dimension.

    Raises:
        TypeError: `param` is not a table.
        tf.errors.InvalidArgumentError: An id is out of range on any rank.
    """
    if hasattr(param, "look_up_locally"):  # `to_local` has replaced the table with a local copy.
        return param.look_up_locally(indices)
    if isinstance(indices, tf.RaggedTensor):
        rows = all2all_dense_embedding(
            param, indices.flat_values, training=training, compression=compression
        )
        return indices.with_flat_values(rows)
    ids = keys_for(table_of(param), indices)
    return lookup([Feature(table_of(param), ids, shape=ids.shape)], training, compression)[0]


def lookup_sparse(
    params: Variable | Sequence[Variable],
    sp_ids: Matrix | Sequence[Matrix],
    sp_weights: Matrix | Sequence[Matrix | None] | None = None,
    combiners: str | Sequence[str] | None = None,
    training: bool | Tensor | None = True,
    use_low_frequency_filter: bool = False,
    *,
    compression: Compressor = Unchanged,
) -> Tensor | list[Tensor]:
    """Looks up each row of ids, and pools its embeddings. All ranks must call it.

    Args:
        params: A table, or a list of tables. With a list, the next three arguments are lists too.
        sp_ids: A dense, ragged or sparse matrix, with one row for each bag.
        sp_weights: A weight for each id.
        combiners: "sum", "mean" (the default) or "sqrtn".
        training: If false, a dynamic table inserts no keys, and gives zeros for unknown ones.
        use_low_frequency_filter: Has no effect: a table's `admit_after` filters every lookup.
        compression: How to compress the data in transit, such as `Compression.fp16`.

    Returns:
        A row for each bag, or a list of such tensors.

    Raises:
        ValueError: The arguments do not match, or a combiner is unknown.
        tf.errors.InvalidArgumentError: An id is out of range on any rank.
    """
    if not isinstance(params, list | tuple):
        [combiner] = [combiners] if isinstance(combiners, str | None) else combiners
        single = [params], [sp_ids], [sp_weights], [combiner or "mean"], training
        return lookup_sparse(*single, compression=compression)[0]
    count = len(params)
    weights = sp_weights or [None] * count
    modes = [combiners or "mean"] * count if isinstance(combiners, str | None) else combiners
    if not isinstance(sp_ids, list | tuple) or {len(sp_ids), len(weights), len(modes)} != {count}:
        raise ValueError(
            f"sp_ids, sp_weights and combiners need an entry for each of {count} tables"
        )
    if all(hasattr(param, "look_up_locally") for param in params):
        return [
            param.look_up_locally(*rest)
            for param, *rest in zip(params, sp_ids, weights, modes, strict=True)
        ]
    return lookup(list(map(bags, params, sp_ids, weights, modes)), training, compression)


def sparse_read_and_evict(
    var: Variable, indices: TensorLike, name: str | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Reads keys that this rank holds, from a table that evicts none.

    Args:
        var: The table.
        indices: The ids.
        name: Has no effect.

    Returns:
        A row for each id, and the evicted keys and their rows, which are both empty.

    Raises:
        NotImplementedError: The table has a capacity, or its keys expire.
    """
    if (shard := table_of(var)).drops_keys:
        raise NotImplementedError(
            f"table {shard.name!r} evicts keys when it is stepped, and cannot return their rows. "
            "To keep all rows, leave out max_capacity, capacity and expire_after: the table then "
            "grows in host memory. To let them go, read with tf.nn.embedding_lookup"
        )
    return read_own(shard, indices), tf.zeros([0], shard.key_type), tf.zeros([0, shard.width])
