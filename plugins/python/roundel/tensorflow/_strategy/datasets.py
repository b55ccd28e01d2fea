"""Datasets whose elements one rank reads and all ranks receive.

Only rank 0 runs the pipeline, so each example is seen once, however it shuffles. The pipeline packs
each rank's share in the background. The exchange is part of `get_next`, since in tf.data's threads
it would run ahead on some ranks.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable
from typing import TypeVar

import tensorflow as tf

from roundel import _native
from roundel.common._ops import Request
from roundel.tensorflow._compat import (
    CompositeTensor,
    DistributedDataset,
    as_composite_tensor,
    as_type_spec,
)
from roundel.tensorflow._graph.control_flow import in_v1_graph
from roundel.tensorflow._ops.dispatch import start
from roundel.tensorflow._strategy import batches
from roundel.tensorflow._strategy.packing import Nest, pack, unpack
from roundel.tensorflow._types import Tensor

T = TypeVar("T")


@as_type_spec
class _Spec(tf.TypeSpec):
    """Lets a tf.function take a split dataset or its iterator as an argument."""

    def __init__(self, source: tf.TypeSpec, element_spec: Nest, has_own_pipeline: bool) -> None:
        self._fields = source, element_spec, has_own_pipeline

    @property
    def value_type(self) -> type[_SplitInput]:
        return SplitIterator if isinstance(self._fields[0], tf.data.IteratorSpec) else SplitDataset

    @property
    def source_spec(self) -> tf.TypeSpec:
        return self._fields[0]

    def as_tuple(self) -> tuple[object, ...]:
        return self._fields

    def to_source(self, value: _SplitInput) -> object:
        return value.source

    def from_source(self, source: object) -> _SplitInput:
        return self.value_type(source, *self._fields[1:])


@as_composite_tensor
class _SplitInput(CompositeTensor):
    """The base of split datasets and their iterators.

    `source` gives the bytes for all ranks with their lengths, and never ends.
    """

    def __init__(self, source: tf.data.Dataset, element_spec: Nest, has_own_pipeline: bool) -> None:
        self.source, self._element_spec = source, element_spec
        self._has_own_pipeline = has_own_pipeline

    @property
    def element_spec(self) -> Nest:
        return self._element_spec

    @property
    def _own_spec(self) -> _Spec:
        source = tf.type_spec_from_value(self.source)
        return _Spec(source, self._element_spec, self._has_own_pipeline)


class SplitIterator(_SplitInput, tf.distribute.DistributedIterator):
    """All ranks must advance it together."""

    def __iter__(self) -> SplitIterator:
        return self

    def __next__(self) -> Nest:
        try:
            return self.get_next()
        except tf.errors.OutOfRangeError:
            raise StopIteration from None

    def get_next(self) -> Nest:
        return self._traced_get_next() if tf.executing_eagerly() else self._get_next()

    def get_next_as_optional(self) -> tf.experimental.Optional:
        return self._traced_optional() if tf.executing_eagerly() else self._optional()

    @functools.cached_property
    def _traced_get_next(self) -> Callable[[], Nest]:
        return self._traced(SplitIterator._get_next)

    @functools.cached_property
    def _traced_optional(self) -> Callable[[], tf.experimental.Optional]:
        return self._traced(SplitIterator._optional)

    def _traced(self, method: Callable[[SplitIterator], T]) -> Callable[[], T]:
        """Returns the method as a traced function, since its many small ops are slow eagerly."""
        function = _trace(method, self._own_spec)
        return functools.partial(function, *tf.nest.flatten(self, expand_composites=True))

    def _receive(self) -> tuple[Tensor, Tensor]:
        """Returns whether there is an element, and its bytes."""
        # The name keeps ranks that are at different datasets from taking each other's bytes.
        kind = zlib.crc32(repr(tf.nest.flatten(self.element_spec)).encode())
        name = f"roundel.next batch of dataset {kind:08x}, which all ranks must take"
        request = Request("alltoall", name, ())
        data, lengths = start(request, self.source.get_next(), on_host=True).wait()
        if not self._has_own_pipeline:
            return lengths[0] > 0, data
        shares = tf.RaggedTensor.from_row_lengths(data, lengths, validate=False)
        has_value, own = tf.reduce_any(shares[:, :1].flat_values > 0), shares[_native.rank()]
        message = "this rank's dataset is empty, and another rank's is not: give each a batch"
        with tf.control_dependencies([tf.Assert(~has_value | (tf.size(own) > 0), [message])]):
            return tf.identity(has_value), own[1:]

    def _get_next(self) -> Nest:
        has_value, data = self._receive()
        # Only an iterator can raise OutOfRangeError in a graph.
        checked = tf.cond(
            has_value, lambda: data, lambda: next(iter(tf.data.Dataset.from_tensors(data).take(0)))
        )
        return unpack(checked, self.element_spec)

    def _optional(self) -> tf.experimental.Optional:
        has_value, data = self._receive()
        specs, optional = self.element_spec, tf.experimental.Optional
        result = tf.cond(
            has_value,
            lambda: _respecified(optional.from_value(unpack(data, specs)), specs),
            lambda: optional.empty(specs),
        )
        return _respecified(result, specs)


def _respecified(optional: tf.experimental.Optional, specs: Nest) -> tf.experimental.Optional:
    parts = tf.nest.flatten(optional, expand_composites=True)
    return tf.nest.pack_sequence_as(tf.OptionalSpec(specs), parts, expand_composites=True)


@functools.lru_cache(maxsize=64)
def _trace(method: Callable[[SplitIterator], T], spec: _Spec) -> Callable[..., T]:
    def on_parts(*parts: Tensor) -> T:
        return method(tf.nest.pack_sequence_as(spec, parts, expand_composites=True))

    parts = tf.nest.flatten(spec, expand_composites=True)
    traced: Callable[..., T] = tf.function(on_parts, autograph=False).get_concrete_function(*parts)
    return traced


class SplitDataset(_SplitInput, DistributedDataset):
    """Gives this rank's share of each batch. All ranks must iterate over it together."""

    cardinality = tf.data.UNKNOWN_CARDINALITY

    def __iter__(self) -> SplitIterator:
        return SplitIterator(iter(self.source), self.element_spec, self._has_own_pipeline)

    def reduce(self, initial_state: T, reduce_func: Callable[[T, Nest], T]) -> T:
        """AutoGraph calls it for a `for` loop in a tf.function."""
        iterator = iter(self)

        def step(element: tf.experimental.Optional, state: T) -> tuple[object, T]:
            state = reduce_func(state, element.get_value())
            return iterator.get_next_as_optional(), state

        start = iterator.get_next_as_optional(), initial_state
        final: T = tf.while_loop(
            lambda element, _: element.has_value(), step, start, parallel_iterations=1
        )[1]
        return final


def _require_dataset(dataset: object) -> None:
    if not isinstance(dataset, tf.data.Dataset):
        raise TypeError(f"a tf.data.Dataset is needed, not {type(dataset).__name__}")
    if in_v1_graph():
        raise NotImplementedError(
            "Roundel cannot distribute a dataset in a v1 graph: give each rank its own with "
            "dataset.shard(hvd.size(), hvd.rank()), before any shuffle"
        )


def _joined(shares: list[Tensor]) -> tuple[Tensor, Tensor]:
    return tf.concat(shares, 0), tf.stack([tf.size(share) for share in shares])


def _received(
    packed: tf.data.Dataset, specs: Nest, cardinality: int, has_own_pipeline: bool = False
) -> SplitDataset:
    nothing = tf.zeros([0], tf.uint8), tf.zeros([_native.size()], tf.int32)
    if _native.rank() > 0 and not has_own_pipeline:
        packed = packed.take(0)
    source = packed.prefetch(2).concatenate(tf.data.Dataset.from_tensors(nothing).repeat())
    result = SplitDataset(source, specs, has_own_pipeline)
    result.cardinality = cardinality
    return result


def split_dataset(dataset: tf.data.Dataset) -> tf.distribute.DistributedDataset:
    """Splits each batch among the ranks, so that together they see each example once.

    Rank 0 reads the dataset, and sends the others their rows. All ranks get equally many batches.
    The last ranks' shares of a short batch may be empty.

    Args:
        dataset: The whole job's batches. All ranks must give one with the same element spec.

    Returns:
        This rank's batches, for a `for` loop, `iter` or `fit`. All ranks must take them together.
        Keras 2 needs `steps_per_epoch` for them.

    Raises:
        TypeError: `dataset` is no tf.data.Dataset.
        ValueError: Its elements are not batches.
    """
    _require_dataset(dataset)
    specs, ranks = batches.batched_specs(dataset.element_spec), _native.size()
    if not specs or any(spec.shape.rank == 0 for spec in specs):
        raise ValueError(
            f"a dataset of {dataset.element_spec} cannot be split among the ranks: call its "
            "batch() first, with the batch size of all ranks together"
        )
    fixed = specs[0].shape[:1].num_elements()

    def split(*element: Nest) -> tuple[Tensor, Tensor]:
        return _joined(list(map(pack, batches.shares_of(element, ranks))))

    share = fixed // ranks if fixed and fixed % ranks == 0 else None
    own_specs = batches.with_rows(dataset.element_spec, share)
    return _received(dataset.map(split), own_specs, _cardinality(dataset))


def deal_dataset(dataset: tf.data.Dataset) -> SplitDataset:
    """Gives rank 0's batches to the ranks in turn. Those left without one get an empty batch."""
    _require_dataset(dataset)
    ranks, count = _native.size(), _cardinality(dataset)

    def with_empty(*element: Nest) -> tuple[Tensor, Tensor]:
        # Only tensors of unknown length are batched as ragged ones.
        hide_length = functools.partial(tf.compat.v1.placeholder_with_default, shape=[None])
        return hide_length(pack(element)), hide_length(pack(batches.emptied(element)))

    def deal(full: tf.RaggedTensor, empty: tf.RaggedTensor) -> tuple[Tensor, Tensor]:
        shares = tf.concat([full, tf.gather(empty, [0] * ranks)], 0)[:ranks]
        return shares.flat_values, tf.ensure_shape(tf.cast(shares.row_lengths(), tf.int32), [ranks])

    specs = dataset.element_spec
    # As under TensorFlow's strategies, fixed shapes stay fixed, and so need a batch for each rank.
    is_fixed = all(spec.shape.is_fully_defined() for spec in batches.batched_specs(specs))
    if not is_fixed and count != tf.data.INFINITE_CARDINALITY and (count < 0 or count % ranks):
        specs = batches.with_rows(specs, None)
    packed = dataset.map(with_empty).ragged_batch(ranks, drop_remainder=is_fixed).map(deal)
    steps = count // ranks if is_fixed else -(-count // ranks)
    return _received(packed, specs, count if count < 0 else steps)


def own_dataset(dataset: tf.data.Dataset) -> SplitDataset:
    """Each rank reads its own pipeline, and then gets empty batches until all have run out."""
    _require_dataset(dataset)
    specs = dataset.element_spec

    def marked(element: Nest, is_read: bool) -> tuple[Tensor, Tensor]:
        """Packs the element for this rank, and for every rank a byte that holds `is_read`."""
        shares = [tf.constant([int(is_read)], tf.uint8)] * _native.size()
        shares[_native.rank()] = tf.concat([shares[0], pack(element)], 0)
        return _joined(shares)

    read = dataset.map(lambda *element: marked(element, True))
    empty = dataset.take(1).map(lambda *first: marked(batches.emptied(first), False))
    if _cardinality(dataset) != tf.data.INFINITE_CARDINALITY:
        specs = batches.with_rows(specs, None)
    packed = read.concatenate(empty.cache().repeat())
    return _received(packed, specs, SplitDataset.cardinality, has_own_pipeline=True)


def _cardinality(dataset: tf.data.Dataset) -> int:
    return int(dataset.cardinality()) if tf.executing_eagerly() else SplitDataset.cardinality
