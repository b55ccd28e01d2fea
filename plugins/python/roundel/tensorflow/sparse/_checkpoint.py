"""Saves and loads tables, with dense variables and optimizers. Those pair by position."""

import json
from typing import Any

import tensorflow as tf

from roundel import _native
from roundel.common._keras.state import (
    build_optimizer,
    counter_of,
    innermost,
    name_of,
    optimizer_variables,
    optimizers_of,
    variables_of,
)
from roundel.common._policy import is_of_table
from roundel.sparse._export import Path
from roundel.tensorflow._errors import as_op_errors
from roundel.tensorflow._shard import (
    TensorFlowShard,
    from_capsule,
    rows_at,
    shard_of,
    to_capsule,
    write_rows,
)
from roundel.tensorflow._table_stepper import equip
from roundel.tensorflow.sparse._optimizers import SGD

_FRAMEWORK = "tensorflow"
# The fused optimizers' names, so that either kind can load what the other has saved.
_ADAM_NAMES = {
    "momentum": "first_moment",
    "m": "first_moment",
    "velocity": "second_moment",
    "v": "second_moment",
}


def _tables_in(variables: list[Any]) -> dict[str, TensorFlowShard]:
    """By their names, or for want of one by their order."""
    shards = {id(s): s for variable in variables if (s := shard_of(variable)) is not None}.values()
    names = [shard.given_name or f"table{index}" for index, shard in enumerate(shards)]
    if len(set(names)) < len(names):
        raise ValueError(f"two tables are called {max(names, key=names.count)!r}")
    return dict(zip(names, shards, strict=True))


def _optimizers(model: Any, given: Any) -> list[Any]:
    listed = (
        optimizers_of(model)
        if given is None
        else given
        if isinstance(given, list | tuple)
        else [given]
    )
    return [optimizer for optimizer in listed if not isinstance(optimizer, SGD)]


def _saved_table(name: str, shard: TensorFlowShard, optimizers: list[Any]) -> Any:
    def reach(array: Any) -> Any:
        def write(rows: Any) -> None:
            write_rows(array, from_capsule(rows.keys), from_capsule(rows.values))

        return _native.sparse.ExternalArray(
            lambda at: to_capsule(rows_at(array, from_capsule(at))), write
        )

    arrays = {"weight": shard.variable} if shard.is_external else {}
    for inner in map(innermost, optimizers if shard.is_external else ()):
        for key, slot in shard.slots.get(inner, {}).items():
            arrays[_ADAM_NAMES.get(key, key) if "Adam" in type(inner).__name__ else key] = slot
    return _native.sparse.SavedTable(name, shard.native, {k: reach(a) for k, a in arrays.items()})


def _dense(variables: list[Any], prefix: str) -> dict[str, Any]:
    kept = [variable for variable in variables if not is_of_table(variable)]
    return {f"{prefix}/{index}": variable for index, variable in enumerate(kept)}


def _states(optimizers: list[Any]) -> dict[str, Any]:
    states = (_dense(optimizer_variables(o), f"optimizers/{i}") for i, o in enumerate(optimizers))
    return {key: variable for state in states for key, variable in state.items()}


def dump(path: Path, variables: Any, optimizer: Any = None) -> None:
    """Writes the tables, and rank 0's other variables, to a folder. All ranks must call it.

    `variables` may be a model, which without `optimizer` brings its own.
    """
    every, optimizers = variables_of(variables), _optimizers(variables, optimizer)
    dense = {**_dense(every, "variables"), **_states(optimizers)}
    # Older versions of TensorFlow cannot export bool.
    tensors = {
        k: to_capsule(tf.cast(v, tf.uint8) if v.dtype == "bool" else v) for k, v in dense.items()
    }
    text = json.dumps({_FRAMEWORK: {key: name_of(variable) for key, variable in dense.items()}})
    tables = [_saved_table(name, shard, optimizers) for name, shard in _tables_in(every).items()]
    with as_op_errors():
        _native.sparse.save(path, tables, _native.sparse.DenseState(tensors, text))


def _require_fit(ours: dict[str, Any], saved: dict[str, Any], prefix: str) -> None:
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


def load(path: Path, variables: Any, optimizer: Any = None) -> None:
    """Loads a checkpoint from any number of ranks. All ranks must call it.

    An optimizer that has not been built is built on the trainable ones of `variables`.
    """
    every, optimizers = variables_of(variables), _optimizers(variables, optimizer)
    shards = _tables_in(every)
    with as_op_errors():
        checkpoint = _native.sparse.open(path)
    dense = checkpoint.dense()
    is_ours = _FRAMEWORK in json.loads(dense.text or "{}")
    saved = {key: from_capsule(value) for key, value in dense.tensors.items()} if is_ours else {}
    targets = _dense(every, "variables")
    _require_fit(targets, saved, "variables")
    for each in optimizers:
        build_optimizer(each, [variable for variable in every if variable.trainable])
    if optimizers and (targets or is_ours):
        _require_fit(_states(optimizers), saved, "optimizers")
        targets |= _states(optimizers)
    for shard in shards.values() if optimizers else ():
        owners = [each for each in optimizers if innermost(each) in shard.slots]
        equip(shard, (owners or optimizers)[0])
    with as_op_errors():
        checkpoint.load(
            [_saved_table(*item, optimizers) for item in shards.items()], bool(optimizers)
        )
    for key, variable in targets.items():
        variable.assign(tf.cast(saved[key], variable.dtype))
    for each in optimizers if shards and not is_ours else ():
        counter_of(each).assign(max(shard.native.steps() for shard in shards.values()))
