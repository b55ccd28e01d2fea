"""Puts whole tables into the state_dicts of models and optimizers, and loads them again."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer

from roundel.common._types import Function, StateDict
from roundel.torch._shard import TorchShard, shard_of
from roundel.torch.sparse._sharded_rows import KeyedRows, ShardedRows, array_of, entry_for

_STEPS = "steps"


def entry_names(shard: TorchShard) -> list[str]:
    """A static table's fused optimizer has its state here, since no other state_dict holds it."""
    if shard.is_external or shard.rows is None:
        return ["weight"]
    return ["weight", *shard.native.state_names(), _STEPS]


def entry_of(shard: TorchShard, name: str) -> Tensor:
    if name != _STEPS:
        return array_of(shard, name)
    shard.mark(steps := torch.tensor(shard.native.steps(), device="cpu"))
    return steps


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
    entries = {name: entry_of(shard, name) for name in given}
    for name, value in given.items():
        _require_shape(shard, name, value, entries[name])
    for name, value in given.items():
        if name == _STEPS:
            shard.native.set_steps(int(value))
        elif not isinstance(value, KeyedRows):
            entries[name].copy_(value)
        elif value.placement in (shard.native.placement, "replicated"):
            shard.native.replace(value.read())
        else:
            value.refuse("load it into a table of another placement")
    if given and not shard.is_mirrored:
        shard.native.count_load()
        shard.note_fill()


def _row_arrays(optimizer: Optimizer, saved: StateDict) -> Iterator[tuple[TorchShard, StateDict]]:
    """Yields each shard with a copy of its state, which has replaced the original in `saved`."""
    for group, theirs in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        for parameter, key in zip(group["params"], theirs["params"], strict=False):
            shard = shard_of(parameter)
            if shard and shard.is_external and parameter is shard.weight and key in saved["state"]:
                saved["state"] = {**saved["state"], key: dict(saved["state"][key])}
                yield shard, saved["state"][key]


def _saving(state_dict: Function) -> Function:
    @functools.wraps(state_dict)
    def save(optimizer: Optimizer) -> object:
        saved: StateDict = state_dict(optimizer)
        for shard, state in _row_arrays(optimizer, saved):
            for name, value in state.items():
                if isinstance(value, Tensor) and value.shape == shard.weight.shape:
                    state[name] = entry_for(shard, value.to_dense())
        return saved

    return save


def _loading(load_state_dict: Function) -> Function:
    @functools.wraps(load_state_dict)
    def load(optimizer: Optimizer, state_dict: StateDict) -> object:
        saved = dict(state_dict)
        for shard, state in _row_arrays(optimizer, saved):
            weight = array_of(shard, "weight")
            for name, value in state.items():
                if isinstance(value, Tensor) and value.dim() and isinstance(weight, ShardedRows):
                    _require_shape(shard, name, value, weight)
                    whole = value.to_dense() if value.is_sparse else value
                    state[name] = weight.own_part_of(whole).contiguous()
            if not shard.is_mirrored:
                shard.native.count_load()
        return load_state_dict(optimizer, saved)

    return load


def cover_optimizers() -> None:
    """A stock optimizer's state for a shard is sharded too, whether or not it is wrapped."""
    Optimizer.state_dict = _saving(Optimizer.state_dict)  # type: ignore[method-assign]
    Optimizer.load_state_dict = _loading(Optimizer.load_state_dict)  # type: ignore[method-assign]
