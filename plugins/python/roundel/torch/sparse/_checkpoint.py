"""Saves and loads a model with tables, and its optimizers."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from roundel import _native
from roundel.common._types import Capsule, StateDict, StrPath
from roundel.torch._compat import as_ordinary_tensors, uncompiled
from roundel.torch._mirroring.optimizer_state import parameters_of
from roundel.torch._mirroring.sharded_state import gather_state
from roundel.torch._ops.dlpack import from_dlpack
from roundel.torch._ops.tensors import to_host_capsule
from roundel.torch._tables.shard import TorchShard, is_of_table
from roundel.torch.sparse._dense_state import pack, unpack
from roundel.torch.sparse._modules import tables_of

Optimizers = Optimizer | Sequence[Optimizer] | None

# State is saved under the fused optimizers' names, so that each kind can load the other's.
_SAVED_NAMES = {"sum": "accumulator", "exp_avg": "first_moment", "exp_avg_sq": "second_moment"}
_OWN_NAMES = {saved: own for own, saved in _SAVED_NAMES.items()}


def _as_list(given: Optimizers) -> list[Optimizer]:
    optimizers = list(given) if isinstance(given, Sequence) else [] if given is None else [given]
    if not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
        raise TypeError(f"optimizer must be an optimizer or a list of them, not {given!r}")
    return optimizers


def _dense_part(model: nn.Module) -> StateDict:
    state = uncompiled(model).state_dict()
    return {key: value for key, value in state.items() if not is_of_table(value)}


def _dense_parameters(group: StateDict) -> list[Tensor]:
    return [parameter for parameter in group["params"] if not is_of_table(parameter)]


def _owner(shard: TorchShard, optimizers: list[Optimizer]) -> Optimizer | None:
    """Returns the optimizer that has state for the table's rows, if any."""
    owners = [o for o in optimizers if any(p is shard.weight for p in parameters_of(o))]
    if shard.is_external and len(owners) > 1:
        raise ValueError(f"a checkpoint holds only one optimizer's state for table {shard.name!r}")
    return owners[0] if shard.is_external and owners else None


def _split_state(shard: TorchShard, owner: Optimizer | None) -> tuple[dict[str, Tensor], StateDict]:
    """Splits the optimizer's state into the arrays that have a row for each id, and the rest."""
    arrays, others = {}, {}
    for key, value in ({} if owner is None else owner.state.get(shard.weight, {})).items():
        if not isinstance(value, Tensor) or value.dim() == 0:
            others[key] = value
        elif value.shape == shard.weight.shape:
            arrays[_SAVED_NAMES.get(key, key)] = value.to_dense().detach()
        else:
            raise ValueError(
                f"the state {key!r} of table {shard.name!r} is not one row for each id"
            )
    return arrays, others


def read_rows(array: Tensor, positions: Capsule) -> Capsule:
    return to_host_capsule(array.index_select(0, from_dlpack(positions).to(array.device)))


def write_rows(array: Tensor, rows: _native.sparse.Rows) -> None:
    array.index_copy_(0, *(from_dlpack(part).to(array.device) for part in (rows.keys, rows.values)))


def _saved_table(
    name: str, shard: TorchShard, state: dict[str, Tensor]
) -> _native.sparse.SavedTable:
    arrays = {"weight": shard.weight.detach(), **state} if shard.is_external else {}
    return shard.saved_as(name, arrays, read_rows, write_rows)


def _dense_state_of(optimizer: Optimizer) -> StateDict:
    groups = [
        {
            "settings": {k: v for k, v in group.items() if k not in ("params", "param_names")},
            "states": [optimizer.state.get(p, {}) for p in _dense_parameters(group)],
        }
        for group in optimizer.param_groups
    ]
    return {"kind": type(optimizer).__name__, "groups": groups}


def save(path: StrPath, model: nn.Module, optimizer: Optimizers = None) -> None:
    """Writes the tables, and rank 0's dense state, to a folder. All ranks must call it.

    Args:
        path: The checkpoint's folder.
        model: A table, or a module that holds tables.
        optimizer: One or a list, whose state is saved too.

    Raises:
        TypeError: The state holds a value other than tensors, numbers, strings and containers.
        ValueError: Two tables have the same name, or a table's optimizer state cannot be saved.
        OSError: The files cannot be written.
    """
    optimizers, tables, scalars = _as_list(optimizer), [], {}
    gather_state(optimizers)
    for name, shard in tables_of(model).items():
        with as_ordinary_tensors():
            arrays, scalars[name] = _split_state(shard, _owner(shard, optimizers))
            tables.append(_saved_table(name, shard, arrays))
    dense = {
        "model": _dense_part(model),
        "optimizers": list(map(_dense_state_of, optimizers)),
        "tables": scalars,
    }
    _native.sparse.save(path, tables, pack(dense))


def _mismatches(model: nn.Module, saved: StateDict) -> dict[str, str]:
    """Returns the model's dense entries that cannot be loaded, each with the reason."""
    reasons = {}
    for key, value in _dense_part(model).items():
        has_shape = isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
        if key not in saved:
            reasons[key] = f"the checkpoint lacks the model's {key!r}"
        elif has_shape and value.shape != getattr(saved[key], "shape", None):
            reasons[key] = f"{key!r} is not of shape {list(value.shape)} in the checkpoint"
    return reasons


def _require_optimizers_fit(optimizers: list[Optimizer], saved: list[StateDict]) -> None:
    def outline(states: Iterable[StateDict]) -> list[tuple[str, list[int]]]:
        return [(each["kind"], [len(g["states"]) for g in each["groups"]]) for each in states]

    ours = outline(map(_dense_state_of, optimizers))
    if ours != outline(saved) and (saved or any(any(counts) for _, counts in ours)):
        raise ValueError(
            f"the optimizers, with their groups' numbers of dense parameters, are {ours}, but "
            f"{outline(saved)} in the checkpoint. Load without them to start them afresh"
        )


def _moved_to_device(parameter: Tensor, group: StateDict, state: StateDict) -> StateDict:
    """Moves the state to the parameter's device. "step" stays unless a GPU kernel reads it."""
    stays = () if group.get("fused") or group.get("capturable") else ("step",)
    return {
        key: value.to(parameter.device) if isinstance(value, Tensor) and key not in stays else value
        for key, value in state.items()
    }


def _restore(optimizer: Optimizer, saved: StateDict) -> None:
    for group, theirs in zip(optimizer.param_groups, saved["groups"], strict=True):
        group.update(theirs["settings"])
        for parameter, state in zip(_dense_parameters(group), theirs["states"], strict=True):
            optimizer.state[parameter] = _moved_to_device(parameter, group, state)


def load(
    path: StrPath, model: nn.Module, optimizer: Optimizers = None, *, strict: bool = True
) -> list[str]:
    """Loads a checkpoint that any number of ranks has written. All ranks must call it.

    Args:
        path: The checkpoint's folder.
        model: The saved model, or a part of it, such as one named table. It may have gained tables.
        optimizer: One or a list, whose state is loaded too.
        strict: If false, the model may also have gained or resized dense parameters. The
            optimizer's state for dense parameters is then left as it is.

    Returns:
        The names of the tables and dense entries that were not loaded, and keep their values.

    Raises:
        ValueError: The checkpoint does not fit the model or the optimizers.
        OSError: The files cannot be read.
    """
    optimizers, tables = _as_list(optimizer), tables_of(model)
    checkpoint = _native.sparse.open(path)
    shards = {name: tables[name] for name in checkpoint.match(list(tables))}
    dense = {"model": {}, "optimizers": [], "tables": {}, **unpack(checkpoint.dense())}
    if mismatches := _mismatches(model, dense["model"]):
        if strict:
            raise ValueError(
                f"{next(iter(mismatches.values()))}. With strict=False it stays as it is"
            )
        dense["optimizers"] = []  # Their state pairs by position.
    elif optimizers:
        _require_optimizers_fit(optimizers, dense["optimizers"])
    states: dict[str, dict[str, Tensor]] = {}
    targets = []
    for name, shard in shards.items():
        owner = _owner(shard, optimizers)
        with as_ordinary_tensors():
            states[name] = arrays = _split_state(shard, owner)[0]
            for key in set(() if owner is None else checkpoint.state_names(name)) - arrays.keys():
                arrays[key] = torch.empty_like(shard.weight)
            targets.append(_saved_table(name, shard, arrays))
    checkpoint.load(targets, bool(optimizers))

    wanted = {key: dense["model"][key] for key in _dense_part(model) if key not in mismatches}
    uncompiled(model).load_state_dict(wanted, strict=False)
    for each, saved in zip(optimizers, dense["optimizers"], strict=False):
        _restore(each, saved)
    for name, shard in shards.items():
        shard.weight.grad = None
        if (owner := _owner(shard, optimizers)) is not None:
            steps = {"step": torch.tensor(float(shard.native.steps()))} if states[name] else {}
            arrays = {_OWN_NAMES.get(key, key): array for key, array in states[name].items()}
            [group] = [g for g in owner.param_groups if any(p is shard.weight for p in g["params"])]
            state = {**(dense["tables"].get(name) or steps), **arrays}
            owner.state[shard.weight] = _moved_to_device(shard.weight, group, state)
    return [*(name for name in tables if name not in shards), *mismatches]
