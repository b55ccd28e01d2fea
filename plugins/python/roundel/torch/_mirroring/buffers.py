"""Copies the saved buffers of a trained model, after a join."""

import gc
from collections.abc import Mapping
from typing import NamedTuple, cast

from torch import Tensor

from roundel.common._exchange import exchange_json
from roundel.common._mirroring.dropped import PARTS_ARE_GONE
from roundel.common._process_sets import Ranks
from roundel.common.exceptions import HorovodInternalError
from roundel.torch._mirroring.known_models import Buffer, KnownModel
from roundel.torch._mirroring.model_state import copy_tensors
from roundel.torch._ops.tensors import checksum


class _Description(NamedTuple):
    shape: list[int]
    is_replaced: bool
    weights: list[str]
    """The checksums of its module's trainable parameters."""


def _describe(buffer: Buffer) -> _Description | None:
    if buffer.tensor is None:
        return None
    weights = list(map(checksum, buffer.weights))
    return _Description(list(buffer.tensor.shape), buffer.holder is not None, weights)


def _is_local(descriptions: list[_Description]) -> bool:
    """Whether the buffer is meant to differ between ranks.

    It is if the ranks train its module separately, or if forward resizes it differently on each.
    """
    first = descriptions[0]
    sizes_differ = any(each.shape != first.shape for each in descriptions)
    return any(
        each.weights != first.weights or (sizes_differ and each.is_replaced)
        for each in descriptions
    )


def _writable(buffer: Buffer, shape: list[int]) -> Tensor:
    if buffer.holder is None:
        tensor = cast(Tensor, buffer.tensor)
        # The observers of quantization size their buffers in the first forward pass.
        return tensor if list(tensor.shape) == shape else tensor.resize_(shape)
    module, key = buffer.holder
    if (tensor := module.get_buffer(key)) is buffer.tensor:  # Two known models may share it.
        setattr(module, key, tensor := tensor.detach().clone())
    return tensor


def _copy_if_all_are_left(models: Mapping[KnownModel, bool], root: int, ranks: Ranks) -> bool:
    """Returns False, on all ranks, if one rank needs a buffer that another has freed."""
    # A model that holds only some of the trained parameters may be a discarded earlier one.
    buffers = {
        name: buffer
        for model, holds_all in models.items()
        for name, buffer in model.buffers()
        if holds_all or buffer.tensor is not None
    }
    own = {name: _describe(buffer) for name, buffer in buffers.items()}
    by_rank = exchange_json(own, "roundel.buffers", ranks)
    tensors: dict[str, Tensor] = {}
    for name in sorted(set(buffers).intersection(*by_rank.values())):
        held = {rank: _Description(*of[name]) for rank, of in by_rank.items() if of[name]}
        if len(held) < len(by_rank):
            if held.keys() - {root}:
                return False
        elif not _is_local(list(held.values())):
            tensors[name] = _writable(buffers[name], held[root].shape)
    copy_tensors(tensors, root, ranks)
    return True


def copy_buffers(models: Mapping[KnownModel, bool], root: int, ranks: Ranks) -> None:
    """Call it after the copy of the parameters. It skips a model that only some ranks know."""
    if not _copy_if_all_are_left(models, root, ranks):
        gc.collect()  # A model may be garbage that only some ranks have collected.
        if not _copy_if_all_are_left(models, root, ranks):
            raise HorovodInternalError(PARTS_ARE_GONE)
