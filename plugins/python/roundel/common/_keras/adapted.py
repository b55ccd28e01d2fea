"""Saves and restores what layers hold outside their weights: vocabularies, bins and statistics."""

from __future__ import annotations

import contextlib
import gc
import pickle
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from roundel.common._exchange import exchange_json
from roundel.common._keras._compat import (
    IS_ADAPTED,
    built_input_shape,
    captured_by,
    dataset_graphs_among,
    take_place_of_table,
    unfreeze_vocabulary,
)
from roundel.common._keras._types import Tensor, Value
from roundel.common._keras.arrays import to_numpy
from roundel.common._keras.layers import is_a, retrace
from roundel.common._objects import broadcast_bytes
from roundel.common._process_sets import Ranks

if TYPE_CHECKING:
    from keras import Layer

_KINDS = ("IndexLookup", "Discretization", "Normalization", "FeatureSpace")
_MAPPED_BEFORE = (
    "layer {!r} has got rank {}'s state, but on rank {} a dataset was mapped through it before, "
    "and keeps the old one: call mirror() on the layer before Dataset.map, or adapt it to the same "
    "data on all ranks"
)
# Reading a vocabulary is slow, so it is cached until the layer gets a new table.
_vocabularies: weakref.WeakKeyDictionary[Layer, tuple[object, bytes]] = weakref.WeakKeyDictionary()


def _kind_of(layer: Layer) -> str | None:
    return next((kind for kind in _KINDS if is_a(layer, kind)), None)


def _vocabulary(layer: Layer) -> bytes:
    table, saved = _vocabularies.get(layer, (None, b""))
    if table is not layer.lookup_table:
        tokens = weights = None
        if layer.lookup_table.size() > 0:
            tokens = [np.asarray(token, object).item() for token in layer.get_vocabulary()]
            if layer.output_mode == "tf_idf":
                weights = to_numpy(layer.idf_weights_const)[: len(tokens)].tolist()
        saved = pickle.dumps((tokens, weights))
        _vocabularies[layer] = layer.lookup_table, saved
    return saved


def _listed(value: Value | None) -> object:
    return None if value is None else to_numpy(value).tolist()


def _capture(layer: Layer) -> object:
    kind = _kind_of(layer)
    if kind == "IndexLookup":
        return _vocabulary(layer)
    if kind == "Discretization":
        return _listed(layer.bin_boundaries), _listed(getattr(layer, "summary", None))
    if kind == "Normalization":
        shape = tuple(built_input_shape(layer)) if layer.built else None
        # Leave out the first dimension, which is only the size of some batch.
        return (
            shape and (None, *shape[1:]),
            _listed(layer.input_mean),
            _listed(layer.input_variance),
        )
    return getattr(layer, IS_ADAPTED)


def _apply(layer: Layer, saved: Any) -> None:
    kind = _kind_of(layer)
    if kind == "IndexLookup":
        _set_vocabulary(layer, saved)
    elif kind == "Discretization":
        _set_bins(layer, *saved)
    elif kind == "Normalization":
        shape, layer.input_mean, layer.input_variance = saved
        if shape and (layer.input_mean is not None or not layer.built):
            layer.build(shape)
    else:
        setattr(layer, IS_ADAPTED, saved)


def _set_vocabulary(layer: Layer, saved: bytes) -> None:
    tokens, weights = pickle.loads(saved)
    if tokens is None:
        return
    old = layer.lookup_table
    unfreeze_vocabulary(layer)
    layer.set_vocabulary(tokens, idf_weights=weights)
    take_place_of_table(old, layer.lookup_table)
    _vocabularies[layer] = layer.lookup_table, saved
    # Saving the model would write `input_vocabulary`, so update that too.
    if layer.input_vocabulary is not None:
        layer.input_vocabulary, layer.input_idf_weights = tokens, weights


def _set_bins(
    layer: Layer, boundaries: list[float] | None, summary: list[list[float]] | None
) -> None:
    layer.bin_boundaries = boundaries
    if summary is None:
        return
    if not layer.built:
        layer.build(None)
    if hasattr(layer.summary, "assign"):  # In Keras 2 it is a weight of no fixed shape.
        layer.summary.assign(summary)
    else:
        layer.summary = np.array(summary, np.float32)


def capture(layers: Sequence[Layer]) -> list[tuple[str, object]]:
    """Returns the kind and the state of each layer that has state outside its weights."""
    return [(kind, _capture(layer)) for layer in layers if (kind := _kind_of(layer))]


def _cached_from_weights(layers: Sequence[Layer]) -> list[Layer]:
    """Returns the layers whose `finalize_state` computes a cache from their weights.

    Keras 2 gives every layer that method. Lookups and bins are left out: it would adapt them again.
    """
    return [
        layer
        for layer in layers
        if getattr(getattr(layer, "finalize_state", None), "__qualname__", "Layer.")[:6] != "Layer."
        and not hasattr(layer, "get_vocabulary")
        and not is_a(layer, "Discretization")
        and layer.built
    ]


def _fingerprint(layers: Sequence[Layer]) -> list[bytes]:
    weights = [weight for layer in layers for weight in layer.weights if hasattr(weight, "assign")]
    return [to_numpy(weight).tobytes() for weight in weights]


@contextlib.contextmanager
def loading(layers: Sequence[Layer], saved: list[tuple[str, object]]) -> Iterator[None]:
    """Applies what `capture` returned. The body sets the weights, and caches are then updated."""
    adaptable = list(filter(_kind_of, layers))
    # The lists can differ if one rank has another model on the same weights, as for export.
    is_alike = list(map(_kind_of, adaptable)) == [kind for kind, _ in saved]
    pairs = zip(adaptable, saved, strict=True) if is_alike else ()
    changed = [(layer, state) for layer, (_, state) in pairs if _capture(layer) != state]
    for layer, state in changed:
        _apply(layer, state)
    caching = _cached_from_weights(layers)
    before = _fingerprint(caching)
    yield
    for layer in caching:
        layer.finalize_state()
    if changed or before != _fingerprint(caching):
        for layer in layers:
            retrace(layer)


def _constants(layer: Layer) -> list[Tensor | list[float]]:
    """Returns the values that a trace of the layer captures: tensors, or a list in an attribute."""
    if is_a(layer, "Discretization"):
        return [np.array(_listed(layer.bin_boundaries) or [], np.float32).tolist()]
    found = (getattr(layer, name, None) for name in ("mean", "variance", "idf_weights_const"))
    return [constant for constant in found if constant is not None]


def _frozen_state(layer: Layer) -> list[object]:
    """Returns what an old trace would have frozen: the constants, and the output's width."""
    encodes = hasattr(layer, "lookup_table") and layer.output_mode != "int"
    width = encodes and not layer.pad_to_max_tokens and layer.vocabulary_size()
    return [width, *map(_listed, _constants(layer))]


def _traced_objects(layer: Layer) -> list[Tensor | list[float]]:
    """Returns the objects that show that a graph contains a trace of the layer."""
    is_lookup = hasattr(layer, "lookup_table")
    return [layer.lookup_table.resource_handle] if is_lookup else _constants(layer)


def _mapped_in_datasets() -> list[object]:
    """Returns what the functions of this process's datasets have captured. The search is slow."""
    gc.collect()
    graphs = dataset_graphs_among(gc.get_objects())
    ops = [op for graph in graphs for op in graph.get_operations() if op.type == "Bucketize"]
    captured = [tensor for graph in graphs for tensor in captured_by(graph)]
    return captured + [op.get_attr("boundaries") for op in ops]


def _holds(mapped: Sequence[object], objects: Sequence[object]) -> bool:
    lists = [each for each in mapped if isinstance(each, list)]
    return any(o in lists if isinstance(o, list) else any(o is x for x in mapped) for o in objects)


@contextlib.contextmanager
def mirroring(layers: Sequence[Layer], root_rank: int, ranks: Ranks) -> Iterator[None]:
    """Like `loading`, with the root's state. All ranks must call it, outside any graph."""
    saved = pickle.loads(
        broadcast_bytes(lambda: pickle.dumps(capture(layers)), root_rank, "roundel.layers", ranks)
    )
    before = [
        (each, _frozen_state(each), _traced_objects(each)) for each in filter(_kind_of, layers)
    ]
    with loading(layers, saved):
        yield
    if not saved:
        return
    changed = [
        (layer, objects) for layer, state, objects in before if _frozen_state(layer) != state
    ]
    mapped = _mapped_in_datasets() if changed else []
    stale = next((layer.name for layer, objects in changed if _holds(mapped, objects)), "")
    for rank, name in exchange_json(stale, "roundel.mapped", ranks).items():
        if name:
            raise ValueError(_MAPPED_BEFORE.format(name, root_rank, rank))
