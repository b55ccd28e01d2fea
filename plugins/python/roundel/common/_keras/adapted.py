"""What layers hold outside their weights: vocabularies, bins and cached statistics."""

import contextlib
import pickle
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from roundel.common._keras.arrays import to_numpy
from roundel.common._keras.layers import is_a, retrace
from roundel.common._objects import broadcast_bytes
from roundel.common._process_sets import Ranks

_KINDS = ("IndexLookup", "Discretization", "Normalization", "FeatureSpace")
# Reading a vocabulary is slow, and a new one comes in a new table.
_vocabularies: "weakref.WeakKeyDictionary[Any, tuple[object, bytes]]" = weakref.WeakKeyDictionary()


def _kind_of(layer: Any) -> str | None:
    return next((kind for kind in _KINDS if is_a(layer, kind)), None)


def _vocabulary(layer: Any) -> bytes:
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


def _listed(value: Any) -> Any:
    return None if value is None else to_numpy(value).tolist()


def _capture(layer: Any) -> Any:
    kind = _kind_of(layer)
    if kind == "IndexLookup":
        return _vocabulary(layer)
    if kind == "Discretization":
        return _listed(layer.bin_boundaries), _listed(getattr(layer, "summary", None))
    if kind == "Normalization":
        shape = tuple(layer._build_input_shape) if layer.built else None
        # The first dimension is that of some batch.
        return (
            shape and (None, *shape[1:]),
            _listed(layer.input_mean),
            _listed(layer.input_variance),
        )
    return layer._is_adapted


def _apply(layer: Any, saved: Any) -> None:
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
        layer._is_adapted = saved


def _set_vocabulary(layer: Any, saved: bytes) -> None:
    tokens, weights = pickle.loads(saved)
    if tokens is None:
        return
    layer.set_vocabulary(tokens, idf_weights=weights)
    _vocabularies[layer] = layer.lookup_table, saved
    if layer.input_vocabulary is not None:  # A saved model would get this one.
        layer.input_vocabulary, layer.input_idf_weights = tokens, weights


def _set_bins(layer: Any, boundaries: list[float] | None, summary: list[Any] | None) -> None:
    layer.bin_boundaries = boundaries
    if summary is None:
        return
    if not layer.built:
        layer.build(None)
    if hasattr(layer.summary, "assign"):  # In Keras 2 it is a weight of no fixed shape.
        layer.summary.assign(summary)
    else:
        layer.summary = np.array(summary, np.float32)


def capture(layers: Sequence[Any]) -> list[tuple[str, Any]]:
    """The kind and the state of each layer that has any outside its weights."""
    return [(kind, _capture(layer)) for layer in layers if (kind := _kind_of(layer))]


def _cached_from_weights(layers: Sequence[Any]) -> list[Any]:
    """Keras 2 gives every layer a `finalize_state`, and lookups compute theirs from counts."""
    return [
        layer
        for layer in layers
        if getattr(getattr(layer, "finalize_state", None), "__qualname__", "Layer.")[:6] != "Layer."
        and not hasattr(layer, "get_vocabulary")
        and not is_a(layer, "Discretization")
        and layer.built
    ]


def _fingerprint(layers: Sequence[Any]) -> list[bytes]:
    weights = [weight for layer in layers for weight in layer.weights if hasattr(weight, "assign")]
    return [to_numpy(weight).tobytes() for weight in weights]


@contextlib.contextmanager
def loading(layers: Sequence[Any], saved: list[tuple[str, Any]]) -> Iterator[None]:
    """Applies what `capture` gave. The body sets the weights, and the caches then follow them."""
    adaptable = list(filter(_kind_of, layers))
    # One rank may hold a further model around the same weights, as for export.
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


def mirroring(
    layers: Sequence[Any], root_rank: int, ranks: Ranks
) -> contextlib.AbstractContextManager[None]:
    """`loading` of the root's state. All ranks call it, outside any graph."""
    data = broadcast_bytes(
        lambda: pickle.dumps(capture(layers)), root_rank, "roundel.layers", ranks
    )
    return loading(layers, pickle.loads(data))
