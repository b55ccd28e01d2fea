"""Saves what callbacks remember, such as the best loss: the attributes that training changes."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from roundel.common._keras._compat import TENSORBOARD_STEP
from roundel.common._keras.fit.writers import SavesTables
from roundel.common._keras.layers import is_a, package_of
from roundel.common._mirroring import attributes

if TYPE_CHECKING:
    from keras.callbacks import Callback

Memory = Mapping[str, dict[str, object]]
"""Maps each callback's key to its changed attributes."""

# Keras 3 negates `min_delta` once in each process, when it learns which direction is better.
_NEVER = {"params", "min_delta"}
# For these callbacks, save only the listed attributes. The others refer to open files.
_ONLY = {"TensorBoard": {TENSORBOARD_STEP}, "CSVLogger": set(), "BackupAndRestore": set()}

# Each callback's attributes when it was first seen. Those that are unchanged came from the script's
# arguments, and are not saved.
_as_made: weakref.WeakKeyDictionary[Callback, dict[str, object]] = weakref.WeakKeyDictionary()


def keyed(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """Returns the callbacks that may have state, under keys that stay the same after a restart."""
    counts: collections.Counter[str] = collections.Counter()
    found = {}
    for callback in callbacks:
        saves = is_a(callback, "ModelCheckpoint") or isinstance(callback, SavesTables)
        if saves or package_of(type(callback)) != "roundel":
            kind = f"{type(callback).__name__} {getattr(callback, 'monitor', '')}"
            counts[kind] += 1
            found[f"{kind} {counts[kind]}"] = callback
    return found


def is_known(callback: Callback) -> bool:
    return callback in _as_made


def _capture(callback: Callback) -> dict[str, object]:
    if not is_known(callback):
        _as_made[callback] = attributes.fingerprints(vars(callback))
    changed = attributes.capture(callback, _as_made[callback])
    allowed = next((names for kind, names in _ONLY.items() if is_a(callback, kind)), changed)
    return {name: changed[name] for name in changed if name in allowed and name not in _NEVER}


def capture(callbacks: Mapping[str, Callback]) -> Memory:
    return {key: _capture(callback) for key, callback in callbacks.items()}


def apply(callbacks: Mapping[str, Callback], memory: Memory) -> None:
    for key, callback in callbacks.items():
        attributes.apply(callback, memory.get(key, {}))
