"""Saves and loads tables, with dense variables and optimizers, which are matched by position."""

import json
import os
import re
import warnings
from itertools import chain
from typing import Any

import tensorflow as tf

from roundel import _native, sparse
from roundel.common._keras._types import Optimizers, VariableSource
from roundel.common._keras.variables import (
    build_optimizer,
    chosen_optimizers,
    counter_of,
    innermost,
    is_of_table,
    optimizer_variables,
    trained_positions,
)
from roundel.common._lists import at
from roundel.common._types import StrPath
from roundel.common._variables import name_of, variables_of
from roundel.tensorflow._dlpack import from_capsule, to_capsule
from roundel.tensorflow._errors import as_op_errors
from roundel.tensorflow._optim.table_updater import ensure_fused_optimizer
from roundel.tensorflow._tables.shard import (
    TensorFlowShard,
    plain_of,
    read_rows,
    shard_of,
    write_rows,
)
from roundel.tensorflow._types import Optimizer, Tensor, Variable
from roundel.tensorflow.sparse._fit import gathered
from roundel.tensorflow.sparse._optimizers import SGD, is_of_keras_2, with_wrappers

_FRAMEWORK = "tensorflow"
# Slots are saved under the fused optimizers' names, so that each kind can load the other's.
_ADAM_NAMES = {
    "momentum": "first_moment",
    "m": "first_moment",
    "velocity": "second_moment",
    "v": "second_moment",
}


def _tables_in(variables: list[Variable]) -> dict[str, TensorFlowShard]:
    """Returns the tables by name. Unnamed ones are numbered in the order of their creation."""
    shards = sorted(set(filter(None, map(shard_of, variables))), key=lambda shard: shard.serial)
    names = [shard.given_name or f"table{index}" for index, shard in enumerate(shards)]
    if len(set(names)) < len(names):
        raise ValueError(f"two tables are called {max(names, key=names.count)!r}")
    return dict(zip(names, shards, strict=True))


def _groups(model: VariableSource, given: Optimizers) -> list[list[Optimizer]]:
    """Groups each optimizer with its wrappers, since each updates some of a step's variables."""
    groups = [with_wrappers(o) for o in chosen_optimizers(model, given) if not isinstance(o, SGD)]
    return list({id(group[0]): group for group in groups}.values())


def _as_seen_by(optimizer: Optimizer, variables: list[Variable]) -> list[Variable]:
    return list(map(plain_of, variables)) if is_of_keras_2(optimizer) else variables


def _write_rows(array: Variable, rows: _native.sparse.Rows) -> None:
    write_rows(array, from_capsule(rows.keys), from_capsule(rows.values))


def _saved_table(
    name: str, shard: TensorFlowShard, optimizers: list[Optimizer]
) -> _native.sparse.SavedTable:
    arrays = {"weight": shard.variable} if shard.is_external else {}
    for inner in map(innermost, optimizers if shard.is_external else ()):
        for key, slot in shard.slots.get(inner, {}).items():
            arrays[_ADAM_NAMES.get(key, key) if "Adam" in type(inner).__name__ else key] = slot
    return shard.saved_as(name, arrays, read_rows, _write_rows)


def _dense(variables: list[Variable], prefix: str) -> dict[str, Variable]:
    kept = [variable for variable in variables if not is_of_table(variable)]
    return {f"{prefix}/{index}": variable for index, variable in enumerate(kept)}


def _states(optimizers: list[Optimizer]) -> dict[str, Variable]:
    states = (_dense(optimizer_variables(o), f"optimizers/{i}") for i, o in enumerate(optimizers))
    return {key: variable for state in states for key, variable in state.items()}


def _labelled(variables: list[Variable], shards: dict[str, TensorFlowShard]) -> dict[str, Variable]:
    names = {shard: name for name, shard in shards.items()}
    tables = {f"tables/{names[s]}": v for v in variables if (s := shard_of(v)) in names}
    return {**_dense(variables, "variables"), **tables}


def _warn_of_accumulation(optimizers: list[Optimizer]) -> None:
    for each in optimizers:
        passes = getattr(innermost(each), "gradient_accumulation_steps", None)
        if passes and counter_of(each).numpy() % passes:
            message = "the checkpoint lacks the gradients that fused tables are accumulating"
            warnings.warn(f"{message}: dump after an update", RuntimeWarning, stacklevel=4)


def dump(path: StrPath, variables: VariableSource, optimizer: Optimizers = None) -> None:
    """Writes the tables, and rank 0's other variables, to a folder. All ranks must call it.

    Args:
        path: The checkpoint's folder.
        variables: Tables and other variables, or a model.
        optimizer: One or a list, whose state is saved too. By default it is the model's.

    Raises:
        ValueError: Two tables have the same name.
        OSError: The files cannot be written.
    """
    save(path, variables, optimizer, {})


def save(
    path: StrPath, variables: VariableSource, optimizer: Optimizers, progress: dict[str, Any]
) -> None:
    """`dump`, with values that `resume` gives back."""
    every, optimizers = variables_of(variables), list(chain(*_groups(variables, optimizer)))
    dense = {**_dense(every, "variables"), **_states(optimizers)}
    # Older versions of TensorFlow cannot export bool.
    tensors = {
        k: to_capsule(tf.cast(v, tf.uint8) if v.dtype == "bool" else v) for k, v in dense.items()
    }
    shards = _tables_in(every)
    labelled = _labelled(every, shards)
    labels, values = list(labelled), list(labelled.values())
    notes = {
        "names": {key: name_of(variable) for key, variable in dense.items()},
        "trained": [
            at(trained_positions(each, _as_seen_by(each, values)), labels) for each in optimizers
        ],
        "followed": {
            name: [type(shard.optimizer).__name__, vars(shard.optimizer)]
            for name, shard in shards.items()
            if shard.follows and shard.optimizer is not None
        },
    }
    text = json.dumps({_FRAMEWORK: notes | ({"progress": progress} if progress else {})})
    if any(not shard.is_external for shard in shards.values()):
        _warn_of_accumulation(optimizers)
    tables = [_saved_table(name, shard, optimizers) for name, shard in shards.items()]
    with as_op_errors():
        _native.sparse.save(path, tables, _native.sparse.DenseState(tensors, text))


def _require_fit(ours: dict[str, Variable], saved: dict[str, Tensor], prefix: str) -> None:
    count = sum(key.startswith(prefix) for key in saved)
    if ours and count != len(ours):
        raise ValueError(
            f"there are {len(ours)} dense '{prefix}' values, but {count} in the checkpoint"
        )
    for key, variable in ours.items():
        if key not in saved or tuple(saved[key].shape) != tuple(variable.shape):
            raise ValueError(
                f"{name_of(variable)!r}, of shape {list(variable.shape)}, does not fit the "
                f"checkpoint's {key!r}"
            )


def _saved_among(
    variables: list[Variable], checkpoint: _native.sparse.Checkpoint
) -> dict[str, TensorFlowShard]:
    """Returns the tables that the checkpoint has. The others are new, and stay as they are."""
    named = [shard for shard in _tables_in(variables).values() if shard.given_name]
    saved = checkpoint.table_names()
    new = {shard: shard.name for shard in named if shard.name not in saved}
    # A new table must not shift the numbers of the unnamed ones.
    shards = _tables_in([variable for variable in variables if shard_of(variable) not in new])
    found = checkpoint.match([*shards, *new.values()]) if shards or new else []
    unnamed = {name in found for name, shard in shards.items() if not shard.given_name}
    if len(unnamed) > 1:
        raise ValueError(
            "there are more tables without a name than in the checkpoint, so their order cannot "
            "tell which is new: give the new table a name="
        )
    if unnamed and any(re.fullmatch(r"table\d+", name) for name in set(saved) - set(found)):
        raise ValueError(
            "there are fewer tables without a name than in the checkpoint, so their order cannot "
            f"tell which they are: load all of them, or give each its saved name= among {saved}"
        )
    return {name: shards[name] for name in found}


def _build_like_saved(
    optimizers: list[Optimizer],
    trained: list[list[str]],
    variables: list[Variable],
    shards: dict[str, TensorFlowShard],
) -> None:
    """Builds each optimizer on the variables that it had. New tables join the old ones."""
    labelled = _labelled(variables, shards)
    new = [v for v in variables if shard_of(v) not in (None, *shards.values()) and v.trainable]
    for each, labels in zip(optimizers, trained, strict=False):
        if own := [labelled[label] for label in labels if label in labelled]:
            gained = new if len(optimizers) == 1 or any(map(shard_of, own)) else []
            build_optimizer(each, _as_seen_by(each, own + gained))


def _share_with_wrappers(
    groups: list[list[Optimizer]], trained: list[list[str]], saved: dict[str, Tensor]
) -> tuple[list[list[str]], dict[str, Tensor]]:
    """Gives each wrapper its optimizer's state, for a checkpoint without wrappers, as in 0.1.0.

    The optimizer also keeps the dense variables' state, since the program may update them with it.
    """
    shared: list[list[str]] = []
    values = {key: value for key, value in saved.items() if not key.startswith("optimizers/")}
    for index, (group, labels) in enumerate(zip(groups, trained, strict=True)):
        dense = [label for label in labels if not label.startswith("tables/")]
        for own in [labels] if len(group) == 1 else [dense, labels]:
            old, new = f"optimizers/{index}/", f"optimizers/{len(shared)}/"
            values |= {k.replace(old, new): v for k, v in saved.items() if k.startswith(old)}
            shared.append(own)
    return shared, values


def load(path: StrPath, variables: VariableSource, optimizer: Optimizers = None) -> None:
    """Loads a checkpoint that any number of ranks has written. All ranks must call it.

    A table that the model has gained since then keeps its rows.

    Args:
        path: The checkpoint's folder.
        variables: Tables and other variables, or a model.
        optimizer: One or a list; by default the model's. One that is not built yet is built on the
            same variables as the saved one.

    Raises:
        ValueError: The checkpoint does not fit the variables or optimizers.
        OSError: The files cannot be read.
    """
    _load(path, variables, optimizer)


def resume(path: str, model: VariableSource) -> dict[str, Any]:
    """Loads the folder's checkpoint, if it has one, and returns the progress that `save` got."""
    manifest = os.path.join(os.path.expanduser(path), "manifest.json")
    return _load(path, model, None) if any(gathered(os.path.exists(manifest))) else {}


def _load(path: StrPath, variables: VariableSource, optimizer: Optimizers) -> dict[str, Any]:
    every, groups = variables_of(variables), _groups(variables, optimizer)
    optimizers = list(chain(*groups))
    with as_op_errors():
        checkpoint = _native.sparse.open(path)
    shards = _saved_among(every, checkpoint)
    dense = checkpoint.dense()
    notes = json.loads(dense.text or "{}").get(_FRAMEWORK)
    is_ours = notes is not None
    saved = {key: from_capsule(value) for key, value in dense.tensors.items()} if is_ours else {}
    targets = _dense(every, "variables")
    _require_fit(targets, saved, "variables")
    trained = notes["trained"] if is_ours else [list(_labelled(every, shards))] * len(groups)
    if len(trained) == len(groups):
        trained, saved = _share_with_wrappers(groups, trained, saved)
    if optimizers and len(trained) != len(optimizers):
        raise ValueError(
            f"the checkpoint has {len(trained)} optimizers, not {len(optimizers)}. Each call of "
            "OptimizerWrapper counts as one"
        )
    _build_like_saved(optimizers, trained, every, shards)
    if optimizers and (targets or is_ours):
        _require_fit(_states(optimizers), saved, "optimizers")
        targets |= _states(optimizers)
    for name, shard in shards.items() if optimizers else ():
        shard.followed = None  # The state becomes that of whichever optimizer steps it next.
        if is_ours and shard.follows and name in notes["followed"]:
            kind, settings = notes["followed"][name]
            shard.follow(getattr(sparse, kind)(**settings))
        elif len(groups) == 1 and checkpoint.state_names(name):
            ensure_fused_optimizer(shard, optimizers[-1])
    with as_op_errors():
        checkpoint.load(
            [_saved_table(*item, optimizers) for item in shards.items()], bool(optimizers)
        )
    for key, variable in targets.items():
        variable.assign(tf.cast(saved[key], variable.dtype))
    for each in optimizers if shards and not is_ours else ():
        counter_of(each).assign(max(shard.native.steps() for shard in shards.values()))
    for shard in shards.values():
        shard.native.set_fill_checksum(0)
    return dict(notes.get("progress", {})) if is_ours else {}
