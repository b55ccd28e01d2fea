"""Copies any object from one rank to the others, with its tensors as they are.

It is pickled with the tensors left out, and those are broadcast afterwards.
"""

import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from roundel import _native
from roundel.common._objects import broadcast_bytes
from roundel.common._ops import Request, synchronize_all
from roundel.common._process_sets import Ranks
from roundel.torch._ops.submit import start_into
from roundel.torch._ops.tensors import overlaps_itself


def _save(value: object, known: list[Tensor]) -> bytes:
    """Refers to tensors by their places in `known`, to which it adds those that it meets."""
    places = {id(tensor): place for place, tensor in enumerate(known)}

    class Saver(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, item: object) -> object:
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
    gpu = next((tensor.device for tensor in known if tensor.is_cuda), "cuda")

    class Loader(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> Tensor:
            place, shape, strides, dtype, is_cuda = reference
            if place == len(known):
                device = gpu if is_cuda else "cpu"
                known.append(torch.empty_strided(shape, strides, dtype=dtype, device=device))
            return known[int(place)]

    return Loader(io.BytesIO(saved)).load()


def broadcast_value(
    value: Callable[[], object], root: int, ranks: Ranks, known: Sequence[Tensor] = ()
) -> Any:
    """Gives a copy of what `value` returns on the root, and None on the root itself.

    The tensors in `known` are not sent: each rank's copy refers to its own.
    """
    tensors = list(known)
    saved = broadcast_bytes(lambda: _save(value(), tensors), root, "roundel.state", ranks)
    copy = None if _native.rank() == root else _load(saved, tensors)
    handles = []
    for index, tensor in enumerate(tensors[len(known) :]):
        request, alone = Request("broadcast", f"roundel.state.{index}", ranks, root=root), [tensor]
        handles.append(start_into(request, alone, alone, list))
    synchronize_all(handles)
    return copy
