"""Copies an optimizer's state and hyperparameters from one rank to the others.

`load_state_dict` would cast the state to the parameters' dtypes, so the root's objects are rebuilt
as they are: pickled, with their tensors left out and broadcast afterwards.
"""

import io
import pickle
from typing import Any

import cloudpickle
import torch
from torch import Tensor
from torch.optim import Optimizer

from roundel import _native
from roundel.common._mirror import require_same_names
from roundel.common._objects import broadcast_bytes
from roundel.common._ops import Request, synchronize_all
from roundel.common._process_sets import ProcessSet, global_process_set, ranks_of
from roundel.torch._shard import is_mirrored
from roundel.torch._start import start_into
from roundel.torch._tensors import overlaps_itself


def _save(value: object, known: list[Tensor]) -> bytes:
    """Refers to tensors by their places in `known`, to which it adds those that it meets."""
    places = {id(tensor): place for place, tensor in enumerate(known)}

    class Saver(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, item: object) -> Any:
            if id(item) not in places:
                if type(item) is not Tensor or item.layout is not torch.strided:
                    return None
                if not (item.is_cpu or item.is_cuda) or overlaps_itself(item):
                    return None
                places[id(item)] = len(known)
                known.append(item)
            tensor = known[places[id(item)]]
            strides = torch.empty_like(tensor, device="meta").stride()
            return places[id(item)], tuple(tensor.shape), strides, tensor.dtype, tensor.is_cuda

    file = io.BytesIO()
    Saver(file).dump(value)
    return file.getvalue()


def _load(saved: bytes, known: list[Tensor]) -> Any:
    card = next((tensor.device for tensor in known if tensor.is_cuda), "cuda")

    class Loader(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> Tensor:
            place, shape, strides, dtype, is_cuda = reference
            if place == len(known):
                device = card if is_cuda else "cpu"
                known.append(torch.empty_strided(shape, strides, dtype=dtype, device=device))
            return known[int(place)]

    return Loader(io.BytesIO(saved)).load()


def broadcast_optimizer_state(
    optimizer: Optimizer,
    root_rank: int,
    model: object = None,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Gives every rank the root's state and hyperparameters, and leaves shards of tables alone.

    `model` is not needed, and is ignored.
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}"
        )
    ranks, groups = ranks_of(process_set), optimizer.param_groups
    places = [
        f"parameter {index} of group {number}, of shape {list(parameter.shape)}"
        for number, group in enumerate(groups)
        for index, parameter in enumerate(group["params"])
        if is_mirrored(parameter)
    ]
    require_same_names("optimizers", places, ranks)

    tensors = [p for group in groups for p in group["params"] if is_mirrored(p)]
    own = {key: state for key, state in optimizer.state.items() if not is_mirrored(key)}
    shared = {key: state for key, state in optimizer.state.items() if is_mirrored(key)}
    settings = [{key: group[key] for key in group if key != "params"} for group in groups]
    saved = broadcast_bytes(
        lambda: _save((shared, settings), tensors), root_rank, "roundel.state", ranks
    )
    is_root = _native.rank() == root_rank
    state, settings = ({}, settings) if is_root else _load(saved, tensors)
    handles = []
    for index, tensor in enumerate(tensors[len(places) :]):
        request, alone = (
            Request("broadcast", f"roundel.state.{index}", ranks, root=root_rank),
            [tensor],
        )
        handles.append(start_into(request, alone, alone, list))
    synchronize_all(handles)
    if is_root:
        return
    optimizer.state.clear()
    optimizer.state.update(state)
    optimizer.state.update(own)
    for group, theirs in zip(groups, settings, strict=True):
        for key in group.keys() - theirs.keys() - {"params"}:
            del group[key]
        group.update(theirs)
