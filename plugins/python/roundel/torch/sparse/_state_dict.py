"""Puts whole tables into the state_dicts of models and optimizers, and loads them again."""

import functools
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from roundel.common._types import Function, StateDict
from roundel.torch._compat import as_ordinary_tensors
from roundel.torch._tables.shard import TorchShard, shard_of
from roundel.torch.sparse._sharded_rows import KeyedRows, ShardedRows, array_of, entry_for


def entry_names(shard: TorchShard) -> list[str]:
    """Returns the names of the table's entries in a state_dict.

    They include a static table's fused optimizer state, since no other state_dict holds it.
    """
    if shard.is_external or shard.rows is None:
        return ["weight"]
    return ["weight", *shard.native.state_names(), "steps"]


class NoAttribute:
    """Stands where a fused table has no parameter. PyTorch looks up each key of a state_dict."""

    def __init__(self, table: str, name: str) -> None:
        vars(self)["_problem"] = (
            f"table {table!r} has a fused optimizer, so its {name!r} is not a parameter. To freeze "
            "it, use table.requires_grad_(False); to set its rows, initializer= or "
            "from_pretrained; to read them, table.gather(); to clip, table.parameters()"
        )

    def _refuse(self, *_: object) -> NoReturn:
        raise AttributeError(vars(self)["_problem"])

    __getattr__ = __setattr__ = __getitem__ = __setitem__ = __pow__ = __mul__ = _refuse


def _require_shape(shard: TorchShard, name: str, value: object, entry: Tensor) -> None:
    is_same_kind = isinstance(value, KeyedRows) == isinstance(entry, KeyedRows)
    if not (is_same_kind and isinstance(value, Tensor) and value.shape == entry.shape):
        wanted = "a dynamic table's" if shard.rows is None else f"of shape {list(entry.shape)}"
        raise ValueError(
            f"the {name!r} of table {shard.name!r} must be {wanted}, but the state_dict has "
            f"{list(value.shape) if isinstance(value, Tensor) else type(value).__name__}. To "
            "resume, use roundel.torch.sparse.save and load"
        )


@torch.no_grad()
def load_entries(shard: TorchShard, given: StateDict) -> None:
    """Loads this rank's rows. `given` has some of `entry_names`."""
    entries = {name: array_of(shard, name) for name in given}
    for name, value in given.items():
        _require_shape(shard, name, value, entries[name])
    for name, value in given.items():
        if not isinstance(value, KeyedRows):
            entries[name].copy_(value)
        elif value.placement in (shard.native.placement, "replicated"):
            shard.native.replace(value.read())
        else:
            value.refuse("load it into a table of another placement")
    if given and not shard.is_mirrored:
        shard.native.count_load()


def _table_keys(optimizer: Optimizer, saved: StateDict) -> Iterator[tuple[TorchShard, Tensor, Any]]:
    """Yields the tables' parameters, with their keys in the optimizer's state_dict."""
    for group, theirs in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        for parameter, key in zip(group["params"], theirs["params"], strict=False):
            if shard := shard_of(parameter):
                yield shard, parameter, key


def _whole_state(shard: TorchShard, state: StateDict) -> StateDict:
    return {
        name: entry_for(shard, value.to_dense())
        if isinstance(value, Tensor) and value.shape == shard.weight.shape
        else value
        for name, value in state.items()
    }


def _own_state(shard: TorchShard, state: StateDict) -> StateDict:
    weight, own = array_of(shard, "weight"), dict(state)
    for name, value in state.items():
        if isinstance(value, Tensor) and value.dim() and isinstance(weight, ShardedRows):
            _require_shape(shard, name, value, weight)
            own[name] = weight.own_part_of(
                value.to_dense() if value.is_sparse else value
            ).contiguous()
    return own


def _saving(state_dict: Function) -> Function:
    @functools.wraps(state_dict)
    def save(optimizer: Optimizer) -> object:
        saved: StateDict = state_dict(optimizer)
        states = saved["state"]
        for shard, parameter, key in _table_keys(optimizer, saved):
            if parameter is shard.gauge:
                # It is never stepped, but set_state_dict wants an entry for every parameter.
                states[key] = {}
            elif key in states:
                with as_ordinary_tensors():
                    states[key] = _whole_state(shard, states[key])
        return saved

    return save


def _loading(load_state_dict: Function) -> Function:
    @functools.wraps(load_state_dict)
    def load(optimizer: Optimizer, state_dict: StateDict) -> object:
        states = dict(state_dict["state"])
        for shard, parameter, key in _table_keys(optimizer, state_dict):
            if parameter is shard.gauge:
                states.pop(key, None)
                if own := optimizer.state.get(parameter):
                    states[key] = own
            elif key in states:
                states[key] = _own_state(shard, states[key])
                if not shard.is_mirrored:
                    shard.native.count_load()
        return load_state_dict(optimizer, {**state_dict, "state": states})

    return load


def cover_optimizers() -> None:
    """Patches all optimizers, so that their state_dicts treat the state of a shard as sharded."""
    Optimizer.state_dict = _saving(Optimizer.state_dict)  # type: ignore[method-assign]
    Optimizer.load_state_dict = _loading(Optimizer.load_state_dict)  # type: ignore[method-assign]
